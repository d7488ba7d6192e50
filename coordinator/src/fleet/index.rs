//! Look-ups that spare a walk through all machines or all pools.

use std::collections::{BTreeMap, HashMap};
use std::sync::OnceLock;

use muster_shared::names::{Hostname, Name};

use super::limits::MAX_POOLS;
use super::{Fleet, Machine, MachineId, Pool, Rack, Selector};

/// Worked out at first use. It is no part of its owner's value, and is never stored.
#[derive(Debug, Clone, Default)]
pub struct Derived<T>(pub(super) OnceLock<T>);

impl<T> PartialEq for Derived<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Fleet {
    /// A node's tags: its pool's, its machine's and its own. A tag may come more than once.
    pub fn tags_of<'a>(
        &'a self,
        pool: &'a Pool,
        machine: Option<&MachineId>,
        node: &Hostname,
    ) -> impl Iterator<Item = &'a Name> + use<'a> {
        let of_machine = pool.rack.as_ref().zip(machine).and_then(|(rack, id)| Some(&rack.machine(id)?.tags));
        let own = self.nodes.get(node).map(|settings| &settings.tags);
        [Some(&pool.tags), of_machine, own].into_iter().flatten().flatten()
    }
}

impl Rack {
    pub fn machine(&self, id: &MachineId) -> Option<&Machine> {
        let places = || self.machines.iter().map(|machine| machine.access.machine()).zip(0..).collect();
        self.machines.get(*self.index.0.get_or_init(places).get(id)?)
    }
}

/// A bit for each pool, in the order of their names. One tag can stand for all, so a set of names would be large.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct PoolSet([u64; MAX_POOLS.div_ceil(64)]);

impl PoolSet {
    fn of(number: usize) -> Self {
        Self(std::array::from_fn(|word| u64::from(word == number / 64) << (number % 64)))
    }

    pub fn with(self, other: &Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).any(|(own, other)| own & other != 0)
    }

    pub fn has(&self, number: usize) -> bool {
        self.0.get(number / 64).is_some_and(|word| (word >> (number % 64)) & 1 == 1)
    }
}

#[derive(Default)]
pub struct PoolIndex<'a> {
    by_name: HashMap<&'a Name, PoolSet>,
    by_tag: HashMap<&'a Name, PoolSet>,
}

impl<'a> PoolIndex<'a> {
    pub fn new(pools: &'a BTreeMap<Name, Pool>) -> Self {
        let mut index = Self::default();
        for (number, (name, pool)) in pools.iter().enumerate() {
            index.by_name.insert(name, PoolSet::of(number));
            for tag in &pool.tags {
                let set = index.by_tag.entry(tag).or_default();
                *set = set.with(&PoolSet::of(number));
            }
        }
        index
    }

    /// The pools that a selector names, or whose tags it names.
    pub fn named_by(&self, select: &Selector) -> PoolSet {
        let named = select.pools.iter().filter_map(|pool| self.by_name.get(pool));
        named.chain(select.tags.iter().filter_map(|tag| self.by_tag.get(tag))).fold(PoolSet::default(), PoolSet::with)
    }
}
