//! Moves the peers of a VIP in and out, so that no two that run ever fail to hear each other.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_shared::desired::Resource;
use muster_shared::names::{Name, NodeId};
use muster_shared::report::{ResourceState, VrrpState};

use super::Definition;
use super::selection::{self, holds, reported};
use crate::fleet::vip::MAX_PEERS;
use crate::plan::standing::{self, Stage};
use crate::plan::upkeep::drain;
use crate::plan::wait::Wait;
use crate::world::{DrainCause, Node, Now, Peer, Phase, Roster, World};

/// While a VIP is this young, it still moves to spread the VIPs of its pool.
const YOUTH: Duration = Duration::from_secs(600);

/// The next form of a roster. `None`: there is none, or none any more.
pub fn decide(world: &World, name: &Name, now: Now, waits: &mut BTreeMap<NodeId, String>) -> Option<Roster> {
    let goal = world.goal().and_then(|(goal, _)| Definition::of(goal, name, &world.seen.floating));
    let mut review = Review { world, name, goal, now, waits };
    let mut roster = match world.rosters.get(name) {
        Some(roster) => roster.clone(),
        None => review.found()?,
    };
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

struct Review<'a> {
    world: &'a World,
    name: &'a Name,
    goal: Option<Definition<'a>>,
    now: Now,
    waits: &'a mut BTreeMap<NodeId, String>,
}

