//! Servers that were made after a backup. They are never deleted, and no pool makes others in their place unasked.

use muster_shared::names::Name;
use muster_shared::text;

use super::{leftovers, size};
use crate::fleet::cloud::Account;
use crate::providers::cloud::Server;
use crate::world::World;

/// The leftovers of an account that may have a place in one of its pools.
pub fn of<'a>(world: &'a World, account: &Account) -> Vec<&'a Server> {
    let mut strays = if world.recovery.since.is_some() { leftovers(world, &account.key()).0 } else { Vec::new() };
    strays.retain(|server| {
        !world.recovery.written_off.contains(&server.node) && !world.servers.contains_key(&server.node)
    });
    strays
}

/// Those whose node has called, and is in a pool of the account.
pub fn adoptable(world: &World) -> impl Iterator<Item = &Server> {
    let pools = world.fleet().into_iter().flat_map(|fleet| fleet.cloud_pools());
    pools.flat_map(move |(name, pool)| {
        of(world, &pool.account).into_iter().filter(move |server| {
            world.nodes.get(&server.node).is_some_and(|node| node.pool == *name && node.hosting.is_none())
        })
    })
}

/// Whether the pools of this account have no more servers than their records say.
pub fn are_ruled_out(world: &World, account: &Account) -> bool {
    let is_listed = || world.seen.clouds.watches.get(&account.key()).is_some_and(|watch| watch.listed_at.is_some());
    world.recovery.since.is_none() || (is_listed() && of(world, account).is_empty())
}

/// Why a pool that lacks machines makes none.
pub fn stoppage(world: &World, name: &Name) -> Option<String> {
    let fleet = world.fleet()?;
    let pool = fleet.pools.get(name)?.cloud.as_ref()?;
    let strays: Vec<_> = of(world, &pool.account).into_iter().map(|server| server.name.as_str()).collect();
    (!strays.is_empty() && size::lack(world, fleet, name, pool) > 0).then(|| {
        format!(
            "pool {name} orders no machine, because {} may be its own from after the backup; wait for the agents \
             there to call, delete the servers at the cloud, or `muster node forget` each",
            text::some_of(&strays)
        )
    })
}
