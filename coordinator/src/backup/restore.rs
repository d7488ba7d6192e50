//! Puts a backup into a state directory and a store.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use muster_shared::durable;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Uid};

use super::archive::{self, Contents, Summary};
use super::{KEY_FILE, Records};
use crate::daemon;
use crate::store::blobs::{self, Blobs};
use crate::store::{self, Location, Store};
use crate::world::World;

/// In the state directory from a restore's first change to its last.
const UNFINISHED: &str = "restore.unfinished";

/// A coordinator that started on half a restore would make a new CA, or fail on a key that is not its store's.
pub fn check_finished(directory: &Path) -> Result<()> {
    if directory.join(UNFINISHED).try_exists()? {
        bail!("a restore into {} was interrupted; run `muster restore` again", directory.display());
    }
    Ok(())
}

pub fn restore(mut backup: File, directory: &Path, location: &Location) -> Result<Summary> {
    let Contents { summary, key_file, mut records } =
        archive::read(&backup, |_| Ok(())).context("cannot read the backup, so nothing was changed")?;
    let mut world = records.open(&key_file).with_context(|| {
        format!(
            "this build cannot use the backup, which commit {} made, so nothing was changed",
            summary.commit.short()
        )
    })?;
    world.mark_restored(summary.created_at);
    records.commit(world.take_writes()?)?;

    umask(Mode::from_bits_truncate(0o027));
    act_as_owner_of(directory)?;
    let _lock = daemon::lock(directory)?;
    let mut store = store::open(location, directory)?;
    let marker = directory.join(UNFINISHED);
    let present = vacant(&mut *store, marker.try_exists()?)?;

    durable::replace(&marker, b"", 0o600).context("cannot write to the state directory")?;
    // Power fails from here on: no coordinator starts, and the same command does all of this again.
    let mut finish = || -> Result<()> {
        let blobs = Blobs::open(&directory.join(blobs::DIRECTORY))?;
        backup.rewind()?;
        archive::read(&backup, |content| store_blob(&blobs, content))?;
        durable::sync_parent(&directory.join(blobs::DIRECTORY))?;
        place_key(directory, &key_file)?;
        let surplus = present.0.keys().filter(|key| !records.0.contains_key(*key)).map(|key| (key.clone(), None));
        let mut writes: Vec<_> = surplus.collect();
        writes.extend(std::mem::take(&mut records.0).into_iter().map(|(key, value)| (key, Some(value))));
        store.commit(writes)?;
        fs::remove_file(&marker)?;
        Ok(durable::sync_parent(&marker)?)
    };
    finish().context("the restore is unfinished; mend the cause, and run it again")?;
    Ok(summary)
}

/// Files that root made in the directory of the user `muster` would be closed to the coordinator.
pub fn act_as_owner_of(directory: &Path) -> Result<()> {
    let Some(found) = fs::metadata(directory).ok().filter(|found| found.uid() != 0 && unistd::geteuid().is_root())
    else {
        return Ok(());
    };
    unistd::setgroups(&[])
        .and_then(|()| unistd::setgid(Gid::from_raw(found.gid())))
        .and_then(|()| unistd::setuid(Uid::from_raw(found.uid())))
        .with_context(|| format!("cannot become the owner of {}", directory.display()))
}

/// Gives what the store has, if nothing is lost with that.
fn vacant(store: &mut dyn Store, was_interrupted: bool) -> Result<Records> {
    const NEXT: &str = "nothing was changed; move the state directory aside, or name another directory or store";
    let mut present = Records::of(store)?;
    let world = World::load(&mut present).with_context(|| format!("there are records here already, and {NEXT}"))?;
    if world.holds_a_fleet() && !(was_interrupted && world.recovery.just_restored) {
        let name = world.fleet().map_or("a fleet".to_owned(), |fleet| format!("fleet {}", fleet.name));
        bail!("the store holds {name} already, and {NEXT}");
    }
    Ok(present)
}

fn store_blob(blobs: &Blobs, content: &mut dyn Read) -> Result<()> {
    let (mut upload, mut buffer) = (blobs.upload()?, vec![0; 256 << 10]);
    loop {
        match content.read(&mut buffer)? {
            0 => return Ok(upload.finish().map(drop)?),
            count => upload.write(&buffer[..count])?,
        }
    }
}

/// A key that is there may be the only one to a store that lies elsewhere, so it is kept under another name.
fn place_key(directory: &Path, key_file: &[u8]) -> io::Result<()> {
    let path = directory.join(KEY_FILE);
    match fs::read(&path) {
        Ok(present) if present == key_file => return Ok(()),
        Ok(present) => {
            let name = format!("replaced-{:.8}", muster_shared::blob::Hash::of(&present));
            durable::replace(&path.with_added_extension(name), &present, 0o600)?;
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    durable::replace(&path, key_file, 0o600)
}
