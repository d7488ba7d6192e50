//! The exported records that count, indexed so that every filter is a look-up.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use muster_shared::exports::Record;
use muster_shared::names::{Hostname, Name, NodeId};
use muster_shared::text;

use super::render::pool_in;
use crate::fleet::{ExportFilter, Fleet};

/// One node's records, sorted by kind and name.
pub type Records = Arc<[Record]>;

/// Something outside a revision that a render can read.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Input {
    /// Its members.
    Pool(Name),
    /// The records under a key; with a name, only those of that name.
    Exports(Key, Option<String>),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    origin: Origin,
    /// `None`: any.
    kind: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Anywhere,
    Pool(String),
    Node(String),
}

fn or_any(part: &BTreeSet<String>) -> impl Iterator<Item = Option<String>> {
    part.iter().cloned().map(Some).chain(part.is_empty().then_some(None))
}

/// The narrowest keys that cover a filter.
fn keys(filter: &ExportFilter) -> impl Iterator<Item = Key> {
    let origins = match (&filter.nodes, &filter.pools) {
        (nodes, _) if !nodes.is_empty() => nodes.iter().cloned().map(Origin::Node).collect(),
        (_, pools) if !pools.is_empty() => pools.iter().cloned().map(Origin::Pool).collect(),
        _ => vec![Origin::Anywhere],
    };
    origins.into_iter().flat_map(|origin| or_any(&filter.kinds).map(move |kind| Key { origin: origin.clone(), kind }))
}

impl Input {
    pub fn read_by(filter: &ExportFilter) -> impl Iterator<Item = Self> {
        keys(filter).flat_map(|key| or_any(&filter.names).map(move |name| Self::Exports(key.clone(), name)))
    }
}

#[derive(Debug, PartialEq)]
pub struct Publisher {
    pub id: NodeId,
    pub name: Hostname,
    /// Its pool's present name, then the former ones.
    pub pools: Vec<Name>,
    pub address: Option<IpAddr>,
    pub records: Records,
}

impl Publisher {
    /// What this fleet calls its pool, or what that is called now.
    pub fn pool<'a>(&'a self, fleet: Option<&'a Fleet>) -> Option<&'a Name> {
        fleet.and_then(|fleet| Some(pool_in(fleet, &self.pools)?.0)).or(self.pools.first())
    }

    fn keys(&self, kind: &str) -> impl Iterator<Item = Key> {
        let pools = self.pools.iter().map(|pool| Origin::Pool(pool.to_string()));
        let origins = pools.chain([Origin::Anywhere, Origin::Node(self.name.to_string())]);
        origins.flat_map(|origin| [None, Some(kind.to_owned())].map(|kind| Key { origin: origin.clone(), kind }))
    }

    fn all_keys(&self) -> BTreeSet<Key> {
        by_kind(&self.records).flat_map(|(kind, _)| self.keys(kind)).collect()
    }
}

pub fn by_kind(records: &[Record]) -> impl Iterator<Item = (&str, &[Record])> {
    records.chunk_by(|a, b| a.kind == b.kind).map(|records| (records[0].kind.as_str(), records))
}

pub fn kind_range(records: &[Record], kind: &str) -> std::ops::Range<usize> {
    records.partition_point(|record| *record.kind < *kind)..records.partition_point(|record| *record.kind <= *kind)
}

/// The records that are in only one of two sets.
pub fn differing<'a>(a: &'a [Record], b: &'a [Record]) -> impl Iterator<Item = &'a Record> {
    let only_in =
        |own: &'a [Record], other: &'a [Record]| own.iter().filter(move |record| other.binary_search(record).is_err());
    only_in(a, b).chain(only_in(b, a))
}

/// A record, with the node that exports it.
#[derive(Debug, Clone)]
pub struct Found {
    pub publisher: Arc<Publisher>,
    at: usize,
}

/// Tells the records of one index apart.
pub type RecordId = (usize, usize);