impl<'a> Review<'a> {
    /// The VIP in the revision that the node is on.
    fn own(&self, peer: &Peer) -> Option<Definition<'a>> {
        let node = self.world.nodes.get(&peer.node)?;
        Definition::on(self.world, node.revision, self.name, node)
    }

    /// The same, or else in the revision that it is going to.
    fn coming(&self, peer: &Peer) -> Option<Definition<'a>> {
        self.own(peer)
            .or(self.goal.filter(|goal| self.world.nodes.get(&peer.node).is_some_and(|node| goal.is_for(node))))
    }

    /// Whether its keepalived has the address by a config that is not this VIP's.
    fn is_incumbent(&self, peer: &Peer) -> bool {
        let runs = self.coming(peer).zip(self.world.nodes.get(&peer.node)).is_some_and(|(vip, node)| vip.runs_on(node));
        runs && peer.lists.is_none() && peer.phase != Phase::Stopped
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
    fn found(&mut self) -> Option<Roster> {
        let goal = self.goal.filter(|goal| !goal.addresses().is_empty())?;
        let candidates = self.candidates(goal);
        let is_awaited = |node: &&Node| {
            let is_coming = || matches!(standing::standing(self.world, node).stage, Stage::Working | Stage::Unknown);
            node.counts() && !self.has_spoken(node) && is_coming()
        };
        let awaited = self.world.nodes_in(&goal.revision.fleet, &goal.vip.pool).find(is_awaited);
        let wait = awaited.map(|node| format!("{} has not said what it runs", node.name)).or_else(|| self.clash(goal));
        if let Some(wait) = wait {
            candidates.iter().for_each(|node| self.wait(&node.id, &wait));
            return None;
        }
        candidates.first()?;
        Some(selection::found(self.world, goal, &self.world.rosters, &candidates, self.now.wall))
    }

    fn clash(&self, goal: Definition<'_>) -> Option<String> {
        own_address_among(self.world.nodes.values(), goal)
    }

    fn wait(&mut self, node: &NodeId, why: &str) {
        self.waits.insert(node.clone(), format!("waits to start as a peer of VIP {}: {why}", self.name));
    }

    fn take_reports(&self, roster: &mut Roster) {
        for peer in &mut roster.peers {
            let (Some(node), Some(coming)) = (self.world.nodes.get(&peer.node), self.coming(peer)) else { continue };
            peer.address = selection::source(coming, node).unwrap_or(peer.address);
            let Some((status, traffic)) =
                self.world.seen.presence.get(&node.id).and_then(|presence| presence.settled())
            else {
                continue;
            };
            let keepalived = status.resources.iter().find(|resource| resource.key == Resource::KEEPALIVED_KEY);
            let took_it =
                status.failure.is_none() && keepalived.is_none_or(|own| own.state == ResourceState::Converged);
            // One that could not start will have the latest list when it does.
            if took_it || !coming.runs_on(node) {
                let instance = traffic.instances.get(self.name);
                peer.lists =
                    instance.map(|(dialect, lists)| if *dialect == roster.dialect { lists.clone() } else { [].into() });
            }
        }
    }

    /// Peers whose revision speaks another dialect stop. Once nobody speaks the old one, the new one is in force.
    fn settle_dialect(&self, roster: &mut Roster) {
        let speakers = |roster: &Roster| -> Vec<_> {
            let active = roster.peers.iter().enumerate().filter(|(_, peer)| peer.phase == Phase::Active);
            active.filter_map(|(at, peer)| Some((at, self.own(peer)?))).collect()
        };
        let is_stopping = roster.peers.iter().any(|peer| peer.phase == Phase::Stopped && peer.lists.is_some());
        if !is_stopping && speakers(roster).iter().all(|(_, own)| own.dialect(roster) != roster.dialect) {
            let stopped =
                roster.peers.iter().filter_map(|peer| self.coming(peer)).max_by_key(|own| own.revision.number);
            if let Some(next) = speakers(roster).first().map(|(_, own)| *own).or(stopped).or(self.goal)
                && next.dialect(roster) != roster.dialect
            {
                (roster.dialect, roster.router_id) = (next.dialect(roster), next.router_id(roster));
                roster.peers.iter_mut().flat_map(|peer| &mut peer.lists).for_each(|lists| lists.clear());
            }
        }
        let holder = self.estranged_holder(roster).cloned();
        for (at, own) in speakers(roster) {
            if holder.as_ref().map_or(own.dialect(roster) != roster.dialect, |holder| *holder != roster.peers[at].node)
            {
                roster.peers[at].phase = Phase::Stopped;
            }
        }
    }

    /// The holder, if its revision speaks another dialect, as after a wave was taken back. Then the others give way.
    fn estranged_holder<'r>(&self, roster: &'r Roster) -> Option<&'r NodeId> {
        let holder = roster.peer(roster.holder.as_ref()?).filter(|holder| holder.phase == Phase::Active)?;
        (self.own(holder)?.dialect(roster) != roster.dialect).then_some(&holder.node)
    }

    /// Whether a peer is on its way out, and has handed over what it could.
    fn is_retiring(&self, roster: &Roster, peer: &Peer) -> bool {
        let Some(node) = self.world.nodes.get(&peer.node) else { return true };
        let is_drained = || {
            node.upkeep.drain_cause() == Some(DrainCause::Leaving)
                && drain::progress(self.world, node, self.now).is_done()
        };
        self.coming(peer).is_none()
            || (node.leaving && (peer.phase != Phase::Active || is_drained()))
            || self.makes_way(roster) == Some(&peer.node)
    }

    /// The peer that goes so that the preferred node has a place.
    fn makes_way<'r>(&self, roster: &'r Roster) -> Option<&'r NodeId> {
        let goal = self.goal.filter(|_| roster.peers.len() == MAX_PEERS)?;
        let name = goal.vip.prefer.as_ref()?;
        self.candidates(goal).iter().find(|node| {
            node.name == *name && roster.peer(&node.id).is_none() && selection::source(goal, node).is_some()
        })?;
        let spare = roster.peers.iter().filter(|peer| !holds(self.world, goal, &peer.node));
        spare
            .max_by_key(|peer| (peer.phase != Phase::Active, self.world.seen.presence.contains_key(&peer.node)))
            .map(|peer| &peer.node)
    }

    fn retire(&self, roster: &mut Roster) {
        let retiring: Vec<_> = roster.peers.iter().filter(|peer| self.is_retiring(roster, peer)).cloned().collect();
        for peer in retiring {
            let Some(node) = self.world.nodes.get(&peer.node) else { continue };
            let settled = self.world.seen.presence.get(&node.id).and_then(|presence| presence.settled());
            let has_stopped = match self.coming(&peer) {
                Some(_) => !peer.may_run(),
                None => {
                    peer.lists.is_none()
                        || settled.is_some_and(|(_, traffic)| !traffic.instances.contains_key(self.name))
                }
            };
            // A leaver keeps its place until it is dismissed, so that nothing starts its old config again.
            if has_stopped && !(node.leaving && peer.phase == Phase::Stopped) {
                roster.peers.retain(|other| other.node != peer.node);
            } else if self.coming(&peer).is_some() {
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
        if !selection::fill(self.world, goal, roster, &self.candidates(goal))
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
            let Some(coming) = self.coming(peer) else { continue };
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
                // Until the rollout is through, in which this node has done its part.
                _ if coming.dialect(roster) != roster.dialect || self.estranged_holder(roster).is_some() => continue,
                Some(_) if self.is_incumbent(peer) => None,
                Some(other) if other.absence.is_some() => Some(format!(
                    "{0} is offline, and may hold it; if it is gone for good, `muster node remove {0}`",
                    other.name
                )),
                Some(other) => Some(format!("{} does not list it yet", other.name)),
                None => None,
            };
            match wait {
                Some(why) => self.wait(&peer.node.clone(), &why),
                None => roster.peers[at].phase = Phase::Active,
            }
        }
    }

    fn follow_holder(&self, roster: &mut Roster) {
        let is_master = |peer: &&Peer| self.coming(peer).is_some_and(|vip| holds(self.world, vip, &peer.node));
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

/// Names the node that has one of the VIP's addresses as its own.
pub fn own_address_among<'a>(mut nodes: impl Iterator<Item = &'a Node>, definition: Definition<'_>) -> Option<String> {
    let addresses = definition.vip.ips().collect::<Vec<_>>();
    nodes.find_map(|node| {
        let mut own = node.facts.iter().filter(|_| node.approved).flat_map(|facts| &facts.addresses);
        let own = own.find(|own| addresses.contains(&own.ip) && !node.virtual_addresses.contains(&own.ip))?;
        Some(format!("{} is the own address of {}", own.ip, node.name))
    })
}

