//! What Muster owns on this machine, and what it still has to do about it.
//!
//! Each resource has a file of its own. So a change costs the same however many there are, and an entry that only a
//! newer agent understands is never rewritten.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, io};

use anyhow::{Context, Result};
use muster_shared::blob::{Blob, Hash};
use muster_shared::desired::{Resource, ResourceKey};
use muster_shared::durable::{self, Stored};
use serde::{Deserialize, Serialize};

use super::action::Action;
use super::places::Places;
use crate::host::lock;
use crate::layout::Layout;
use crate::record::advise;
use crate::resources::{self, Kind, Original};

const DIRECTORY: &str = "ledger";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry {
    /// `Some` from just before Muster first touches the resource until it has put this back.
    pub original: Option<Original>,
    /// The last version that was applied and whose triggers succeeded.
    pub good: Option<Resource>,
    /// A version that may be on the machine, wholly or in part, without having proved itself.
    pub tried: Option<Resource>,
    /// Written before the change that calls for them, and cleared after they have run.
    pub owed: Vec<Action>,
    /// How often `owed` was taken up again after the agent had stopped in the middle of it.
    pub resumed: u32,
    pub rejected: Option<Rejection>,
}

/// A change to a group that failed and was undone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection {
    /// The group's [`super::group::Group::fingerprint`].
    pub fingerprint: Hash,
    pub reason: String,
}

impl Entry {
    pub fn versions(&self) -> impl Iterator<Item = &Resource> {
        self.good.iter().chain(&self.tried)
    }

    pub fn kinds(&self) -> impl Iterator<Item = &dyn Kind> {
        self.versions().filter_map(resources::kind)
    }

    fn is_void(&self) -> bool {
        self.original.is_none() && self.owed.is_empty() && self.rejected.is_none()
    }
}

/// An entry on disk. Every build can read `key` and `needs`, whatever the entry is about.
#[derive(Serialize, Deserialize)]
struct Record {
    key: ResourceKey,
    needs: Vec<Blob>,
    entry: serde_json::Value,
}

impl Stored for Record {
    const FORMAT: u32 = 1;
}

#[derive(Default)]
pub struct Contents {
    pub entries: BTreeMap<ResourceKey, Entry>,
    /// Entries that this build cannot read, with the blobs that they need.
    pub foreign: BTreeMap<ResourceKey, Vec<Blob>>,
}

pub struct Ledger {
    layout: Layout,
    contents: Mutex<Contents>,
    pub places: Places,
}

impl Ledger {
    pub fn open(layout: &Layout) -> Result<Self> {
        let directory = layout.state(DIRECTORY);
        let mut contents = Contents::default();
        let listing = match fs::read_dir(&directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            listing => Some(listing.with_context(|| format!("cannot read {}", directory.display()))?),
        };
        for file in listing.into_iter().flatten() {
            let path = file?.path();
            if path.extension().is_none_or(|extension| extension != "json") {
                continue;
            }
            let Some(Record { key, needs, entry }) = Record::load(&path).map_err(|error| advise(error, DIRECTORY))?
            else {
                continue;
            };
            match serde_json::from_value(entry) {
                Ok(entry) => _ = contents.entries.insert(key, entry),
                Err(_) => _ = contents.foreign.insert(key, needs),
            }
        }
        let places = Places::default();
        for (key, entry) in &contents.entries {
            entry.kinds().flat_map(Kind::paths).try_for_each(|path| places.claim(layout, key, path, |_| true))?;
        }
        Ok(Self { layout: layout.clone(), contents: Mutex::new(contents), places })
    }

    /// The lock is never held across I/O.
    pub fn read<T>(&self, reader: impl FnOnce(&Contents) -> T) -> T {
        reader(&lock(&self.contents))
    }

    pub fn get(&self, key: &str) -> Entry {
        self.read(|contents| contents.entries.get(key).cloned().unwrap_or_default())
    }

    pub fn needs(&self) -> BTreeSet<Blob> {
        self.read(|Contents { entries, foreign }| {
            let known = entries.values().flat_map(Entry::versions).filter_map(Resource::content);
            known.chain(foreign.values().flatten().copied()).collect()
        })
    }

    /// Writes only what differs. One key must not be put by two threads at once.
    pub fn put(&self, key: &str, entry: &Entry) -> Result<()> {
        if self.read(|contents| contents.entries.get(key) == Some(entry).filter(|entry| !entry.is_void())) {
            return Ok(());
        }
        let before = self.read(|contents| contents.entries.get(key).cloned());
        if entry.is_void() {
            self.delete(key)?;
        } else {
            durable::create_directory(&self.layout.state(DIRECTORY))?;
            let needs = entry.versions().filter_map(Resource::content).collect();
            Record { key: key.to_owned(), needs, entry: serde_json::to_value(entry)? }.save(&self.path(key))?;
            lock(&self.contents).entries.insert(key.to_owned(), entry.clone());
        }
        if let Some(original) = before.and_then(|before| before.original).filter(|_| entry.original.is_none()) {
            original.discard(&self.layout);
        }
        Ok(())
    }

    pub fn forget(&self, key: &str) -> Result<()> {
        self.places.release(key);
        if self.read(|contents| contents.foreign.contains_key(key)) {
            return self.delete(key);
        }
        self.put(key, &Entry::default())
    }

    fn delete(&self, key: &str) -> Result<()> {
        durable::remove(&self.path(key))?;
        let mut contents = lock(&self.contents);
        contents.entries.remove(key);
        contents.foreign.remove(key);
        Ok(())
    }

    fn path(&self, key: &str) -> PathBuf {
        self.layout.state(DIRECTORY).join(format!("{:.32}.json", Hash::of(key.as_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::tests::{assert_keeps, assert_opens_whole};

    #[test]
    fn a_released_entry_opens_whole_and_is_written_under_the_same_name() {
        let (released, key) = (include_str!("../record/tests/ledger.json"), "file:/etc/motd");
        assert_opens_whole::<Record>(released);
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        let path = layout.state("ledger/2f03b746e8ae84861745d04bbc741b4a.json");
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, released)).unwrap();

        let ledger = Ledger::open(&layout).unwrap();
        let entry = Record::load(&path).unwrap().unwrap().entry;
        assert_keeps(&entry, &serde_json::to_value(ledger.get(key)).unwrap(), "/entry");
        assert_eq!(ledger.path(key), path);
    }
}
