//! Small file systems that really fill up. They need root.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use nix::sys::statvfs::statvfs;

use crate::{run, wait_for};

/// Only what is written takes memory.
const ROOMY: u64 = 512 << 20;

/// A tmpfs. Only this thread, and the threads and programs that it starts from now on, can see it, so it never outlasts
/// the test.
pub struct Disk(PathBuf);

impl Disk {
    /// Mounts one on a directory that nothing is using, and moves what is in there onto it.
    #[track_caller]
    pub fn at(directory: &Path) -> Self {
        thread_local!(static IS_APART: Cell<bool> = const { Cell::new(false) });
        if !IS_APART.replace(true) {
            unshare(CloneFlags::CLONE_NEWNS).expect("this test mounts file systems, and needs root");
            run(Command::new("mount").args(["--make-rprivate", "/"])).ok();
        }
        // The shell's working directory stays the one beneath.
        let script = format!(r#"mount -t tmpfs -o size={ROOMY} muster-test "$1" && cp -a . "$1""#);
        run(Command::new("sh").args(["-c", &script, "sh"]).arg(directory).current_dir(directory)).ok();
        Self(directory.to_owned())
    }

    /// Shrinks it to what it holds. Room that is freed later can be used again, as on any disk.
    #[track_caller]
    pub fn fill(&self) {
        self.leave(0);
    }

    /// Shrinks it until only this many bytes are free.
    #[track_caller]
    pub fn leave(&self, bytes: u64) {
        // It fails if more has been written meanwhile.
        wait_for("the disk to shrink", || {
            let disk = statvfs(&self.0).unwrap();
            // A size of 0 would mean no limit.
            self.resize(((disk.blocks() - disk.blocks_free()) * disk.fragment_size() + bytes).max(1))
        });
    }

    #[track_caller]
    pub fn make_room(&self) {
        assert!(self.resize(ROOMY), "cannot resize {}", self.0.display());
    }

    fn resize(&self, bytes: u64) -> bool {
        run(Command::new("mount").args(["-o", &format!("remount,size={bytes}")]).arg(&self.0)).succeeded()
    }

    /// Every file and directory, with its inode and the time of its last change. Any write makes this differ.
    pub fn stamps(&self) -> BTreeMap<PathBuf, (u64, i64, i64)> {
        let (mut stamps, mut open) = (BTreeMap::new(), vec![self.0.clone()]);
        while let Some(path) = open.pop() {
            let Ok(found) = fs::symlink_metadata(&path) else { continue };
            if found.is_dir() {
                open.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()));
            }
            stamps.insert(path, (found.ino(), found.ctime(), found.ctime_nsec()));
        }
        stamps
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}
