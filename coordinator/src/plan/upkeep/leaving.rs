//! The way out for a node that the fleet file has no room for: its turn, a drain, an end to its VRRP, and the door.

use std::time::Duration;

use super::drain;
use crate::plan::standing::holdings;
use crate::plan::vip::handover;
use crate::plan::vrrp::Peers;
use crate::plan::wait::Wait;
use crate::world::{DrainCause, Node, Now, World};

/// How long a drained node may take to stop its instances. After that it goes anyway, and its peers go on listing it.
const STOPPING: Duration = Duration::from_secs(120);

pub enum Leave {
    Drain,
    Later(String),
    Now,
}

pub fn decide(world: &World, node: &Node, now: Now) -> Leave {
    if world.control.frozen_by.is_some() {
        return Leave::Later(Wait::Frozen.to_string());
    }
    if node.upkeep.drain_cause() != Some(DrainCause::Leaving) {
        let is_peer = world.rosters.values().any(|roster| roster.peer(&node.id).is_some());
        return match turn(world, node, now) {
            Some(wait) => Leave::Later(wait.to_string()),
            None if is_peer || drain::has_traffic(world, node) => Leave::Drain,
            None => Leave::Now,
        };
    }
    if let Some(why) = unfinished(world, node, now) {
        return Leave::Later(why);
    }
    let Some(presence) = world.seen.presence.get(&node.id).filter(|_| !node.reports_only) else { return Leave::Now };
    let mut running =
        world.rosters.iter().filter(|(_, roster)| roster.peer(&node.id).is_some_and(|peer| peer.may_run()));
    match running.next().filter(|_| presence.queued.is_some() || now.up < presence.stirred_at + STOPPING) {
        Some((vip, _)) => Leave::Later(format!("it is stopping as a peer of VIP {vip}")),
        None => Leave::Now,
    }
}

/// Whether a leaving node has been drained, and holds nothing that it still has to.
pub fn has_handed_over(world: &World, node: &Node, now: Now) -> bool {
    node.upkeep.drain_cause() == Some(DrainCause::Leaving) && unfinished(world, node, now).is_none()
}

fn unfinished(world: &World, node: &Node, now: Now) -> Option<String> {
    let draining = drain::progress(world, node, now).waiting_for.map(|what| format!("draining: {what}"));
    // A backup may have failed since the drain began.
    draining.or_else(|| missing_backup(world, node).map(|wait| wait.to_string()))
}

fn missing_backup(world: &World, node: &Node) -> Option<Wait> {
    // Whoever removes a server by name leaves its place empty, so no heir will come.
    let removed_by_name = world.servers.get(&node.id).is_some_and(|server| server.removed_by_name);
    let in_force = world.revisions.get(&world.control.pools_from).filter(|_| !removed_by_name);
    Peers::new(world)
        .missing_backup(node, |peer| !peer.leaving)
        .or_else(|| handover::missing_heir(world, node, in_force?))
}

fn turn(world: &World, node: &Node, now: Now) -> Option<Wait> {
    if node.virtual_addresses.is_empty() {
        return None;
    }
    let peers = Peers::new(world);
    let presence = world.seen.presence.get(&node.id);
    if node.absence.is_none() && presence.is_none_or(|presence| presence.status.is_none()) {
        return Some(Wait::Unknown { node: node.name.clone() });
    }
    let place =
        |node: &Node| (node.upkeep.drain_cause() != Some(DrainCause::Leaving), holdings(world, node), node.id.clone());
    let ahead = peers.of(node).find(|peer| peer.leaving && place(peer) < place(node));
    let ahead = ahead.map(|peer| Wait::Peer { node: node.name.clone(), peer: peer.name.clone() });
    ahead.or_else(|| peers.turn(node, |_| false, now)).or_else(|| missing_backup(world, node))
}
