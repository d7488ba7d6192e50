//! Cloud pools: what to ask of which cloud, and when.
//!
//! No create can be repeated safely, so each server has an intent, stored before it is ordered, whose ID it carries as
//! a marker. An order with an unknown outcome is sent again only after several listings have not had its server.

pub mod floating;
pub mod lifecycle;
pub mod size;
pub mod strays;

use std::collections::BTreeMap;
use std::time::Duration;

use muster_shared::names::{Name, NodeId};

pub use self::strays::leftovers;
use super::standing;
use crate::fleet::Access;
use crate::fleet::cloud::Account;
use crate::providers::cloud::{Server, ServerState};
use crate::world::{AccountKey, Calls, Lifecycle, Now, ServerRecord, World};

/// In poll intervals: the pause between two looks at a cloud where nothing is happening, and the least time between
/// two replacements in one pool of servers that somebody else deleted.
pub const CALM: u32 = 12;
const MOST_ORDERS_AT_ONCE: usize = 10;
/// How long a deleted server is remembered, in case a second one for its intent turns up.
const MEMORY: jiff::SignedDuration = jiff::SignedDuration::from_hours(24);

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Poll(Account),
    Request(Name),
    Order(NodeId),
    Inspect(Access),
    /// SSH has found the server, and can install the agent.
    Claim(NodeId, Access, muster_shared::names::Arch),
    Ready(NodeId),
    /// It was made after a backup, for a node that has called since.
    Adopt(Server),
    GiveUp(NodeId, String),
    /// Somebody else has deleted its server.
    Vanished(NodeId),
    Replace(NodeId),
    ShutDown(NodeId),
    /// It is off, or has had its time.
    BeginDeleting(NodeId),
    Delete(NodeId),
    Deleted(NodeId),
    Forget(NodeId),
    DeleteDuplicate(Account, Server),
    Floating(Name, floating::Step),
}

#[derive(Debug, Default)]
pub struct Steps {
    pub now: Vec<Step>,
    pub wake: Option<Duration>,
}

impl Steps {
    /// Takes the step once its time has come.
    fn at(&mut self, time: Duration, now: Now, step: impl FnOnce() -> Step) -> bool {
        match time <= now.up {
            true => self.now.push(step()),
            false => self.wake = Some(self.wake.map_or(time, |wake| wake.min(time))),
        }
        time <= now.up
    }

    /// Makes a call, unless the last is still underway or failed a moment ago.
    fn call(&mut self, calls: Option<&Calls>, account: &Account, now: Now, step: impl FnOnce() -> Step) -> bool {
        calls.is_none_or(|calls| !calls.underway)
            && self.at(calls.map_or(Duration::ZERO, |calls| calls.next_at(account.poll_interval)), now, step)
    }
}

/// The accounts that have, or are to have, something of this fleet's.
pub fn accounts(world: &World) -> BTreeMap<AccountKey, &Account> {
    let of_servers = world
        .servers
        .values()
        .filter(|server| server.is_real() && world.sealed(&server.account.credentials).is_some())
        .map(|server| &server.account);
    let of_pools = world.fleet().into_iter().flat_map(|fleet| fleet.cloud_pools()).map(|(_, pool)| &pool.account);
    let mut all: Vec<_> = of_servers.chain(of_pools).collect();
    all.dedup();
    all.into_iter().map(|account| (account.key(), account)).collect()
}

