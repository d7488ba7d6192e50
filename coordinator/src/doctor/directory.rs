//! The state directory, as the coordinator's user finds it.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use muster_shared::blob::Blob;
use muster_shared::checkup::Checkup;
use muster_shared::text;
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};

use crate::backup::{self, KEY_FILE, Records};
use crate::store::{self, Location, blobs};
use crate::world::World;

const AMPLE_ROOM: u64 = 256 << 20;
const RESTORE: &str = "put it back, or `muster restore` a backup into an empty directory";

/// Says whether there is more to look at.
pub fn check(checkup: &mut Checkup, directory: &Path) -> bool {
    let (subject, shown) = ("state directory", directory.display());
    let usable = access(directory, AccessFlags::R_OK | AccessFlags::W_OK | AccessFlags::X_OK);
    if let Err(error) = usable {
        let next = "run this as root, name the right one with --state-dir, or `muster restore` a backup into it";
        checkup.fault(subject, &format!("cannot use {shown}: {}", error.desc()), next);
        return false;
    }
    if let Err(error) = backup::check_finished(directory) {
        checkup.fault(subject, &error.to_string(), "the same command finishes it");
        return false;
    }
    checkup.ok(subject, &shown.to_string());

    let mode = |path: &Path| fs::metadata(path).map_or(0, |found| found.mode() & 0o777);
    let mut open: Vec<_> = [KEY_FILE, store::FILE].map(|name| directory.join(name)).into();
    open.retain(|path| mode(path) & 0o077 != 0);
    open.extend(Some(directory.to_owned()).filter(|path| mode(path) & 0o027 != 0));
    for path in &open {
        let message = format!("{} has mode {:o}, and is open to other users", path.display(), mode(path));
        checkup.fault("modes", &message, &format!("chmod go= {}", path.display()));
    }
    if open.is_empty() {
        checkup.ok("modes", "the key and the store are closed to other users");
    }
    match statvfs(directory) {
        Ok(disk) => {
            let bytes = disk.blocks_available().saturating_mul(disk.fragment_size());
            checkup.room(bytes, disk.files() == 0 || disk.files_available() > 0, AMPLE_ROOM);
        }
        Err(error) => checkup.warn("free space", &format!("it cannot be told: {}", error.desc()), "look with `df`"),
    }
    true
}

pub fn is_locked(directory: &Path) -> bool {
    File::open(directory.join("lock")).is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// Reads the store of a coordinator that is not running.
pub fn records_at_rest(checkup: &mut Checkup, directory: &Path, location: &Location) -> Option<Records> {
    let file = directory.join(store::FILE);
    if !location.is_shared() && !file.exists() {
        let next = format!("`muster serve` sets up a new fleet; --store names etcd; if there was one, {RESTORE}");
        checkup.fault("store", &format!("there is no {}", file.display()), &next);
        return None;
    }
    let records = store::open(location, directory).and_then(|mut store| Records::of(&mut *store));
    records.inspect_err(|error| checkup.fault("store", &format!("{error:#}"), RESTORE)).ok()
}

/// Whether a coordinator could start on these records, with the key and the blobs that are on disk now.
pub fn check_contents(checkup: &mut Checkup, directory: &Path, mut records: Records) -> Option<World> {
    let world = match World::load(&mut records) {
        Ok(world) => world,
        Err(error) => {
            checkup.fault("store", &format!("{error:#}"), "run the build that wrote it, or `muster restore` a backup");
            return None;
        }
    };
    checkup.ok("store", &format!("all {} records can be read", records.0.len()));
    let path = directory.join(KEY_FILE);
    match fs::read(&path).map_err(anyhow::Error::from).and_then(|key| records.check_key(&key)) {
        Ok(()) => checkup.ok("key", "it opens the fleet's keys"),
        Err(error) => checkup.fault("key", &format!("{}: {error:#}", path.display()), RESTORE),
    }
    check_blobs(checkup, &directory.join(blobs::DIRECTORY), &world.blobs_in_use());
    Some(world)
}

fn check_blobs(checkup: &mut Checkup, directory: &Path, used: &BTreeSet<Blob>) {
    let faults = used.iter().filter_map(|blob| backup::check_blob(&directory.join(blob.hash.to_string()), *blob).err());
    match faults.map(|why| format!("{why:#}")).collect::<Vec<_>>() {
        faults if faults.is_empty() => checkup.ok("blobs", &format!("all {} that are in use are whole", used.len())),
        faults => {
            let next = format!(
                "delete the damaged ones from {}; then `muster apply` uploads files again, and `muster release add` agents",
                directory.display()
            );
            checkup.fault("blobs", &text::some_of(&faults), &next);
        }
    }
}

pub fn check_socket(checkup: &mut Checkup, socket: &Path) {
    match fs::metadata(socket).map(|found| found.mode() & 0o777) {
        Ok(mode) if mode & 0o007 != 0 => {
            let message = format!("{} has mode {mode:o}, so any user can command the fleet", socket.display());
            checkup.fault("socket", &message, "restart the coordinator, which makes it anew");
        }
        _ => checkup.ok("socket", &format!("the coordinator answers on {}", socket.display())),
    }
}
