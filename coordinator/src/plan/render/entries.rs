//! Finds the entries that select a node, without a look at the others.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use muster_shared::names::{Hostname, Name};

use crate::fleet::Entry;
use crate::plan::resources::Prepared;

/// Entries are known by their place in the fleet.
#[derive(Default)]
pub(super) struct Entries {
    /// As the fleet file gives them, so without what a template or a secret fills in.
    pub prepared: Vec<Arc<Prepared>>,
    /// Whether another entry has the same key.
    pub is_contested: Vec<bool>,
    everywhere: Vec<usize>,
    by_pool: HashMap<Name, Vec<usize>>,
    by_tag: HashMap<Name, Vec<usize>>,
    by_node: HashMap<Hostname, Vec<usize>>,
}

impl Entries {
    pub fn of(all: &[Entry]) -> Self {
        let mut entries = Self::default();
        for (place, Entry { select, resource, .. }) in all.iter().enumerate() {
            entries.prepared.push(Prepared::new(resource.clone()));
            entries.everywhere.extend(select.is_everything().then_some(place));
            select.pools.iter().for_each(|pool| entries.by_pool.entry(pool.clone()).or_default().push(place));
            select.tags.iter().for_each(|tag| entries.by_tag.entry(tag.clone()).or_default().push(place));
            select.nodes.iter().for_each(|node| entries.by_node.entry(node.clone()).or_default().push(place));
        }
        let mut counts = HashMap::<_, usize>::new();
        entries.prepared.iter().for_each(|prepared| *counts.entry(&prepared.key).or_default() += 1);
        let is_contested = entries.prepared.iter().map(|prepared| counts.get(&prepared.key) > Some(&1)).collect();
        Self { is_contested, ..entries }
    }

    /// In the order of the fleet file.
    pub fn selecting(&self, pool: &Name, tags: &BTreeSet<Name>, node: &Hostname) -> Vec<usize> {
        let by_tag = tags.iter().map(|tag| self.by_tag.get(tag));
        let lists = [Some(&self.everywhere), self.by_pool.get(pool), self.by_node.get(node)].into_iter().chain(by_tag);
        let mut places: Vec<usize> = lists.flatten().flatten().copied().collect();
        places.sort();
        places.dedup();
        places
    }
}
