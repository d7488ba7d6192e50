//! `pools`, `tags` and `nodes`: which nodes get an entry.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::names::{Hostname, Name};

use super::findings::closest;
use super::reader::{Item, Table};
use crate::fleet::{NodeSettings, Pool, Selector};

/// What there is to select by.
pub struct Selectable<'a> {
    pub pools: &'a BTreeMap<Name, Pool>,
    tags: BTreeSet<&'a Name>,
}

impl<'a> Selectable<'a> {
    pub fn new(pools: &'a BTreeMap<Name, Pool>, nodes: &'a BTreeMap<Hostname, NodeSettings>) -> Self {
        let machines = pools.values().flat_map(|pool| &pool.rack).flat_map(|rack| &rack.machines);
        let tags = pools.values().map(|pool| &pool.tags).chain(nodes.values().map(|node| &node.tags));
        Self { pools, tags: tags.chain(machines.map(|machine| &machine.tags)).flatten().collect() }
    }

    pub fn pool(&self, item: &Item<'_>) -> Option<Name> {
        let pool: Name = item.parse()?;
        if !self.pools.contains_key(&pool) {
            let help = closest(pool.as_str(), self.pools.keys().map(Name::as_str));
            item.reject(format!("there is no pool {pool}"), help.unwrap_or(format!("add [pools.{pool}]")));
        }
        Some(pool)
    }

    fn tag(&self, item: &Item<'_>) -> Option<Name> {
        let tag: Name = item.parse()?;
        if !self.tags.contains(&tag) {
            let help = closest(tag.as_str(), self.tags.iter().map(|tag| tag.as_str()));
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

    /// Whether two selectors are sure to meet. Those that meet only on some node are caught when it is rendered.
    pub fn overlap(&self, a: &Selector, b: &Selector) -> bool {
        a.is_everything()
            || b.is_everything()
            || !a.tags.is_disjoint(&b.tags)
            || !a.nodes.is_disjoint(&b.nodes)
            || self.pools.iter().any(|(name, pool)| a.covers(name, pool) && b.covers(name, pool))
    }
}
