//! Moves the peers of a VIP in and out, so that no two that run ever fail to hear each other.

use std::collections::HashMap;
use std::time::Duration;

use muster_shared::desired::Resource;
use muster_shared::names::{Hostname, Name, NodeId};
use muster_shared::report::{ResourceState, Status, VrrpState};

use super::Definition;
use super::selection::{self, holds, reported};
use crate::fleet::vip::MAX_PEERS;
use crate::plan::standing::{self, Stage};
use crate::plan::upkeep::leaving;
use crate::world::{Node, Now, Peer, Phase, Roster, World};

/// While a VIP is this young, it still moves to spread the VIPs of its pool.
const YOUTH: Duration = Duration::from_secs(600);

/// What there is to say of the peers, by node.
#[derive(Default)]
pub struct Remarks {
    pub waits: HashMap<NodeId, String>,
    pub failures: HashMap<NodeId, String>,
}

/// The next form of a roster. `None`: there is none, or none any more.
pub fn decide(world: &World, name: &Name, now: Now, remarks: &mut Remarks) -> Option<Roster> {
    let goal = world.goal().and_then(|(goal, _)| Definition::of(goal, name, &world.seen.floating));
    let stored = world.rosters.get(name);
    let in_force = stored.and_then(|roster| Definition::in_force(world, name, roster)).or(goal)?;
    let mut review = Review { world, name, goal, in_force, now, remarks };
    let mut roster = stored.cloned().or_else(|| review.first_roster())?;
    roster.peers.retain(|peer| world.nodes.contains_key(&peer.node));
    roster.departed.retain(|gone| match &gone.machine {
        Some(machine) => world.machines.get(machine).is_some_and(|record| record.cleanup.is_some()),
        None => now.wall < gone.until,
    });
    review.take_reports(&mut roster);
    review.settle_dialect(&mut roster);
    review.retire(&mut roster);
    review.admit(&mut roster);
    review.start(&mut roster);
    review.follow_holder(&mut roster);
    (goal.is_some() || !roster.peers.is_empty()).then_some(roster)
}

pub(super) struct Review<'a> {
    pub world: &'a World,
    pub name: &'a Name,
    pub goal: Option<Definition<'a>>,
    pub in_force: Definition<'a>,
    now: Now,
    pub remarks: &'a mut Remarks,
}

/// Why keepalived on a node does not have the config of the state that this is the verdict on.
pub(super) fn refusal(status: &Status) -> Option<String> {
    let keepalived = status.resources.iter().find(|resource| resource.key == Resource::KEEPALIVED_KEY);
    let unmet = keepalived.filter(|own| own.state != ResourceState::Converged);
    status
        .failure
        .clone()
        .or(unmet.map(|own| own.message.clone().unwrap_or_else(|| format!("keepalived is {}", own.state))))
}

