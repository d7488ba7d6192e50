//! One peer of a VIP at a time: backups first, and the holder only when a healthy backup is online.

use std::net::IpAddr;
use std::time::Duration;

use muster_shared::names::Name;
use muster_shared::report::{CheckState, VrrpState};

use super::standing;
use super::vip::Definition;
use super::wait::Wait;
use crate::world::{Node, Now, Presence, Roster, World};

/// Who shares a virtual address with whom, online or not.
pub struct Peers<'a> {
    world: &'a World,
}

impl<'a> Peers<'a> {
    /// How long a peer that is busy keeps the others waiting.
    pub const LONGEST_TURN: Duration = Duration::from_secs(600);

    pub fn new(world: &'a World) -> Self {
        Self { world }
    }

    /// A node must not hold others up, or pass for their backup, by what it claims: it has to be approved, and on the
    /// roster if the address has one.
    pub fn at(&self, address: &IpAddr) -> impl Iterator<Item = &'a Node> + use<'a> {
        let world = self.world;
        let has_it = |(name, roster): &(&Name, &Roster)| {
            Definition::in_force(world, name, roster)
                .is_some_and(|vip| vip.addresses().iter().any(|net| net.addr() == *address))
        };
        let rosters: Vec<_> = world.rosters.iter().filter(has_it).map(|(_, roster)| roster).collect();
        let claimants = world.seen.by_vip.get(address).into_iter().flatten().filter_map(|id| world.nodes.get(id));
        claimants.filter(move |node| {
            node.approved && (rosters.is_empty() || rosters.iter().any(|roster| roster.peer(&node.id).is_some()))
        })
    }

    pub fn of(&self, node: &Node) -> impl Iterator<Item = &'a Node> {
        node.virtual_addresses.iter().flat_map(|address| self.at(address)).filter(|peer| peer.id != node.id)
    }

    /// Why it is not this node's turn. Peers that are `waiting` too go first if they hold fewer VIPs.
    pub fn turn(&self, node: &Node, waiting: impl Fn(&Node) -> bool, now: Now) -> Option<Wait> {
        if let Some(vip) = node.virtual_addresses.iter().find(|vip| self.world.seen.vacated.contains_key(vip)) {
            return Some(Wait::Handover { vip: vip.to_string() });
        }
        let peer = self.of(node).find(|peer| {
            let is_unknown = peer.absence.is_none() && !self.world.seen.presence.contains_key(&peer.id);
            is_unknown
                || self.world.is_in_wave(&peer.id)
                || self.world.is_boarding(&peer.id)
                || peer.upkeep.is_rebooting()
                || standing::recent_activity(self.world, peer, Self::LONGEST_TURN, now).is_some()
                || (waiting(peer) && standing::holdings(self.world, peer) < standing::holdings(self.world, node))
        })?;
        Some(Wait::Peer { node: node.name.clone(), peer: peer.name.clone() })
    }

    /// Why the node must not be interrupted now. Only peers that `count` can take a VIP over.
    pub fn missing_backup(&self, node: &Node, count: impl Fn(&Node) -> bool) -> Option<Wait> {
        let own = self.world.seen.presence.get(&node.id)?;
        standing::held(self.world, node).flat_map(|vrrp| &vrrp.addresses).find_map(|vip| {
            let peers = self.at(vip).filter(|peer| peer.id != node.id && count(peer));
            let mut presences = peers.map(|peer| self.world.seen.presence.get(&peer.id)).peekable();
            // A VIP with a single node has no backup to wait for.
            presences.peek()?;
            let covered = presences.flatten().any(|peer| can_take_over(peer, vip, own));
            (!covered).then(|| Wait::NoBackup { node: node.name.clone(), vip: vip.to_string() })
        })
    }
}

/// A check that fails on the holder too makes the backup no worse, and must not keep the cure from the holder.
fn can_take_over(peer: &Presence, vip: &IpAddr, holder: &Presence) -> bool {
    let (Some(peer), Some(holder)) = (&peer.status, &holder.status) else { return false };
    let fails_on_holder =
        |name| holder.checks.iter().any(|check| &check.name == name && check.state == CheckState::Failing);
    let is_troubled = holder.vrrp.iter().any(|vrrp| vrrp.addresses.contains(vip) && vrrp.problem.is_some());
    let mut instances =
        peer.vrrp.iter().filter(|vrrp| vrrp.addresses.contains(vip) && (vrrp.problem.is_none() || is_troubled));
    instances.any(|vrrp| matches!(vrrp.state, VrrpState::Backup | VrrpState::Master))
        && peer.checks.iter().all(|check| check.state == CheckState::Passing || fails_on_holder(&check.name))
}
