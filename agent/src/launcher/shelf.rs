//! The launcher's files: `slots.json`, and the binaries in `slots/`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use muster_shared::blob::{Blob, Hash};
use muster_shared::durable;

use super::contract::{INCOMING, OWN_BINARY, PREDECESSOR};
use super::slots::Slots;
use crate::host::executable;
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

/// To be called before the launcher's file is replaced. A slot may name that binary, and then has no copy of it.
pub fn bequeath(layout: &Layout, launcher: &Path) -> Result<()> {
    let (Ok(bytes), Ok(Some(slots))) = (fs::read(launcher), Slots::read(layout)) else { return Ok(()) };
    let binary = Hash::of(&bytes);
    if slots.needed().contains(&binary) && !slot_path(layout, binary).exists() {
        durable::replace(&layout.state(PREDECESSOR), &bytes, 0o700).context("cannot keep the agent that runs")?;
    }
    Ok(())
}

fn slot_path(layout: &Layout, binary: Hash) -> PathBuf {
    layout.state(DIRECTORY).join(binary.to_string())
}

impl Shelf {
    pub fn open(layout: &Layout) -> Result<(Self, Slots)> {
        let own =
            executable::open(OWN_BINARY).and_then(Blob::of_reader).context("cannot read the launcher's binary")?.hash;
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
        executable::evict(&from);
        let binary = executable::open(&from).and_then(Blob::of_reader)?.hash;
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
        slot_path(&self.layout, binary)
    }

    /// Where a binary lies, once its content has been checked.
    pub fn find(&self, binary: Hash) -> Result<PathBuf> {
        if binary == self.own {
            return Ok(OWN_BINARY.into());
        }
        let path = self.path(binary);
        let found = executable::open(&path).and_then(Blob::of_reader).context("its file cannot be read")?;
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::launcher::contract::Slot;

    const OLD: &[u8] = b"the old launcher";

    fn node() -> (tempfile::TempDir, Layout) {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        layout.prepare().unwrap();
        (root, layout)
    }

    /// The content of the slot that a launcher starts with. `None` if it is its own binary.
    fn started(layout: &Layout) -> Option<Vec<u8>> {
        let (shelf, mut slots) = Shelf::open(layout).unwrap();
        slots.start().map(|binary| fs::read(shelf.find(binary).unwrap()).unwrap())
    }

    #[test]
    fn the_launcher_that_a_package_replaced_goes_on_as_the_agent_also_if_power_fails_meanwhile() {
        let (_root, layout) = node();
        for _ in 0..2 {
            fs::write(layout.state("predecessor.new"), OLD).unwrap();
            fs::rename(layout.state("predecessor.new"), layout.state("predecessor")).unwrap();
            assert_eq!(started(&layout).unwrap(), OLD);
            assert!(!layout.state("predecessor").exists());
        }
        assert_eq!(started(&layout).unwrap(), OLD);
        assert!(layout.state(format!("slots/{}", Hash::of(OLD))).exists());
    }

    #[test]
    fn a_predecessor_waits_while_the_record_cannot_be_read() {
        let (_root, layout) = node();
        fs::write(layout.state(PREDECESSOR), OLD).unwrap();
        fs::write(layout.state(Slots::FILE), "{").unwrap();
        assert_eq!(started(&layout), None);
        fs::remove_file(layout.state(Slots::FILE)).unwrap();
        assert_eq!(started(&layout).unwrap(), OLD);
    }

    #[test]
    fn a_node_that_was_rolled_back_to_its_launcher_stays_there_when_another_is_installed() {
        let (root, layout) = node();
        let launcher = root.path().join("launcher");
        fs::write(&launcher, OLD).unwrap();
        bequeath(&layout, &launcher).unwrap();
        assert_eq!(started(&layout), None, "with no slot, the installed binary runs");

        let mut slots = Slots::default();
        for binary in [Hash::of(b"the release that was taken back"), Hash::of(OLD)] {
            slots.begin_trial(Slot { binary, label: String::new() }, Duration::ZERO);
            slots.keep();
        }
        slots.write(&layout).unwrap();
        bequeath(&layout, &launcher).unwrap();
        assert_eq!(started(&layout).unwrap(), OLD);
    }
}
