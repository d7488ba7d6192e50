//! Hostnames: valid, unique, and changed only when a pool's pattern is.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::names::{Hostname, Name};

use super::render::pool_in;
use crate::fleet::{Fleet, Pattern, Slots};
use crate::world::{Naming, Node};

/// The names and indexes that are in use.
#[derive(Default, Clone)]
pub struct Register {
    names: BTreeSet<Hostname>,
    indexes: BTreeMap<Name, BTreeSet<u32>>,
}

impl Register {
    pub fn of<'a>(nodes: impl Iterator<Item = &'a Node>) -> Self {
        let mut register = Self::default();
        nodes.for_each(|node| register.add(node));
        register
    }

    pub fn add(&mut self, node: &Node) {
        self.names.insert(node.name.clone());
        self.indexes.entry(node.pool.clone()).or_default().insert(node.index);
    }

    pub fn remove(&mut self, node: &Node) {
        self.names.remove(&node.name);
        self.indexes.entry(node.pool.clone()).or_default().remove(&node.index);
    }

    pub fn is_taken(&self, name: &Hostname) -> bool {
        self.names.contains(name)
    }

    pub fn free_index(&self, pool: &Name) -> u32 {
        let Some(used) = self.indexes.get(pool) else { return 1 };
        let after_last = used.last().map_or(1, |last| last + 1);
        if after_last as usize == used.len() + 1 {
            return after_last;
        }
        (1..after_last).find(|index| !used.contains(index)).unwrap_or(after_last)
    }

    /// The name that a pool with this pattern gives. `keeps` is a name that is taken, but by the node itself.
    pub fn name(
        &self,
        pattern: Option<&Pattern>,
        own_name: &str,
        slots: Slots<'_>,
        keeps: Option<&Hostname>,
    ) -> Option<Hostname> {
        let wanted = match pattern {
            Some(pattern) => pattern.expand(slots).ok(),
            None => tidy(own_name),
        };
        let wanted = wanted.or_else(|| Pattern::fallback().expand(slots).ok()).or_else(|| "node".parse().ok())?;
        let (label, domain) = wanted.as_str().split_at(wanted.as_str().find('.').unwrap_or(wanted.as_str().len()));
        let suffixed = (2..=self.names.len() + 2).filter_map(|number| {
            let with = |label: &str, domain: &str| format!("{label}-{number}{domain}").parse().ok();
            with(label, domain).or_else(|| with(&label[..label.len().min(50)], ""))
        });
        std::iter::once(wanted.clone()).chain(suffixed).find(|name| !self.is_taken(name) || Some(name) == keeps)
    }

    /// The node as it is called once it is on a revision of this fleet, if that differs.
    pub fn renamed(&self, node: &Node, fleet: &Fleet) -> Option<Node> {
        let (pool_name, pool) = pool_in(fleet, node.pool_names())?;
        let naming = Naming::Pool(pool.hostname.clone());
        if node.naming == Naming::Fixed || node.naming == naming {
            return None;
        }
        let zone = node.zone().map_or("", Name::as_str);
        let slots = Slots { pool: pool_name.as_str(), zone, index: node.index, serial: node.serial };
        let name = self.name(pool.hostname.as_ref(), &node.own_name, slots, Some(&node.name))?;
        Some(Node { name, naming, ..node.clone() })
    }
}

/// A machine's own name, in the form that Muster's names have.
fn tidy(own_name: &str) -> Option<Hostname> {
    own_name.trim().trim_end_matches('.').to_ascii_lowercase().replace('_', "-").parse().ok()
}

/// A machine that keeps its own name must not have it respelled: `Web_1` is `web-1` to Muster only.
pub fn sets_hostname(node: &Node) -> bool {
    let respelled = node.own_name != node.name.as_str() && tidy(&node.own_name).as_ref() == Some(&node.name);
    !(respelled && node.naming == Naming::Pool(None))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOTS: Slots<'static> = Slots { pool: "Edge_A", zone: "b", index: 3, serial: 17 };

    fn name(taken: &[&str], pattern: Option<&str>, own: &str) -> String {
        let register =
            Register { names: taken.iter().map(|name| name.parse().unwrap()).collect(), ..Register::default() };
        register.name(pattern.map(|text| Pattern::new(text).unwrap()).as_ref(), own, SLOTS, None).unwrap().to_string()
    }

    #[test]
    fn every_machine_gets_a_valid_name_that_is_free() {
        assert_eq!(name(&[], Some("{pool}-{zone}{index}-{serial}"), "x"), "edge-a-b3-17");
        assert_eq!(name(&[], None, "Shop_7"), "shop-7");
        assert_eq!(name(&["db", "db-2"], None, "db"), "db-3");
        assert_eq!(name(&["db.example.net"], None, "db.example.net"), "db-2.example.net");
        for unusable in ["", "localhost", "localhost.localdomain", "a b\n", "(none)"] {
            assert_eq!(name(&[], None, unusable), "edge-a-3");
        }
        let longest = "a".repeat(63);
        assert_eq!(name(&[&longest], None, &longest), format!("{}-2", "a".repeat(50)));
    }

    #[test]
    fn a_new_node_fills_the_first_gap() {
        let pool: Name = "lb".parse().unwrap();
        for (used, free) in [(vec![], 1), (vec![1, 2], 3), (vec![1, 3], 2), (vec![2], 1)] {
            let indexes = [(pool.clone(), used.into_iter().collect())].into();
            assert_eq!(Register { indexes, ..Register::default() }.free_index(&pool), free);
        }
    }
}