pub fn decide(world: &World, now: Now) -> Steps {
    let mut steps = Steps::default();
    let mut survey = lifecycle::Survey::new(world, now, MOST_ORDERS_AT_ONCE);
    for (id, server) in world.servers.iter() {
        match server.lifecycle {
            Lifecycle::Deleted if !server.holds_place && now.wall.duration_since(server.since) > MEMORY => {
                steps.now.push(Step::Forget(id.clone()))
            }
            _ => survey.decide(id, server, &mut steps),
        }
    }
    steps.now.extend(strays::adoptable(world).cloned().map(Step::Adopt));
    if !world.stands_still() {
        fill_pools(world, &mut steps);
    }
    floating::decide(world, now, &mut steps);
    for (key, account) in accounts(world) {
        let watch = world.seen.clouds.watches.get(&key);
        for server in watch
            .iter()
            .flat_map(|watch| &watch.servers)
            .filter(|server| is_duplicate(world, server, watch.and_then(|watch| watch.listed_at)))
        {
            let calls = world.seen.clouds.duplicates.get(&server.id);
            // One whose deletion was accepted is still in the listing from before.
            if calls
                .is_none_or(|calls| calls.error.is_some() || calls.ended_at < watch.and_then(|watch| watch.listed_at))
            {
                steps.call(calls, account, now, || Step::DeleteDuplicate(account.clone(), server.clone()));
            }
        }
        let is_lively =
            world.servers.iter().any(|(id, server)| is_lively(world, id, server, now) && server.account.key() == key);
        let pause = account.poll_interval * if is_lively { 1 } else { CALM };
        match watch.map(|watch| &watch.calls) {
            Some(calls) if calls.underway => {}
            Some(calls) => {
                let due = calls
                    .ended_at
                    .map_or(Duration::ZERO, |ended| ended + pause)
                    .max(calls.next_at(account.poll_interval));
                steps.at(due, now, || Step::Poll(account.clone()));
            }
            None => steps.now.push(Step::Poll(account.clone())),
        }
    }
    steps
}

/// Whether the next listing may have news of it.
fn is_lively(world: &World, id: &NodeId, server: &ServerRecord, now: Now) -> bool {
    let is_just_lost = |lost_at: &Duration| now.up < *lost_at + server.account.poll_interval * CALM;
    match server.lifecycle {
        Lifecycle::Ready => {
            !world.seen.presence.contains_key(id) && world.seen.lost_at.get(id).is_some_and(is_just_lost)
        }
        Lifecycle::Requested => server.may_exist,
        Lifecycle::Deleted | Lifecycle::Failed => false,
        _ => true,
    }
}

/// A second server for one intent, or one that is still there after Muster has deleted it.
fn is_duplicate(world: &World, server: &Server, listed_at: Option<Duration>) -> bool {
    let Some(record) = world.servers.get(&server.node).filter(|_| server.state != ServerState::Deleting) else {
        return false;
    };
    // Which of two to keep is decided on a listing from after the last order, and by whose agent has joined.
    let progress = world.seen.clouds.servers.get(&server.node);
    let is_fresh = progress.is_none_or(|progress| !progress.calls.underway && progress.calls.ended_at <= listed_at);
    let is_joining = world.nodes.get(&server.node).is_some_and(|node| node.key.is_some() && node.facts.is_none());
    let is_surplus = match &record.id {
        Some(id) if *id != server.id => true,
        _ => {
            record.lifecycle == Lifecycle::Deleted
                && record.deleted_on_purpose
                && progress.is_none_or(|progress| Some(progress.step_began) < listed_at)
        }
    };
    // Old records may name the very one of two that has been deleted since.
    let is_in_doubt = world.recovery.standstill.is_some() || world.withheld.contains_key(&server.node);
    is_surplus && is_fresh && !is_joining && !is_in_doubt
}

fn fill_pools(world: &World, steps: &mut Steps) {
    let Some(fleet) = world.fleet() else { return };
    for (name, pool) in fleet.cloud_pools().filter(|(name, _)| size::failure(world, name).is_none()) {
        if !strays::are_ruled_out(world, &pool.account) {
            continue;
        }
        let lack = size::lack(world, fleet, name, pool);
        steps.now.extend(std::iter::repeat_n(Step::Request(name.clone()), lack));

        // One at a time, and only in a pool that is otherwise at rest.
        let nodes = || world.nodes_in(fleet, name).filter_map(|node| Some((node, world.servers.get(&node.id)?)));
        let is_at_rest = || {
            nodes().all(|(node, server)| node.counts() && server.lifecycle == Lifecycle::Ready)
                && !world.servers.values().any(|server| server.pool == *name && server.is_being_removed())
        };
        let outdated = nodes().filter(|(_, server)| server.is_outdated(pool));
        let next =
            outdated.min_by_key(|(node, _)| (node.absence.is_none(), standing::holdings(world, node), node.index));
        let is_protected = fleet.pools.get(name).is_some_and(|pool| pool.protect);
        steps.now.extend(
            next.filter(|_| lack == 0 && !is_protected && is_at_rest()).map(|(node, _)| Step::Replace(node.id.clone())),
        );
    }
}
