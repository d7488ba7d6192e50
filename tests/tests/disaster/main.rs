//! Losing the coordinator, and finding out what is wrong: backups, restores, an empty state directory, and `doctor`.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod backups;
mod clouds;
mod doctors;
mod saved_plans;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use muster_tests::Coordinator;

fn motd(text: &str) -> String {
    format!("name = 'test'\nrollout.soak = '0s'\n[pools.edge]\n[[files]]\npath = '/etc/motd'\ncontent = '{text}'\n")
}

/// The host is gone, and another one has its address.
fn lose(coordinator: &mut Coordinator) {
    coordinator.stop();
    fs::remove_dir_all(coordinator.state_dir()).unwrap();
}

fn restore(coordinator: &mut Coordinator, backup: &str) {
    lose(coordinator);
    coordinator.run(&["restore", backup]).ok();
    coordinator.restart();
}

/// Every file under a directory, with the hash of its content.
fn files(directory: &Path) -> BTreeMap<PathBuf, muster_shared::blob::Hash> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let hashed = |path: PathBuf| match path.is_dir() {
        true => files(&path),
        false => fs::read(&path).map(|bytes| (path, muster_shared::blob::Hash::of(&bytes))).into_iter().collect(),
    };
    paths.flat_map(hashed).collect()
}