impl<'a> Review<'a> {
    /// The VIP in the revision that the node is on.
    pub(super) fn own(&self, peer: &Peer) -> Option<Definition<'a>> {
        let node = self.world.nodes.get(&peer.node)?;
        Definition::on(self.world, node.revision, self.name, node)
    }

    /// Whether that revision, or the one that it is going to, makes it one of the VIP's pool.
    fn belongs(&self, peer: &Peer) -> bool {
        self.own(peer).is_some()
            || self.goal.zip(self.world.nodes.get(&peer.node)).is_some_and(|(goal, node)| goal.is_for(node))
    }

    pub(super) fn runs(&self, peer: &Peer) -> bool {
        self.world.nodes.get(&peer.node).is_some_and(|node| self.in_force.runs_on(node))
    }

    /// Whether its keepalived has the address by a config that is not this VIP's.
    pub(super) fn is_incumbent(&self, peer: &Peer) -> bool {
        self.runs(peer) && peer.lists.is_none() && peer.phase != Phase::Stopped
    }

    /// The nodes that could be peers, of those that have said what they run.
    fn candidates(&self, goal: Definition<'a>) -> Vec<&'a Node> {
        let pool = self.world.nodes_in(&goal.revision.fleet, &goal.vip.pool);
        pool.filter(|node| node.is_managed() && node.counts() && (self.has_spoken(node) || goal.runs_on(node)))
            .collect()
    }

    fn has_spoken(&self, node: &Node) -> bool {
        let status = self.world.seen.presence.get(&node.id).and_then(|presence| presence.status.as_ref());
        status.is_some_and(|status| status.about.is_some() && status.busy.is_none())
    }

    /// A machine that has not spoken yet may be half of a hand-written pair, so a new VIP waits for it.
    fn first_roster(&mut self) -> Option<Roster> {
        let goal = self.goal.filter(|goal| !goal.addresses().is_empty())?;
        let candidates = self.candidates(goal);
        let is_awaited = |node: &&Node| {
            let is_coming = || matches!(standing::standing(self.world, node).stage, Stage::Working | Stage::Unknown);
            node.counts() && !self.has_spoken(node) && is_coming()
        };
        let awaited = self.world.nodes_in(&goal.revision.fleet, &goal.vip.pool).find(is_awaited);
        candidates.first()?;
        let wait = awaited
            .map(|node| format!("{} has not said what it runs", node.name))
            .or_else(|| selection::own_address_among(self.world.nodes.values(), goal));
        if let Some(wait) = wait {
            candidates.iter().for_each(|node| self.wait(&node.id, &wait));
            return None;
        }
        Some(selection::new_roster(self.world, goal, &self.world.rosters, &candidates, self.now.wall))
    }

    fn wait(&mut self, node: &NodeId, why: &str) {
        self.remarks.waits.insert(node.clone(), format!("waits to start as a peer of VIP {}: {why}", self.name));
    }

    fn take_reports(&self, roster: &mut Roster) {
        let dialect = self.in_force.dialect(roster);
        for peer in &mut roster.peers {
            let Some(node) = self.world.nodes.get(&peer.node) else { continue };
            peer.address = selection::source(self.in_force, node).unwrap_or(peer.address);
            let settled = self.world.seen.presence.get(&node.id).and_then(|presence| presence.settled());
            // One that could not start will have the latest list when it does.
            if let Some((_, traffic)) = settled.filter(|(status, _)| refusal(status).is_none() || !self.runs(peer)) {
                let instance = traffic.instances.get(self.name);
                peer.lists = instance.map(|(spoken, lists)| if *spoken == dialect { lists.clone() } else { [].into() });
            }
        }
    }

    /// Whether a peer is on its way out, and has handed over what it could.
    fn is_retiring(&self, roster: &Roster, peer: &Peer) -> bool {
        let Some(node) = self.world.nodes.get(&peer.node) else { return true };
        !self.belongs(peer)
            || (node.leaving && (peer.phase != Phase::Active || leaving::has_handed_over(self.world, node, self.now)))
            || self.makes_way(roster) == Some(&peer.node)
    }

    /// The peer that goes so that the preferred node has a place.
    fn makes_way<'r>(&self, roster: &'r Roster) -> Option<&'r NodeId> {
        let goal = self.goal.filter(|_| roster.peers.len() == MAX_PEERS)?;
        let is_listed = |name: &Hostname| {
            roster.peers.iter().any(|peer| self.world.nodes.get(&peer.node).is_some_and(|node| node.name == *name))
        };
        let name = goal.vip.prefer.as_ref().filter(|name| !is_listed(name))?;
        self.candidates(goal)
            .iter()
            .find(|node| node.name == *name && selection::source(self.in_force, node).is_some())?;
        let spare = roster.peers.iter().filter(|peer| !holds(self.world, self.in_force, &peer.node));
        spare
            .max_by_key(|peer| (peer.phase != Phase::Active, self.world.seen.presence.contains_key(&peer.node)))
            .map(|peer| &peer.node)
    }

    fn retire(&self, roster: &mut Roster) {
        let is_needed = self.goal.is_some() || roster.peers.iter().any(|peer| self.belongs(peer));
        let retiring: Vec<_> = roster.peers.iter().filter(|peer| self.is_retiring(roster, peer)).cloned().collect();
        for peer in retiring {
            let is_leaving = self.world.nodes.get(&peer.node).is_some_and(|node| node.leaving);
            let has_stopped = match self.belongs(&peer) {
                // A leaver keeps its place until it is dismissed, so that nothing starts its old config again.
                true if is_leaving => peer.phase == Phase::Listed,
                true => !peer.may_run(),
                // It may go on with the address under another name or a config of its own, and must be heard then too.
                false => !is_needed || (peer.lists.is_none() && !self.runs(&peer)),
            };
            if has_stopped {
                roster.peers.retain(|other| other.node != peer.node);
            } else if self.belongs(&peer) {
                roster
                    .peers
                    .iter_mut()
                    .filter(|other| other.node == peer.node)
                    .for_each(|other| other.phase = Phase::Stopped);
            }
        }
    }

    fn admit(&self, roster: &mut Roster) {
        let Some(goal) = self.goal.filter(|_| roster.peers.len() < MAX_PEERS) else { return };
        let was_empty = roster.peers.is_empty();
        let spoken = goal.speaking(self.in_force);
        if !selection::fill(self.world, Definition { vip: &spoken, ..self.in_force }, roster, &self.candidates(goal))
            || roster.peers.iter().any(|peer| self.is_incumbent(peer))
        {
            return;
        }
        let first = roster.peers[0].node.clone();
        let has_company = selection::spread(self.world, goal, roster, &self.world.rosters);
        roster.homing |= has_company && (was_empty || roster.peers[0].node != first);
    }

    fn start(&mut self, roster: &mut Roster) {
        for at in 0..roster.peers.len() {
            let peer = &roster.peers[at];
            if peer.phase == Phase::Active || self.is_retiring(roster, peer) {
                continue;
            }
            let may_be_running = |other: &&Peer| {
                self.is_incumbent(other)
                    || other.lists.is_some()
                    || (other.phase == Phase::Active && self.own(other).is_some())
            };
            let mut others = roster.peers.iter().filter(|other| other.node != peer.node).filter(may_be_running);
            let deaf = others.find(|other| other.lists.as_ref().is_none_or(|lists| !lists.contains(&peer.address)));
            let wait = match deaf.and_then(|other| self.world.nodes.get(&other.node)) {
                _ if roster.switcher.is_some() => Some("its holder is changing to new settings".to_owned()),
                Some(_) if self.is_incumbent(peer) => None,
                Some(other) if other.absence.is_some() => Some(format!(
                    "{0} is offline, and may hold it; if it is gone for good, `muster node remove {0}`",
                    other.name
                )),
                Some(other) => Some(format!("{} does not list it yet", other.name)),
                None => self.hears_the_departed(roster).then(|| "a peer that was removed still holds it".to_owned()),
            };
            match wait {
                Some(why) => self.wait(&peer.node.clone(), &why),
                None => roster.peers[at].phase = Phase::Active,
            }
        }
    }

    /// Backups that all stay backups hear a master that is not on the roster, and that lists no newcomer.
    fn hears_the_departed(&self, roster: &Roster) -> bool {
        let states = || {
            roster
                .peers
                .iter()
                .filter_map(|peer| reported(self.world, self.in_force, &peer.node))
                .map(|vrrp| vrrp.state)
        };
        !roster.departed.is_empty()
            && states().any(|state| state == VrrpState::Backup)
            && states().all(|state| state != VrrpState::Master)
    }

    fn follow_holder(&self, roster: &mut Roster) {
        let is_master = |peer: &&Peer| holds(self.world, self.in_force, &peer.node);
        if let [only] = roster.peers.iter().filter(is_master).collect::<Vec<_>>()[..] {
            roster.holder = Some(only.node.clone());
        }
        // What a peer runs shows a moment before its verdict does, so only a peer that has just been listed begins this.
        let is_foreign = |peer: &Peer| self.is_incumbent(peer);
        let is_new =
            |peer: &Peer| self.world.rosters.get(self.name).is_none_or(|stored| stored.peer(&peer.node).is_none());
        roster.taking_over = roster.peers.iter().any(|peer| is_foreign(peer) && (roster.taking_over || is_new(peer)));
        let is_young = roster.created_at.checked_add(YOUTH).is_ok_and(|end| self.now.wall < end);
        let is_home = roster.peers.first().is_some_and(|first| is_master(&first));
        roster.homing &= is_young && !is_home;
    }
}
