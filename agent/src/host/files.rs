//! Looks at managed paths, and gives them a [`Shape`].

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, bail};
use muster_shared::blob::{Blob, Hash};
use muster_shared::{clock, diff, durable};
use nix::errno::Errno;
use nix::fcntl::readlinkat;
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::directories::Directories;
use super::place::{OnlyLook, Place, path_of};
use super::shape::{self, Attributes, SELINUX_LABEL, Shape, Source};
use super::{draft, lock};
use crate::layout::Layout;

/// Changes whenever a file's content may have: device, inode, size and the time of the last change.
type Stamp = (u64, u64, u64, i64, i64);

pub enum Found {
    Absent,
    File(File, Metadata),
    Symlink { target: PathBuf, uid: u32, gid: u32 },
}

pub struct Files {
    layout: Layout,
    pub directories: Directories,
    hashes: Mutex<HashMap<PathBuf, (Stamp, Hash)>>,
}

impl Files {
    pub fn open(layout: &Layout) -> Result<Self> {
        let directories = Directories::open(layout)?;
        let files = Self { layout: layout.clone(), directories, hashes: Mutex::default() };
        for leftover in fs::read_dir(layout.state("staging")).into_iter().flatten().flatten() {
            let _ = fs::remove_file(leftover.path()).or_else(|_| fs::remove_dir_all(leftover.path()));
        }
        Ok(files)
    }

    /// A private directory for what must not outlive this process.
    pub fn staging(&self) -> io::Result<PathBuf> {
        let staging = self.layout.state("staging");
        durable::create_directory(&staging)?;
        Ok(staging)
    }

    /// Anything that Muster would not replace is an error.
    pub fn find(&self, path: &Path) -> Result<Found> {
        let Some(place) = Place::find(&self.layout, path, &OnlyLook)? else { return Ok(Found::Absent) };
        let cannot_read = || format!("cannot read {}", path.display());
        let Some(entry) = place.entry().with_context(cannot_read)? else { return Ok(Found::Absent) };
        let metadata = entry.metadata().with_context(cannot_read)?;
        let what = match metadata.file_type() {
            kind if kind.is_file() => {
                return Ok(Found::File(File::open(path_of(&entry)).with_context(cannot_read)?, metadata));
            }
            kind if kind.is_symlink() && path_of(&place.directory).join(&place.name).is_dir() => {
                "a symlink to a directory"
            }
            kind if kind.is_symlink() => {
                let target = readlinkat(&entry, "").with_context(cannot_read)?.into();
                return Ok(Found::Symlink { target, uid: metadata.uid(), gid: metadata.gid() });
            }
            kind if kind.is_dir() => "a directory",
            kind if kind.is_fifo() => "a FIFO",
            kind if kind.is_socket() => "a socket",
            _ => "a device",
        };
        let why = format!("{} is {what}, which Muster does not replace; move it away", path.display());
        Err(io::Error::new(io::ErrorKind::NotADirectory, why).into())
    }

    /// Like [`Self::find`]. But where no file is wanted, it is fine that something else has taken its place.
    fn find_for(&self, path: &Path, wanted: &Shape) -> Result<Found> {
        match self.find(path) {
            Err(error) if *wanted == Shape::Absent && kind_of(&error) == Some(io::ErrorKind::NotADirectory) => {
                Ok(Found::Absent)
            }
            found => found,
        }
    }

    /// How the path differs from `wanted`, in a few words.
    pub fn compare(&self, path: &Path, wanted: &Shape) -> Result<Option<String>> {
        let difference = match (self.find_for(path, wanted)?, wanted) {
            (Found::Absent, Shape::Absent) => return Ok(None),
            (Found::Absent, _) => "it is missing".to_owned(),
            (_, Shape::Absent) => "it would be removed".to_owned(),
            (Found::Symlink { target: found, .. }, Shape::Symlink { target, .. }) if found == *target => {
                return Ok(None);
            }
            (_, Shape::Symlink { target, .. }) => format!("it would be a symlink to {}", target.display()),
            (Found::Symlink { target, .. }, _) => format!("it is a symlink to {}", target.display()),
            (Found::File(file, found), Shape::File { content, attributes }) => {
                let mut ways = Vec::new();
                if found.len() != content.size || self.hash(path, &file, &found)? != content.hash {
                    ways.push("its content differs".to_owned());
                }
                if found.mode() & 0o7777 != attributes.mode {
                    ways.push(format!("its mode is {:04o}, not {:04o}", found.mode() & 0o7777, attributes.mode));
                }
                if (found.uid(), found.gid()) != (attributes.uid, attributes.gid) {
                    let Attributes { uid, gid, .. } = attributes;
                    ways.push(format!("it belongs to {}:{}, not {uid}:{gid}", found.uid(), found.gid()));
                }
                ways.join("; ")
            }
        };
        Ok(Some(difference).filter(|difference| !difference.is_empty()))
    }

    fn hash(&self, path: &Path, file: &File, found: &Metadata) -> Result<Hash> {
        let stamp = (found.dev(), found.ino(), found.len(), found.ctime(), found.ctime_nsec());
        if let Some((_, hash)) = lock(&self.hashes).get(path).filter(|(known, _)| *known == stamp) {
            return Ok(*hash);
        }
        let now = clock::now();
        let hash = Blob::of_reader(file).with_context(|| format!("cannot read {}", path.display()))?.hash;
        // Timestamps are coarse, so a file that has just changed can change again under the same stamp.
        if now - found.ctime() > 2 {
            lock(&self.hashes).insert(path.to_owned(), (stamp, hash));
        }
        Ok(hash)
    }