impl Found {
    pub fn record(&self) -> &Record {
        &self.publisher.records[self.at]
    }

    pub fn id(&self) -> RecordId {
        (Arc::as_ptr(&self.publisher).addr(), self.at)
    }

    pub fn size(&self) -> usize {
        let Record { kind, name, value } = self.record();
        kind.len() + name.len() + value.len()
    }
}

/// A record that a file does without.
#[derive(Debug, Clone)]
pub struct LeftOut {
    pub found: Found,
    pub why: String,
}

impl std::fmt::Display for LeftOut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (record, node) = (self.found.record(), &self.found.publisher.name);
        // The name is not shortened here: the mask would not know a secret that is cut off in mid-sentence.
        let record = text::one_line(&format!("{}/{}", record.kind, record.name));
        write!(f, "export {record} of {node} is left out: {}", self.why)
    }
}

#[derive(Debug, Clone, Default)]
pub struct Index {
    publishers: BTreeMap<NodeId, Arc<Publisher>>,
    by_key: BTreeMap<Key, BTreeSet<NodeId>>,
    /// Grows with each change.
    pub version: u64,
}

impl Index {
    /// Gives the inputs that this changes.
    pub fn replace(&mut self, id: &NodeId, new: Option<Publisher>) -> BTreeSet<Input> {
        let new = new.filter(|new| !new.records.is_empty()).map(Arc::new);
        if self.publishers.get(id) == new.as_ref() {
            return BTreeSet::new();
        }
        self.version += 1;
        let old = self.publishers.remove(id);
        for key in old.iter().flat_map(|old| old.all_keys()) {
            if self.by_key.get_mut(&key).is_some_and(|nodes| nodes.remove(id) && nodes.is_empty()) {
                self.by_key.remove(&key);
            }
        }
        if let Some(new) = &new {
            new.all_keys().into_iter().for_each(|key| _ = self.by_key.entry(key).or_default().insert(id.clone()));
            self.publishers.insert(id.clone(), new.clone());
        }
        let changed: Vec<_> = match (&old, &new) {
            (Some(old), Some(new)) if (&old.name, &old.pools, old.address) == (&new.name, &new.pools, new.address) => {
                differing(&old.records, &new.records).map(|record| (new, record)).collect()
            }
            _ => {
                old.iter().chain(&new).flat_map(|side| side.records.iter().map(move |record| (side, record))).collect()
            }
        };
        let inputs = changed.into_iter().flat_map(|(publisher, record)| {
            let keys = publisher.keys(&record.kind);
            keys.flat_map(|key| [None, Some(record.name.clone())].map(|name| Input::Exports(key.clone(), name)))
        });
        inputs.collect()
    }

    /// Sorted by node, kind and name. Pools go by their names in `fleet`.
    pub fn find(&self, filter: &ExportFilter, fleet: Option<&Fleet>) -> Vec<Found> {
        let nodes = keys(filter).filter_map(|key| self.by_key.get(&key)).flatten();
        let mut publishers: Vec<_> = nodes.filter_map(|id| self.publishers.get(id)).collect();
        publishers.retain(|node| {
            filter.pools.is_empty() || node.pool(fleet).is_some_and(|pool| filter.pools.contains(pool.as_str()))
        });
        publishers.sort_unstable_by_key(|node| (&node.name, &node.id));
        publishers.dedup_by_key(|node| &node.id);
        let mut found = Vec::new();
        for publisher in publishers {
            let records = &publisher.records;
            let of_kinds = filter.kinds.iter().flat_map(|kind| kind_range(records, kind));
            let all = 0..if filter.kinds.is_empty() { records.len() } else { 0 };
            let named =
                of_kinds.chain(all).filter(|&at| filter.names.is_empty() || filter.names.contains(&records[at].name));
            found.extend(named.map(|at| Found { publisher: publisher.clone(), at }));
        }
        found
    }
}
