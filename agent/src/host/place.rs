//! Finds the directory that a path lies in, one step at a time, so that nobody else can redirect what follows.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat, readlinkat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::{getegid, geteuid};

use super::shape::ACL;
use crate::layout::{Layout, STATE_DIR};

const MAX_LINKS: usize = 40;

/// A name in an open directory.
pub struct Place {
    /// Opened with `O_PATH`.
    pub directory: File,
    pub name: OsString,
    /// The node's path of the directory, with no symlink in it.
    pub parent: PathBuf,
}

/// What a walk does besides looking.
pub trait Guide {
    /// Called before `name` is looked up in `directory`. `last` marks the final part of the path.
    fn visit(&self, _directory: &File, _name: &OsStr, _last: bool) {}

    /// Whether to create this missing directory.
    fn create(&self, _directory: &Path) -> Result<bool> {
        Ok(false)
    }
}

pub struct OnlyLook;

impl Guide for OnlyLook {}

struct Level {
    directory: File,
    metadata: Metadata,
    path: PathBuf,
    /// Only root, or the agent's own user, can have put this directory where it is.
    trusted: bool,
}

impl Level {
    /// Whether only a trusted user can have put this entry here.
    fn vouches_for(&self, entry: &Metadata) -> bool {
        let is_ours = |uid| uid == 0 || uid == geteuid().as_raw();
        let (mode, gid) = (self.metadata.mode(), self.metadata.gid());
        // With an ACL, the group's bits stand for every user and group that it names.
        let group_is_ours = || (gid == 0 || gid == getegid().as_raw()) && !self.may_have_acl();
        let others_write = mode & 0o002 != 0 || (mode & 0o020 != 0 && !group_is_ours());
        let sticky = mode & 0o1000 != 0;
        let guarded = self.path == Path::new("/") || is_ours(self.metadata.uid());
        self.trusted && guarded && (!others_write || (sticky && is_ours(entry.uid())))
    }

    fn may_have_acl(&self) -> bool {
        let size = rustix::fs::getxattr(path_of(&self.directory), ACL, &mut [0u8; 0]);
        !matches!(size, Err(rustix::io::Errno::NODATA | rustix::io::Errno::NOTSUP))
    }
}

impl Place {
    /// `None` if a directory on the way does not exist. The last part of the path is not looked at.
    pub fn find(layout: &Layout, path: &Path, guide: &dyn Guide) -> Result<Option<Self>> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            bail!("{} names no file", path.display());
        };
        let state = fs::metadata(layout.locate(STATE_DIR)).context("cannot find the agent's state directory")?;
        let root =
            File::from(open(layout.root(), OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?);
        let mut here = Level { metadata: root.metadata()?, directory: root, path: "/".into(), trusted: true };
        let mut above = Vec::new();
        // The parts still to go, the next one last, each with whether it came out of a symlink.
        let mut ahead: Vec<_> = parts(parent).map(|part| (part, false)).collect();
        let mut links = 0;

        while let Some((part, linked)) = ahead.pop() {
            if part == ".." {
                here = above.pop().unwrap_or(here);
                continue;
            }
            guide.visit(&here.directory, &part, false);
            let path = here.path.join(&part);
            let entry = match open_entry(&here.directory, &part) {
                Err(Errno::ENOENT) if linked => {
                    let why = format!("a symlink leads to {}, which does not exist", path.display());
                    return Err(io::Error::new(io::ErrorKind::NotADirectory, why).into());
                }
                Err(Errno::ENOENT) if guide.create(&path)? => make_directory(&here, &part)
                    .with_context(|| format!("cannot create the directory {}", path.display()))?,
                Err(Errno::ENOENT) => return Ok(None),
                entry => entry.map_err(io::Error::from).with_context(|| format!("cannot open {}", path.display()))?,
            };
            let metadata = entry.metadata()?;
            let trusted = here.vouches_for(&metadata);
            if metadata.is_symlink() {
                links += 1;
                if links > MAX_LINKS {
                    bail!("{} is part of a loop of symlinks", path.display());
                }
                if !trusted {
                    bail!(
                        "{} is a symlink that an unprivileged user could have placed; manage the path that it leads to",
                        path.display()
                    );
                }
                let target = PathBuf::from(readlinkat(&entry, "")?);
                if target.is_absolute() {
                    above.truncate(1);
                    here = above.pop().unwrap_or(here);
                }
                ahead.extend(parts(&target).map(|part| (part, true)));
            } else if !metadata.is_dir() {
                let why = format!("{} is not a directory", path.display());
                return Err(io::Error::new(io::ErrorKind::NotADirectory, why).into());
            } else if (metadata.dev(), metadata.ino()) == (state.dev(), state.ino()) {
                return Err(anyhow!("{} is the agent's own state directory", path.display()));
            } else {
                above.push(std::mem::replace(&mut here, Level { directory: entry, metadata, path, trusted }));
            }
        }
        guide.visit(&here.directory, name, true);
        Ok(Some(Self { directory: here.directory, name: name.to_owned(), parent: here.path }))
    }

    /// What is at the name, opened with `O_PATH`: a symlink is not followed, and a FIFO or device is not woken.
    pub fn entry(&self) -> io::Result<Option<File>> {
        match open_entry(&self.directory, &self.name) {
            Err(Errno::ENOENT) => Ok(None),
            entry => Ok(Some(entry?)),
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        File::open(path_of(&self.directory))?.sync_all()
    }
}

/// A path that leads this process to what it has open as `fd`.
pub fn path_of(fd: impl AsFd) -> PathBuf {
    Path::new("/proc/self/fd").join(fd.as_fd().as_raw_fd().to_string())
}

/// In reverse order.
fn parts(path: &Path) -> impl Iterator<Item = OsString> {
    let counts = |part: &Component| matches!(part, Component::Normal(_) | Component::ParentDir);
    path.components().rev().filter(counts).map(|part| part.as_os_str().to_owned())
}

fn open_entry(directory: &File, name: &OsStr) -> nix::Result<File> {
    let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    // Only with O_DIRECTORY does an automount point get mounted.
    match openat(directory, name, flags | OFlag::O_DIRECTORY, Mode::empty()) {
        Err(Errno::ENOTDIR) => openat(directory, name, flags, Mode::empty()),
        opened => opened,
    }
    .map(File::from)
}

fn make_directory(here: &Level, name: &OsStr) -> io::Result<File> {
    let created = match mkdirat(&here.directory, name, Mode::from_bits_truncate(0o755)) {
        Err(Errno::EEXIST) => false,
        result => result.map(|()| true)?,
    };
    let entry = open_entry(&here.directory, name)?;
    let metadata = entry.metadata()?;
    // Undoes the umask, but not where somebody could have swapped another directory in.
    if created && metadata.is_dir() && metadata.mode() & 0o755 != 0o755 && here.vouches_for(&metadata) {
        fs::set_permissions(path_of(&entry), Permissions::from_mode(metadata.mode() | 0o755))?;
    }
    File::open(path_of(&here.directory))?.sync_all()?;
    Ok(entry)
}
