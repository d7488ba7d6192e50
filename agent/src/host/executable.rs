//! Keeps an agent's binary in the page cache as single pages.
//!
//! The kernel caches what is written at once, or read ahead, in pieces of up to 2 MiB, and maps a whole piece when a
//! process touches any of it. That would make much of the code resident which an idle agent never runs.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{Advice, fadvise};

/// For reading with no read-ahead.
pub fn open(path: impl AsRef<Path>) -> io::Result<File> {
    File::open(path).inspect(|file| _ = fadvise(file, 0, None, Advice::Random))
}

/// Has a binary that was just written and synced come from the disk the next time.
pub fn evict(path: &Path) {
    let _ = File::open(path).map(|file| fadvise(file, 0, None, Advice::DontNeed));
}
