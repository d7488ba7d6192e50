//! How many machines a cloud pool has, which of them go, and where the next one goes.

use std::collections::BTreeMap;

use muster_shared::names::{Hostname, Name, NodeId};

use crate::fleet::Fleet;
use crate::fleet::cloud::CloudPool;
use crate::world::{Lifecycle, Node, World};

pub fn in_zones<'a>(pool: impl Iterator<Item = &'a Node>) -> BTreeMap<Name, usize> {
    let mut counts = BTreeMap::new();
    for hosting in pool.filter(|node| node.counts()).filter_map(|node| node.hosting.as_ref()) {
        *counts.entry(hosting.zone.clone()).or_default() += 1;
    }
    counts
}

/// One of the emptiest zones.
pub fn zone_for<'a>(name: &Hostname, pool: &'a CloudPool, in_zones: &BTreeMap<Name, usize>) -> Option<&'a Name> {
    let count = |zone: &Name| in_zones.get(zone).copied().unwrap_or(0);
    let fewest = pool.zones.iter().map(count).min()?;
    let tied: Vec<_> = pool.zones.iter().filter(|zone| count(zone) == fewest).collect();
    Some(tied[crc32fast::hash(name.as_str().as_bytes()) as usize % tied.len()])
}

/// Marks the cloud nodes that `fleet` has no room or no use for.
pub fn reshape(world: &World, fleet: &Fleet, nodes: &mut BTreeMap<NodeId, Node>) {
    let mut pools: BTreeMap<Name, Vec<&mut Node>> = BTreeMap::new();
    // Where a replacement is called off, its successor is the one too many.
    let mut spared = BTreeMap::new();
    for node in nodes.values_mut() {
        let Some(server) = world.servers.get(&node.id) else { continue };
        let pool = fleet.pools.get(&node.pool).and_then(|pool| pool.cloud.as_ref());
        let is_outdated = pool.is_none_or(|pool| server.is_outdated(pool));
        // An apply is the word to try again, and what never became a node needs no successor first.
        let is_misplaced = !server.is_real() && pool.is_some_and(|pool| !pool.zones.contains(&server.zone));
        let never_served = server.lifecycle == Lifecycle::Failed || is_misplaced || (is_outdated && node.key.is_none());
        node.leaving |= pool.is_none() || server.removed_by_name || never_served;
        let is_protected = fleet.pools.get(&node.pool).is_some_and(|pool| pool.protect);
        let called_off = node
            .upkeep
            .replacement
            .take_if(|replacement| !replacement.by_name && (!is_outdated || is_protected) && !node.leaving);
        spared.extend(called_off.map(|replacement| (node.pool.clone(), replacement.after_serial)));
        if node.counts() {
            pools.entry(node.pool.clone()).or_default().push(node);
        }
    }
    for (name, pool) in fleet.cloud_pools() {
        let mut staying = pools.remove(name).unwrap_or_default();
        let mut counts = in_zones(staying.iter().map(|node| &**node));
        while staying.len() > pool.size {
            let spare = staying.iter().enumerate().max_by_key(|(_, node)| {
                let is_outdated = world.servers.get(&node.id).is_some_and(|server| server.is_outdated(pool));
                let crowding = node.zone().map(|zone| (!pool.zones.contains(zone), counts.get(zone).copied()));
                (
                    spared.get(name).is_some_and(|serial| node.serial > *serial),
                    node.key.is_none(),
                    world.is_unheard(&node.id),
                    is_outdated,
                    crowding,
                    node.index,
                )
            });
            let Some((at, _)) = spare else { break };
            let node = staying.swap_remove(at);
            node.leaving = true;
            node.zone().and_then(|zone| counts.get_mut(zone)).into_iter().for_each(|count| *count -= 1);
        }
    }
}

/// How many machines the pool has yet to ask for.
pub fn lack(world: &World, fleet: &Fleet, name: &Name, pool: &CloudPool) -> usize {
    let present = world.nodes_in(fleet, name).filter(|node| node.hosting.is_some() && node.counts()).count();
    pool.size.saturating_sub(present + held_places(world, name))
}

/// Those of nodes that were removed by name.
pub fn held_places(world: &World, pool: &Name) -> usize {
    world.servers.values().filter(|server| server.holds_place && server.pool == *pool).count()
}

/// The failure that keeps a pool from ordering more.
pub fn failure<'a>(world: &'a World, pool: &Name) -> Option<(&'a Hostname, &'a str)> {
    let nodes = world.seen.by_pool.get(pool)?.iter().filter_map(|id| world.nodes.get(id)).filter(|node| node.counts());
    let mut servers = nodes.filter_map(|node| world.servers.get(&node.id));
    let failed = servers.find(|server| server.lifecycle == Lifecycle::Failed)?;
    Some((&failed.name, failed.hindrance().unwrap_or_default()))
}
