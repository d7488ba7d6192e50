//! `pools`, `tags` and `nodes`: which nodes get an entry.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::names::{Hostname, Name};

use super::reader::{Item, Table};
use crate::fleet::{NodeSettings, Pool, Selector};

/// What there is to select by.
pub struct Selectable<'a> {
    pub pools: &'a BTreeMap<Name, Pool>,
    /// Every tag, with the pools that have it, and those in which some machine has it.
    tags: BTreeMap<&'a Name, (Vec<&'a Name>, BTreeSet<&'a Name>)>,
}

impl<'a> Selectable<'a> {
    pub fn new(pools: &'a BTreeMap<Name, Pool>, nodes: &'a BTreeMap<Hostname, NodeSettings>) -> Self {
        let mut tags = BTreeMap::<_, (Vec<_>, BTreeSet<_>)>::new();
        for (name, pool) in pools {
            pool.tags.iter().for_each(|tag| tags.entry(tag).or_default().0.push(name));
            for tag in pool.rack.iter().flat_map(|rack| &rack.machines).flat_map(|machine| &machine.tags) {
                tags.entry(tag).or_default().1.insert(name);
            }
        }
        nodes.values().flat_map(|node| &node.tags).for_each(|tag| _ = tags.entry(tag).or_default());
        Self { pools, tags }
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
        let mut named = select.clone();
        let tagged = select.tags.iter().filter_map(|tag| self.tags.get(tag)).flat_map(|(pools, _)| pools);
        named.pools.extend(tagged.map(|&pool| pool.clone()));
        Reach { is_everything: select.is_everything(), named }
    }

    /// Whether it selects some of a pool's machines, as far as the file tells.
    pub fn touches(&self, select: &Selector, name: &Name) -> bool {
        self.pools.get(name).is_some_and(|pool| select.covers(name, pool))
            || select.tags.iter().filter_map(|tag| self.tags.get(tag)).any(|(_, pools)| pools.contains(name))
    }
}

/// What one or more selectors are sure to select.
#[derive(Clone)]
pub struct Reach {
    is_everything: bool,
    /// With the pools that have its tags.
    named: Selector,
}

impl Reach {
    /// Selectors that meet only on some node are caught when it is rendered.
    pub fn meets(&self, other: &Self) -> bool {
        self.is_everything
            || other.is_everything
            || !self.named.pools.is_disjoint(&other.named.pools)
            || !self.named.tags.is_disjoint(&other.named.tags)
            || !self.named.nodes.is_disjoint(&other.named.nodes)
    }

    pub fn add(&mut self, other: &Self) {
        self.is_everything |= other.is_everything;
        self.named.pools.extend(other.named.pools.iter().cloned());
        self.named.tags.extend(other.named.tags.iter().cloned());
        self.named.nodes.extend(other.named.nodes.iter().cloned());
    }
}
