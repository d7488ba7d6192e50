//! Room on the disk that is held back, so that a change can be undone when the disk is full.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::fcntl::posix_fallocate;

use crate::host::lock;
use crate::layout::Layout;
use crate::link::transfer::ensure_room;

/// Half of it is for the ledger. The reserve grows in steps of this size.
const LEAST: u64 = 256 << 10;
const MOST: u64 = 16 << 20;
/// The steps in which room is taken back, for as long as there is any.
const STEP: u64 = 4 << 10;
const NO_ROOM: [Errno; 2] = [Errno::ENOSPC, Errno::EDQUOT];

pub struct Reserve {
    path: PathBuf,
    /// It is locked while the room is lent.
    replaced: Mutex<Replaced>,
    is_rescuing: AtomicBool,
}

/// What the changes of this target have replaced.
#[derive(Default)]
struct Replaced {
    keys: BTreeSet<String>,
    bytes: u64,
}

impl Reserve {
    pub fn new(layout: &Layout) -> Self {
        Self { path: layout.state("reserve"), replaced: Mutex::default(), is_rescuing: AtomicBool::default() }
    }

    /// A new target has come. The changes of one that rescues the node are themselves an undo.
    pub fn begin(&self, is_rescuing: bool) {
        self.is_rescuing.store(is_rescuing, Relaxed);
        // The caller must not block, and a count that runs on only holds back more.
        if let Ok(mut replaced) = self.replaced.try_lock() {
            *replaced = Replaced::default();
        }
    }

    pub fn is_rescuing(&self) -> bool {
        self.is_rescuing.load(Relaxed)
    }

    /// Holds back the room to undo a change that replaces this many bytes. The reserve never shrinks by itself.
    pub fn secure(&self, key: &str, bytes: u64) -> Result<()> {
        let mut replaced = lock(&self.replaced);
        if replaced.keys.insert(key.to_owned()) {
            replaced.bytes = replaced.bytes.saturating_add(bytes);
        }
        let wanted = replaced.bytes.saturating_add(LEAST / 2).min(MOST).next_multiple_of(LEAST);
        if self.size() < wanted {
            match self.enlarge(wanted) {
                Err(error) if is_for_want_of_room(&error.to_string()) => {
                    let (size, path) = (muster_shared::text::bytes(wanted), self.path.display());
                    return Err(error).with_context(|| {
                        format!("it waits for room on the disk: {path} must hold {size}, to be able to undo it")
                    });
                }
                // A file system that cannot hold room back must not keep the node from changing.
                Err(error) => tracing::warn!("cannot make {}: {error}", self.path.display()),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// Takes a step that is safe to repeat. If the disk is too full for it, it is repeated in the reserve's room.
    pub fn lend<T>(&self, mut step: impl FnMut() -> Result<T>) -> Result<T> {
        match step() {
            Err(error) if is_for_want_of_room(&format!("{error:#}")) => {
                let _alone = lock(&self.replaced);
                let size = self.size();
                // Removed and not emptied, in case it is inodes that are lacking.
                let _ = fs::remove_file(&self.path);
                let result = step();
                // Whatever is filling the disk would have the rest in a moment.
                let _ = self.grow(size, STEP);
                result
            }
            result => result,
        }
    }

    fn size(&self) -> u64 {
        fs::metadata(&self.path).map_or(0, |file| file.len())
    }

    /// All or nothing, and never with the last of the disk.
    fn enlarge(&self, wanted: u64) -> io::Result<()> {
        let before = self.size();
        let room = ensure_room(self.path.parent().unwrap_or(&self.path), wanted.saturating_sub(before));
        // An `Errno` says only that the file system gave no answer.
        if room.is_err_and(|error| !error.is::<Errno>()) {
            return Err(Errno::ENOSPC.into());
        }
        self.grow(wanted, wanted).inspect_err(|_| {
            // ext4 keeps what a failed call has allocated.
            let _ = File::options().write(true).open(&self.path).and_then(|file| file.set_len(before));
        })
    }

    fn grow(&self, size: u64, step: u64) -> io::Result<()> {
        let file = File::options().write(true).create(true).truncate(false).open(&self.path)?;
        for offset in (0..size).step_by(step as usize) {
            posix_fallocate(&file, offset.cast_signed(), step.cast_signed())?;
        }
        file.sync_all()
    }
}

/// By its words, because those are all that is left of an error in a status, or of one that another program met.
pub fn is_for_want_of_room(error: &str) -> bool {
    NO_ROOM.iter().any(|errno| error.contains(errno.desc()) || error.contains(&io::Error::from(*errno).to_string()))
}
