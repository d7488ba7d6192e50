//! Records in memory that know which of them the store has yet to get.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Deref;
use std::str::FromStr;

use anyhow::{Context, Result};
use muster_shared::durable::Stored;

use crate::store::{Store, Write};

/// Reads like a map. A change that changes nothing causes no write.
pub struct Table<K, V> {
    records: BTreeMap<K, V>,
    unsaved: BTreeSet<K>,
    edits: u64,
}

impl<K, V> Deref for Table<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.records
    }
}

impl<K: Ord + Clone + Display + FromStr, V: Stored + Clone + PartialEq> Table<K, V> {
    pub(super) fn load(store: &mut dyn Store, name: &str) -> Result<Self> {
        let prefix = format!("{name}/");
        let mut records = BTreeMap::new();
        for (key, json) in store.range(&prefix)? {
            let parsed = key.strip_prefix(&prefix).and_then(|key| key.parse().ok());
            records
                .insert(parsed.with_context(|| format!("the store has a damaged key {key:?}"))?, decode(&key, &json)?);
        }
        Ok(Self { records, unsaved: BTreeSet::new(), edits: 0 })
    }

    pub(super) fn take_writes(&mut self, name: &str, writes: &mut Vec<Write>) -> Result<()> {
        for key in std::mem::take(&mut self.unsaved) {
            writes.push((format!("{name}/{key}"), self.records.get(&key).map(Stored::to_json).transpose()?));
        }
        Ok(())
    }

    #[cfg(test)]
    pub(super) fn mark_unsaved(&mut self) {
        self.unsaved.extend(self.records.keys().cloned());
    }

    /// Grows with each change.
    pub(super) fn edits(&self) -> u64 {
        self.edits
    }

    pub fn insert(&mut self, key: K, record: V) {
        if self.records.get(&key) != Some(&record) {
            self.unsaved.insert(key.clone());
            self.edits += 1;
            self.records.insert(key, record);
        }
    }

    /// Says whether the record is there and has changed.
    pub fn update(&mut self, key: &K, change: impl FnOnce(&mut V)) -> bool {
        let changed = self.records.get_mut(key).is_some_and(|record| changes(record, change));
        if changed {
            self.unsaved.insert(key.clone());
            self.edits += 1;
        }
        changed
    }

    pub fn update_where(&mut self, chosen: impl Fn(&V) -> bool, change: impl Fn(&mut V)) {
        for (key, record) in self.records.iter_mut().filter(|(_, record)| chosen(record)) {
            if changes(record, &change) {
                self.unsaved.insert(key.clone());
                self.edits += 1;
            }
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let record = self.records.remove(key)?;
        self.unsaved.insert(key.clone());
        self.edits += 1;
        Some(record)
    }

    /// Gives back what it removed.
    pub fn remove_where(&mut self, unwanted: impl Fn(&K, &V) -> bool) -> Vec<V> {
        let keys: Vec<_> =
            self.records.iter().filter(|(key, record)| unwanted(key, record)).map(|(key, _)| key.clone()).collect();
        keys.iter().filter_map(|key| self.remove(key)).collect()
    }
}

/// A record of which there is only one.
pub struct Single<V> {
    record: V,
    unsaved: bool,
    edits: u64,
}

impl<V> Deref for Single<V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.record
    }
}

impl<V: Stored + Default + Clone + PartialEq> Single<V> {
    pub(super) fn load(store: &mut dyn Store, name: &str) -> Result<Self> {
        let record =
            store.range(name)?.iter().find(|(key, _)| key == name).map(|(key, json)| decode(key, json)).transpose()?;
        Ok(Self { record: record.unwrap_or_default(), unsaved: false, edits: 0 })
    }

    pub(super) fn take_writes(&mut self, name: &str, writes: &mut Vec<Write>) -> Result<()> {
        if std::mem::take(&mut self.unsaved) {
            writes.push((name.to_owned(), Some(self.record.to_json()?)));
        }
        Ok(())
    }

    #[cfg(test)]
    pub(super) fn mark_unsaved(&mut self) {
        self.unsaved = true;
    }

    pub fn update(&mut self, change: impl FnOnce(&mut V)) {
        if changes(&mut self.record, change) {
            (self.unsaved, self.edits) = (true, self.edits + 1);
        }
    }

    /// Grows with each change.
    pub(super) fn edits(&self) -> u64 {
        self.edits
    }
}

fn changes<V: Clone + PartialEq>(record: &mut V, change: impl FnOnce(&mut V)) -> bool {
    let before = record.clone();
    change(record);
    *record != before
}

fn decode<V: Stored>(key: &str, json: &[u8]) -> Result<V> {
    let step = "run the Muster that wrote it, or restore a backup";
    V::from_json(json).map_err(|error| {
        anyhow::anyhow!("cannot read the record {key:?} in the store (state.redb, or etcd): {error}; {step}")
    })
}
