//! The launcher's files: `slots.json`, and the binaries in `slots/`.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use muster_shared::blob::{Blob, Hash};
use muster_shared::durable;

use super::contract::{INCOMING, OWN_BINARY, PREDECESSOR};
use super::slots::Slots;
use crate::layout::Layout;
use crate::record::Record;

const DIRECTORY: &str = "slots";

pub struct Shelf {
    layout: Layout,
    /// The launcher's own binary.
    pub own: Hash,
    /// What is on disk, or why it cannot be read. An unreadable file is never overwritten, nor any binary removed.
    stored: Result<Slots, String>,
}

impl Shelf {
    pub fn open(layout: &Layout) -> Result<(Self, Slots)> {
        let own = File::open(OWN_BINARY).and_then(Blob::of_reader).context("cannot read the launcher's binary")?.hash;
        let stored = Slots::read(layout).map(Option::unwrap_or_default).map_err(|error| error.to_string());
        let mut slots = stored.clone().unwrap_or_else(|error| {
            super::log(&format!("running the installed binary: {error}"));
            Slots::default()
        });
        let mut shelf = Self { layout: layout.clone(), own, stored };
        if let Err(error) = shelf.inherit(&mut slots) {
            super::log(&format!("cannot keep the binary that was installed before: {error:#}"));
        }
        Ok((shelf, slots))
    }

    /// Puts the last launcher's binary into a slot, so that a new launcher does not change which agent runs.
    fn inherit(&mut self, slots: &mut Slots) -> Result<()> {
        let from = self.layout.state(PREDECESSOR);
        if self.stored.is_err() || !from.exists() {
            return Ok(());
        }
        let binary = File::open(&from).and_then(Blob::of_reader)?.hash;
        if binary != self.own {
            slots.inherit(binary);
            let to = self.path(binary);
            if slots.needed().contains(&binary) && !to.exists() {
                fs::create_dir_all(self.layout.state(DIRECTORY))?;
                fs::hard_link(&from, &to).and_then(|()| durable::sync_parent(&to))?;
            }
            self.save(slots)?;
        }
        // Power fails here: the next start does all of this again, to no further effect.
        Ok(fs::remove_file(from)?)
    }

    fn path(&self, binary: Hash) -> PathBuf {
        self.layout.state(DIRECTORY).join(binary.to_string())
    }

    /// Where a binary lies, once its content has been checked.
    pub fn find(&self, binary: Hash) -> Result<PathBuf> {
        if binary == self.own {
            return Ok(OWN_BINARY.into());
        }
        let path = self.path(binary);
        let found = File::open(&path).and_then(Blob::of_reader).context("its file cannot be read")?;
        if found.hash != binary {
            let _ = fs::remove_file(&path);
            bail!("its file was damaged on disk");
        }
        Ok(path)
    }

    pub fn available(&self, slots: &Slots) -> Vec<Hash> {
        slots.needed().into_iter().filter(|binary| self.path(*binary).exists()).chain([self.own]).collect()
    }

    /// Moves a candidate out of the agent's reach.
    pub fn take_in(&self, binary: Hash) -> Result<()> {
        let (from, to) = (self.layout.state(INCOMING).join(binary.to_string()), self.path(binary));
        if binary != self.own && from.exists() {
            let moved = fs::create_dir_all(self.layout.state(DIRECTORY)).and_then(|()| fs::rename(&from, &to));
            moved.and_then(|()| durable::sync_parent(&to)).with_context(|| format!("cannot write {}", to.display()))?;
        }
        // Power fails here: no record names the file, and the next save removes or uses it.
        ensure!(binary == self.own || to.exists(), "{} is missing", from.display());
        Ok(())
    }

    /// Writes only what has changed, then removes the binaries that the record on disk no longer names.
    pub fn save(&mut self, slots: &Slots) -> Result<()> {
        match &self.stored {
            Ok(stored) if stored == slots => return Ok(()),
            Ok(_) => slots.write(&self.layout)?,
            Err(error) => bail!("{error}"),
        }
        self.stored = Ok(slots.clone());
        if let Err(error) = self.collect(&slots.needed())
            && error.kind() != io::ErrorKind::NotFound
        {
            super::log(&format!("cannot remove old binaries: {error}"));
        }
        Ok(())
    }

    fn collect(&self, needed: &[Hash]) -> io::Result<()> {
        for entry in fs::read_dir(self.layout.state(DIRECTORY))? {
            let path = entry?.path();
            if !needed.iter().any(|binary| self.path(*binary) == path) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
