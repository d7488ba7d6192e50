//! The way out for a node that the fleet file has no room for: its turn, a drain, an end to its VRRP, and the door.

use std::time::Duration;

use super::drain;
use crate::plan::standing::holdings;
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
    if let Some(what) = drain::progress(world, node, now).waiting_for {
        return Leave::Later(format!("draining: {what}"));
    }
    let Some(presence) = world.seen.presence.get(&node.id).filter(|_| !node.reports_only) else { return Leave::Now };
    let mut running =
        world.rosters.iter().filter(|(_, roster)| roster.peer(&node.id).is_some_and(|peer| peer.may_run()));
    match running.next().filter(|_| presence.queued.is_some() || now.up < presence.stirred_at + STOPPING) {
        Some((vip, _)) => Leave::Later(format!("it is stopping as a peer of VIP {vip}")),
        None => Peers::new(world)
            .missing_backup(node, |peer| !peer.leaving)
            .map_or(Leave::Now, |wait| Leave::Later(wait.to_string())),
    }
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
    ahead.or_else(|| peers.turn(node, |_| false, now)).or_else(|| peers.missing_backup(node, |peer| !peer.leaving))
}
