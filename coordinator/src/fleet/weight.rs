//! How many resources the fleet file can give one node, whichever machines join.

use std::collections::{BTreeSet, HashMap, HashSet};

use muster_shared::names::Name;

use super::Fleet;
use super::index::{PoolIndex, PoolSet};

impl Fleet {
    /// No node gets more from `entries` and the settings in `host`.
    pub fn heaviest(&self) -> usize {
        *self.heaviest.0.get_or_init(|| self.weigh())
    }

    /// A node is in one pool, on one machine and of one name, so it gets at most the heaviest of each.
    fn weigh(&self) -> usize {
        let all = self.entries.iter().map(|entry| (&entry.select, &entry.resource));
        let all = all.chain(self.host.settings.iter().map(|(select, resource)| (select, resource)));
        let (index, mut everywhere, mut keys) = (PoolIndex::new(&self.pools), 0, HashSet::new());
        let mut by_pools = HashMap::<PoolSet, usize>::new();
        let [mut by_tag, mut by_node] = [(); 2].map(|()| HashMap::<&str, usize>::new());
        for (select, resource) in all {
            keys.insert(resource.key());
            everywhere += usize::from(select.is_everything());
            *by_pools.entry(index.named_by(select)).or_default() += 1;
            select.tags.iter().for_each(|tag| *by_tag.entry(tag.as_str()).or_default() += 1);
            select.nodes.iter().for_each(|node| *by_node.entry(node.as_str()).or_default() += 1);
        }
        let count = |counts: &HashMap<&str, usize>, name: &str| counts.get(name).copied().unwrap_or(0);
        let tagged = |tags: &BTreeSet<Name>| tags.iter().map(|tag| count(&by_tag, tag.as_str())).sum::<usize>();
        let of_pool = self.pools.values().enumerate().map(|(number, pool)| {
            let machines = pool.rack.iter().flat_map(|rack| &rack.machines);
            let of_machine = machines.map(|machine| tagged(&(&machine.tags - &pool.tags))).max().unwrap_or(0);
            of_machine + by_pools.iter().filter(|(pools, _)| pools.has(number)).map(|(_, count)| *count).sum::<usize>()
        });
        let of_name = self.nodes.iter().map(|(name, node)| count(&by_node, name.as_str()) + tagged(&node.tags));
        let of_name = of_name.chain(by_node.values().copied());
        keys.len().min(everywhere + of_pool.max().unwrap_or(0) + of_name.max().unwrap_or(0))
    }
}
