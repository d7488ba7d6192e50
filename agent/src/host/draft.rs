//! Puts a file or symlink in place in one step, under no other name that a program could pick up.
//!
//! A file is written with no name at all, in the directory that it is meant for, whose SELinux label and default ACL it
//! therefore gets. Linux cannot link over an existing name, so it then needs one for an instant. That name lies in the
//! agent's own directory; only on another mount is it a hidden one beside the file.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use muster_shared::blob::Hash;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, fchownat, linkat, symlinkat, unlinkat};

use super::place::{Place, path_of};

/// Globs skip the dot, and run-parts, cron and logrotate the tilde. The next attempt at the path finds it again.
fn draft_name(place: &Place) -> String {
    format!(".muster-{:.16}~", Hash::of(place.parent.join(&place.name).as_os_str().as_bytes()))
}

/// Removes what a crash may have left beside the file.
pub fn discard(place: &Place) {
    let _ = unlinkat(&place.directory, draft_name(place).as_str(), UnlinkatFlags::NoRemoveDir);
}

pub fn write(place: &Place, staging: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    discard(place);
    let (flags, private) = (OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::from_bits_truncate(0o600));
    let fill_and_sync = |file: &File| fill(file).and_then(|()| file.sync_all());
    match openat(&place.directory, ".", flags | OFlag::O_TMPFILE, private).map(File::from) {
        Ok(file) => {
            fill_and_sync(&file)?;
            let link = |directory: &File, name: &OsStr| {
                linkat(AT_FDCWD, &path_of(&file), directory, name, AtFlags::AT_SYMLINK_FOLLOW)
            };
            match link(&place.directory, &place.name) {
                Err(Errno::EEXIST) => replace(place, staging, link)?,
                linked => linked?,
            }
        }
        // NFS and some others have no nameless files.
        Err(Errno::EOPNOTSUPP | Errno::EISDIR) => {
            let name = draft_name(place);
            let file = openat(&place.directory, name.as_str(), flags | OFlag::O_CREAT | OFlag::O_EXCL, private)?;
            fill_and_sync(&file.into())
                .and_then(|()| Ok(renameat(&place.directory, name.as_str(), &place.directory, &*place.name)?))
                .inspect_err(|_| discard(place))?;
        }
        Err(error) => return Err(error.into()),
    }
    place.sync()
}

pub fn symlink(place: &Place, staging: &Path, target: &Path, uid: u32, gid: u32) -> io::Result<()> {
    discard(place);
    replace(place, staging, |directory, name| {
        symlinkat(target, directory, name)?;
        fchownat(directory, name, Some(uid.into()), Some(gid.into()), AtFlags::AT_SYMLINK_NOFOLLOW)
    })?;
    place.sync()
}

fn replace(place: &Place, staging: &Path, make: impl Fn(&File, &OsStr) -> nix::Result<()>) -> io::Result<()> {
    let name = draft_name(place);
    let by_way_of = |directory: &File| {
        make(directory, name.as_ref())
            // Power fails here: the old file stands. The agent empties its staging directory when it starts.
            .and_then(|()| renameat(directory, name.as_str(), &place.directory, &*place.name))
            .inspect_err(|_| _ = unlinkat(directory, name.as_str(), UnlinkatFlags::NoRemoveDir))
    };
    match by_way_of(&File::open(staging)?) {
        Err(Errno::EXDEV | Errno::ENOSPC) => Ok(by_way_of(&place.directory)?),
        replaced => Ok(replaced?),
    }
}