    /// From the content that is there to the wanted one. `None` if they are equal.
    pub fn diff(&self, path: &Path, wanted: &Shape, source: Source) -> Result<Option<String>> {
        let nothing = || -> (Box<dyn Read>, u64) { (Box::new(io::empty()), 0) };
        let (old, old_size) = match self.find_for(path, wanted)? {
            Found::File(file, found) => (Box::new(file) as Box<dyn Read>, found.len()),
            _ => nothing(),
        };
        let (new, new_size) = match wanted {
            Shape::File { content, .. } => (source.open()?, content.size),
            _ => nothing(),
        };
        if old_size.max(new_size) > diff::MAX_INPUT {
            return Ok(Some(diff::too_large(old_size, new_size)));
        }
        let (mut old_bytes, mut new_bytes) = (Vec::new(), Vec::new());
        old.take(diff::MAX_INPUT).read_to_end(&mut old_bytes)?;
        new.take(diff::MAX_INPUT).read_to_end(&mut new_bytes)?;
        Ok((old_bytes != new_bytes).then(|| diff::unified(&old_bytes, &new_bytes)))
    }

    /// Gives the path this shape, unless it has it already.
    pub fn put(&self, path: &Path, wanted: &Shape, source: Source) -> Result<()> {
        let differs = self.compare(path, wanted)?.is_some();
        let mut attempts = 0;
        loop {
            attempts += 1;
            let result = match wanted {
                Shape::Absent => self.remove(path, differs),
                _ if differs => self.write(path, wanted, source),
                _ => Ok(()),
            };
            match result {
                // The removal of another file took the directory, which was empty at that moment.
                Err(error) if attempts < 3 && kind_of(&error) == Some(io::ErrorKind::NotFound) => {}
                result => return result,
            }
        }
    }

    fn write(&self, path: &Path, wanted: &Shape, source: Source) -> Result<()> {
        let label = match self.find(path)? {
            Found::File(file, found) => Attributes::of(&file, &found).extended.remove_entry(SELINUX_LABEL),
            _ => None,
        };
        let place =
            Place::find(&self.layout, path, &self.directories)?.ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        let staging = self.staging()?;
        match wanted {
            Shape::Absent => Ok(()),
            Shape::Symlink { target, uid, gid } => draft::symlink(&place, &staging, target, *uid, *gid),
            Shape::File { content, attributes } => draft::write(&place, &staging, |file| {
                if shape::copy(source.open()?, file)? != *content {
                    return Err(io::Error::new(io::ErrorKind::InvalidData, "the agent's copy of it is damaged"));
                }
                let mut attributes = attributes.clone();
                attributes.extended.extend(label);
                attributes.give_to(file)
            }),
        }
        .map_err(|error| explain("write", path, error))
    }

    fn remove(&self, path: &Path, is_there: bool) -> Result<()> {
        lock(&self.hashes).remove(path);
        let place = match Place::find(&self.layout, path, &OnlyLook) {
            Ok(Some(place)) => place,
            Err(error) if is_there => return Err(error),
            _ => return self.directories.prune(path.parent().unwrap_or(path)),
        };
        draft::discard(&place);
        if is_there {
            unlinkat(&place.directory, &*place.name, UnlinkatFlags::NoRemoveDir)
                .map_err(io::Error::from)
                .and_then(|()| place.sync())
                .map_err(|error| explain("remove", path, error))?;
        }
        self.directories.prune(&place.parent)
    }

    /// Leaves the directories above a file to whoever keeps the file.
    pub fn let_go(&self, path: &Path) -> Result<()> {
        lock(&self.hashes).remove(path);
        let Ok(Some(place)) = Place::find(&self.layout, path, &OnlyLook) else { return Ok(()) };
        self.directories.let_go(&place.parent)
    }
}

pub fn kind_of(error: &anyhow::Error) -> Option<io::ErrorKind> {
    error.downcast_ref::<io::Error>().map(io::Error::kind)
}

fn explain(action: &str, path: &Path, error: io::Error) -> anyhow::Error {
    let hint = match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EBUSY) => ", which is a mount point and cannot be replaced in one step",
        Some(Errno::EPERM) => " (is it or its directory immutable? see lsattr)",
        _ => "",
    };
    anyhow!(error).context(format!("cannot {action} {}{hint}", path.display()))
}

/// The content and attributes of a small file that Muster edits rather than owns.
pub fn read_small(found: Found, path: &Path) -> Result<Option<(Vec<u8>, Attributes)>> {
    const MOST: u64 = 16 << 20;
    match found {
        Found::Absent | Found::Symlink { .. } => Ok(None),
        Found::File(_, metadata) if metadata.len() > MOST => bail!("{} is larger than 16 MiB", path.display()),
        Found::File(file, metadata) => {
            let mut bytes = Vec::new();
            (&file).read_to_end(&mut bytes).with_context(|| format!("cannot read {}", path.display()))?;
            Ok(Some((bytes, Attributes::of(&file, &metadata).inherited())))
        }
    }
}
