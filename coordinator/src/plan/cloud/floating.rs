//! The addresses of floating VIPs: got when a VIP is applied, and given back once no node has it any more.

use muster_shared::names::Name;

use super::Steps;
use crate::fleet::Fleet;
use crate::fleet::cloud::Account;
use crate::fleet::vip::VipKind;
use crate::world::{FloatingSource, Now, World};

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Acquire(FloatingSource),
    /// No revision that matters has the VIP any more.
    Retire,
    /// Releases the addresses that were made for the VIP and that no VIP uses.
    Sweep(Account),
    Forget,
}

pub fn source(fleet: &Fleet, vip: &Name) -> Option<FloatingSource> {
    let vip = fleet.vips.get(vip)?;
    let (VipKind::Floating { adopt }, pool) = (&vip.kind, fleet.pools.get(&vip.pool)?.cloud.as_ref()?) else {
        return None;
    };
    Some(FloatingSource { account: pool.account.clone(), adopt: adopt.clone(), zone: pool.zones.first()?.clone() })
}

pub fn decide(world: &World, now: Now, steps: &mut Steps) {
    let is_frozen = world.stands_still();
    // What one VIP is about to adopt may be what another has left.
    let is_adopting = world
        .floating_ips
        .values()
        .any(|record| !record.current && record.source.as_ref().is_some_and(|source| source.adopt.is_some()));
    for (vip, record) in world.floating_ips.iter() {
        let (calls, step) = (world.seen.clouds.floating.get(vip), |step| super::Step::Floating(vip.clone(), step));
        let has_it =
            |number: &u64| world.revisions.get(number).is_some_and(|revision| source(&revision.fleet, vip).is_some());
        let of_peers = world
            .rosters
            .get(vip)
            .into_iter()
            .flat_map(|roster| &roster.peers)
            .filter_map(|peer| Some(world.nodes.get(&peer.node)?.revision));
        let mut revisions = [world.control.pools_from]
            .into_iter()
            .chain(world.goal().map(|(goal, _)| goal.number))
            .chain(of_peers)
            .chain(world.rosters.get(vip).map(|roster| roster.revision));
        match (&record.source, record.unswept.first()) {
            _ if is_frozen || calls.is_some_and(|calls| calls.underway) => {}
            (Some(_), _) if !revisions.any(|number| has_it(&number)) => steps.now.push(step(Step::Retire)),
            (Some(source), _) if !record.current => {
                steps.call(calls, &source.account, now, || step(Step::Acquire(source.clone())));
            }
            (_, Some(account)) if !is_adopting => {
                steps.call(calls, account, now, || step(Step::Sweep(account.clone())));
            }
            (None, None) => steps.now.push(step(Step::Forget)),
            _ => {}
        }
    }
}
