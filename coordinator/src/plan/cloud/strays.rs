//! What carries the fleet's marker and is in no record. Such a server may have been made after a backup, so it is never
//! deleted, and no pool makes another in its place unasked.

use muster_shared::names::Name;
use muster_shared::text;

use super::size;
use crate::fleet::cloud::Account;
use crate::providers::cloud::{FloatingIp, Server, ServerState};
use crate::world::{AccountKey, Lifecycle, ServerRecord, World};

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

/// What carries this fleet's marker and is in none of its records. It is shown, and left alone.
pub fn leftovers<'a>(world: &'a World, account: &AccountKey) -> (Vec<&'a Server>, Vec<&'a FloatingIp>) {
    let Some(watch) = world.seen.clouds.watches.get(account) else { return Default::default() };
    let is_written_off = |record: &ServerRecord| record.lifecycle == Lifecycle::Deleted && !record.deleted_on_purpose;
    let is_stray = |server: &&Server| {
        server.state != ServerState::Deleting && world.servers.get(&server.node).is_none_or(is_written_off)
    };
    let is_unused = |ip: &&FloatingIp| {
        !world.seen.floating.values().any(|used| used.address == ip.address)
            && ip
                .made_for
                .as_ref()
                .is_none_or(|vip| world.floating_ips.get(vip).is_none_or(|record| record.unswept.is_empty()))
    };
    (watch.servers.iter().filter(is_stray).collect(), watch.addresses.iter().filter(is_unused).collect())
}
