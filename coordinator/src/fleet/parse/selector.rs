//! `pools`, `tags` and `nodes`: which nodes get an entry.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::names::{Hostname, Name};

use super::reader::{Item, Table};
use crate::fleet::index::{PoolIndex, PoolSet};
use crate::fleet::{NodeSettings, Pool, Selector};

/// What there is to select by.
pub struct Selectable<'a> {
    pub pools: &'a BTreeMap<Name, Pool>,
    index: PoolIndex<'a>,
    /// Every tag, with the pools in which some machine has it.
    tags: BTreeMap<&'a Name, BTreeSet<&'a Name>>,
}

impl<'a> Selectable<'a> {
    pub fn new(pools: &'a BTreeMap<Name, Pool>, nodes: &'a BTreeMap<Hostname, NodeSettings>) -> Self {
        let mut tags = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, pool) in pools {
            pool.tags.iter().for_each(|tag| _ = tags.entry(tag).or_default());
            for tag in pool.rack.iter().flat_map(|rack| &rack.machines).flat_map(|machine| &machine.tags) {
                tags.entry(tag).or_default().insert(name);
            }
        }
        nodes.values().flat_map(|node| &node.tags).for_each(|tag| _ = tags.entry(tag).or_default());
        Self { pools, index: PoolIndex::new(pools), tags }
    }

    pub fn pool(&self, item: &Item<'_>) -> Option<Name> {
        let pool: Name = item.parse()?;
        if !self.pools.contains_key(&pool) {
            let help = item.closest(pool.as_str(), self.pools.keys().map(Name::as_str));
            item.reject(format!("there is no pool {pool}"), help.unwrap_or(format!("add [pools.{pool}]")));
        }
        Some(pool)
    }

    fn tag(&self, item: &Item<'_>) -> Option<Name> {
        let tag: Name = item.parse()?;
        if !self.tags.contains_key(&tag) {
            let help = item.closest(tag.as_str(), self.tags.keys().map(|tag| tag.as_str()));
            item.warn(format!("no pool, machine or node has the tag {tag}"), help.unwrap_or_default());
        }
        Some(tag)
    }

    pub fn selector(&self, table: &Table<'_>) -> Selector {
        let part = |key| {
            let item = table.get(key)?;
            if item.list().is_empty() {
                return item
                    .fail("an empty list could mean no node or every node", "leave it out to select every node");
            }
            Some(item)
        };
        Selector {
            pools: part("pools").map(|item| item.set(|item| self.pool(item))).unwrap_or_default(),
            tags: part("tags").map(|item| item.set(|item| self.tag(item))).unwrap_or_default(),
            nodes: part("nodes").map(|item| item.set(Item::parse_lowercase)).unwrap_or_default(),
        }
    }

    pub fn reach(&self, select: &Selector) -> Reach {
        let (tags, nodes) = (select.tags.clone(), select.nodes.clone());
        Reach { is_everything: select.is_everything(), pools: self.index.named_by(select), tags, nodes }
    }

    /// Whether it selects some of a pool's machines, as far as the file tells.
    pub fn touches(&self, select: &Selector, name: &Name) -> bool {
        self.pools.get(name).is_some_and(|pool| select.covers(name, pool))
            || select.tags.iter().filter_map(|tag| self.tags.get(tag)).any(|pools| pools.contains(name))
    }
}

/// What one or more selectors are sure to select.
#[derive(Clone)]
pub struct Reach {
    is_everything: bool,
    /// With the pools that have its tags.
    pools: PoolSet,
    tags: BTreeSet<Name>,
    nodes: BTreeSet<Hostname>,
}

impl Reach {
    /// Selectors that meet only on some node are caught when it is rendered.
    pub fn meets(&self, other: &Self) -> bool {
        self.is_everything
            || other.is_everything
            || self.pools.meets(&other.pools)
            || !self.tags.is_disjoint(&other.tags)
            || !self.nodes.is_disjoint(&other.nodes)
    }

    pub fn add(&mut self, other: &Self) {
        self.is_everything |= other.is_everything;
        self.pools = self.pools.with(&other.pools);
        self.tags.extend(other.tags.iter().cloned());
        self.nodes.extend(other.nodes.iter().cloned());
    }
}