/// Why a node must not be moved to its goal yet, for the sake of a VIP that it holds.
pub fn hindrance(world: &World, node: &Node) -> Option<Wait> {
    world.rosters.iter().find_map(|(name, roster)| {
        let own = Definition::on(world, node.revision, name, node).filter(|own| holds(world, *own, &node.id))?;
        let mut others = roster.peers.iter().filter(|peer| peer.node != node.id);
        let wait_for =
            |peer: &Peer| Some(Wait::Peer { node: node.name.clone(), peer: world.nodes.get(&peer.node)?.name.clone() });
        match Definition::on(world, world.goal_of(node), name, node) {
            Some(next) if next.dialect(roster) != own.dialect(roster) => wait_for(others.find(|peer| peer.may_run())?),
            Some(_) => None,
            // The VIP is moving to another pool, if it is still in the goal.
            None => {
                let heirs: Vec<_> = others
                    .filter(|peer| {
                        world
                            .nodes
                            .get(&peer.node)
                            .is_some_and(|heir| Definition::on(world, world.goal_of(heir), name, heir).is_some())
                    })
                    .collect();
                let is_ready =
                    |peer: &&Peer| reported(world, own, &peer.node).is_some_and(|vrrp| vrrp.state == VrrpState::Backup);
                wait_for(heirs.first().filter(|_| !heirs.iter().any(is_ready))?)
            }
        }
    })
}
