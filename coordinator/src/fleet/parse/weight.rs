//! How many resources the fleet file can give one node, whichever machines join.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use muster_shared::desired::ResourceKey;
use muster_shared::names::{Hostname, Name};

use crate::fleet::host::Host;
use crate::fleet::{Entry, NodeSettings, Pool};

/// Never too few. A node is in one pool, on one machine and of one name, so it gets at most the heaviest of each.
pub fn heaviest(
    pools: &BTreeMap<Name, Pool>,
    nodes: &BTreeMap<Hostname, NodeSettings>,
    entries: &[Entry],
    host: &Host,
) -> usize {
    let all = entries.iter().map(|entry| (&entry.select, &entry.resource));
    let all = all.chain(host.settings.iter().map(|(select, resource)| (select, resource)));
    let (mut everywhere, mut keys) = (0, BTreeSet::<ResourceKey>::new());
    let [mut by_pool, mut by_tag, mut by_node] = [(); 3].map(|()| HashMap::<&str, usize>::new());
    for (select, resource) in all {
        keys.insert(resource.key());
        everywhere += usize::from(select.is_everything());
        select.pools.iter().for_each(|pool| *by_pool.entry(pool.as_str()).or_default() += 1);
        select.tags.iter().for_each(|tag| *by_tag.entry(tag.as_str()).or_default() += 1);
        select.nodes.iter().for_each(|node| *by_node.entry(node.as_str()).or_default() += 1);
    }
    let count = |counts: &HashMap<&str, usize>, name: &str| counts.get(name).copied().unwrap_or(0);
    let tagged = |tags: &BTreeSet<Name>| tags.iter().map(|tag| count(&by_tag, tag.as_str())).sum::<usize>();
    let of_pool = pools.iter().map(|(name, pool)| {
        let of_machine = pool.rack.iter().flat_map(|rack| &rack.machines).map(|machine| tagged(&machine.tags));
        count(&by_pool, name.as_str()) + tagged(&pool.tags) + of_machine.max().unwrap_or(0)
    });
    let of_name = nodes.iter().map(|(name, node)| count(&by_node, name.as_str()) + tagged(&node.tags));
    let of_name = of_name.chain(by_node.values().copied());
    keys.len().min(everywhere + of_pool.max().unwrap_or(0) + of_name.max().unwrap_or(0))
}
