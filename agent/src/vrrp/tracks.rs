//! The files that keepalived tracks.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use muster_shared::desired::{DRAIN_FILE, TRACK_DIRECTORY, Track};
use muster_shared::durable;
use nix::errno::Errno;
use nix::sys::stat::Mode;

use crate::host::lock;
use crate::layout::Layout;

/// Where keepalived writes its transitions.
pub const FIFO: &str = "/run/muster-vrrp/transitions";

/// Does nothing where [`prepare`] or [`prepare_drain`] has not been.
pub fn set(layout: &Layout, track: Track, is_so: bool) {
    match write(&layout.locate(track.path()), if is_so { "1\n" } else { "0\n" }) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!("cannot write {}: {error}", track.path())
        }
        _ => {}
    }
}

pub fn is_set(layout: &Layout, track: Track) -> bool {
    fs::read(layout.locate(track.path())).is_ok_and(|found| !matches!(found.trim_ascii(), b"" | b"0"))
}

/// Only if it differs, and in one step: to keepalived an empty file says 0.
pub fn write(path: &Path, text: &str) -> io::Result<()> {
    // All writers of a file share its draft.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    if fs::read(path).is_ok_and(|found| found == text.as_bytes()) {
        return Ok(());
    }
    if !path.ends_with(DRAIN_FILE.trim_start_matches('/')) {
        // These go with the next boot, and a failover must not wait for a disk.
        let draft = path.with_added_extension(format!("{:?}", std::thread::current().id()));
        return fs::write(&draft, text).and_then(|()| fs::rename(&draft, path));
    }
    let _turn = lock(&TURN);
    durable::replace(path, text.as_bytes(), 0o644)
}

/// keepalived ignores a track file whose directory is missing, and at each reload removes a FIFO that it made itself.
pub fn prepare(layout: &Layout) -> Result<()> {
    fs::create_dir_all(layout.locate(TRACK_DIRECTORY)).with_context(|| format!("cannot create {TRACK_DIRECTORY}"))?;
    match nix::unistd::mkfifo(&layout.locate(FIFO), Mode::S_IRUSR | Mode::S_IWUSR) {
        Err(Errno::EEXIST) => Ok(()),
        made => made.with_context(|| format!("cannot create {FIFO}")),
    }
}

/// A file that is there is left to the follower, which knows better whether the node is drained by now.
pub fn prepare_drain(layout: &Layout, is_drained: bool) -> Result<()> {
    let (directory, path) = (drain_directory(layout), layout.locate(DRAIN_FILE));
    if path.exists() {
        return Ok(());
    }
    (fs::create_dir_all(&directory).and_then(|()| durable::sync_parent(&directory)))
        .and_then(|()| write(&path, if is_drained { "1\n" } else { "0\n" }))
        .with_context(|| format!("cannot create {DRAIN_FILE}"))
}

pub fn remove_drain(layout: &Layout) {
    let _ = fs::remove_dir_all(drain_directory(layout));
}

/// Removes the balancer's files, or all the others, and the directory with the last.
pub fn remove(layout: &Layout, of_balancer: bool) {
    let directory = layout.locate(TRACK_DIRECTORY);
    for file in fs::read_dir(&directory).into_iter().flatten().flatten() {
        if [Track::Unbalanced, Track::Stalled].iter().any(|track| file.file_name() == *track.name()) == of_balancer {
            let _ = fs::remove_file(file.path());
        }
    }
    let _ = fs::remove_dir(directory);
}

fn drain_directory(layout: &Layout) -> PathBuf {
    let mut path = layout.locate(DRAIN_FILE);
    path.pop();
    path
}
