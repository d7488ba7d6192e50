//! Keeps the rosters of the VIPs, and notes what befalls them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_shared::names::Name;

use super::{Engine, Refusal};
use crate::plan::vip::roster;
use crate::plan::vip::selection::own_address_among;
use crate::plan::vip::{Definition, state};
use crate::world::{Departed, EventKind, Node, Now, Revision, Roster};

/// Peers report one after the other, so a handover looks like two masters or none for a moment.
const HANDOVER: Duration = Duration::from_secs(3);
/// How long the others go on listing a peer that was removed while it was online, and while it was away.
const LISTED_AFTER_REMOVAL: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(30 * 86_400));
const MOST_DEPARTED: usize = 4;

/// What is wrong with a VIP.
pub(super) struct Trouble {
    problem: String,
    since: Duration,
    is_recorded: bool,
}

impl Trouble {
    fn new(problem: String, now: Now) -> Self {
        Self { problem, since: now.up, is_recorded: false }
    }

    /// When it goes on record, if it lasts.
    fn due(&self) -> Option<Duration> {
        (!self.is_recorded).then_some(self.since + HANDOVER)
    }

    fn is_due(&self, now: Now) -> bool {
        self.due().is_some_and(|due| due <= now.up)
    }
}

impl Engine {
    /// Says whether a roster has changed.
    pub(super) fn tend_rosters(&mut self, now: Now) -> bool {
        let wanted = self.world.goal().into_iter().flat_map(|(goal, _)| goal.fleet.vips.keys());
        let names: BTreeSet<_> = wanted.chain(self.world.rosters.keys()).cloned().collect();
        let (mut remarks, mut changed) = (roster::Remarks::default(), false);
        for name in names {
            let roster = roster::decide(&self.world, &name, now, &mut remarks);
            changed |= self.set_roster(&name, roster, now);
        }
        (self.world.seen.peer_waits, self.world.seen.peer_failures) = (remarks.waits, remarks.failures);
        changed
    }

    fn set_roster(&mut self, name: &Name, new: Option<Roster>, now: Now) -> bool {
        let old = self.world.rosters.get(name);
        if old == new.as_ref() {
            return false;
        }
        self.stale.extend(old.into_iter().chain(&new).flat_map(|roster| &roster.peers).map(|peer| peer.node.clone()));
        let holder = new
            .as_ref()
            .and_then(|new| new.holder.as_ref())
            .filter(|id| old.is_none_or(|old| old.holder.as_ref() != Some(id)));
        if let Some(holder) = holder.and_then(|id| self.world.nodes.get(id)).map(|node| node.name.clone()) {
            self.world.record_of_vip(now, EventKind::Vrrp, name.as_str(), Some(&holder), &format!("holds VIP {name}"));
        }
        self.renderer.observe_roster(
            name,
            new.as_ref().and_then(|roster| Some((roster, self.world.revisions.get(&roster.revision)?))),
        );
        match new {
            Some(roster) => self.world.rosters.insert(name.clone(), roster),
            None => drop(self.world.rosters.remove(name)),
        }
        if !self.world.seen.kept.is_empty() {
            self.review_machines();
        }
        true
    }

    /// Takes a node that is being dismissed off the rosters.
    pub(super) fn strike_off(&mut self, node: &Node, keeps_running: bool, now: Now) {
        let is_told = self.world.seen.presence.contains_key(&node.id) && !keeps_running;
        let listed_for = match self.world.servers.get(&node.id) {
            Some(server) => server.account.shutdown_timeout + 5 * LISTED_AFTER_REMOVAL.0,
            None if is_told => LISTED_AFTER_REMOVAL.0,
            None => LISTED_AFTER_REMOVAL.1,
        };
        let until = now.wall.checked_add(listed_for).unwrap_or(now.wall);
        let machine = node
            .claim
            .as_ref()
            .filter(|_| !keeps_running && node.hosting.is_none())
            .map(|claim| claim.access.machine());
        for (name, mut roster) in (*self.world.rosters).clone() {
            let Some(peer) = roster.peers.extract_if(.., |peer| peer.node == node.id).next() else { continue };
            roster.switcher.take_if(|switcher| *switcher == node.id);
            if peer.may_run() {
                roster.departed.insert(0, Departed { address: peer.address, machine: machine.clone(), until });
                roster.departed.truncate(MOST_DEPARTED);
            }
            self.set_roster(&name, Some(roster), now);
        }
    }

    /// Puts on record what has been wrong with a VIP for longer than a handover, and its end. Says when to look again.
    pub(super) fn watch_vips(&mut self, now: Now) -> Option<Duration> {
        let is_due = self.vip_troubles.values().any(|trouble| trouble.is_due(now));
        if std::mem::take(&mut self.vrrp_moved) || is_due {
            let running =
                state::all(&self.world).into_iter().filter(|vip| vip.peers.iter().any(|(_, vrrp)| vrrp.is_some()));
            let mut problems: BTreeMap<_, _> =
                running.filter_map(|vip| Some((vip.name.clone(), vip.problem(&self.world)?))).collect();
            let mut news = Vec::new();
            self.vip_troubles.retain(|vip, trouble| match problems.remove(vip) {
                Some(latest) => {
                    if trouble.problem != latest {
                        *trouble = Trouble::new(latest, now);
                    } else if trouble.is_due(now) {
                        news.push((vip.clone(), format!("VIP {vip}: {latest}")));
                        trouble.is_recorded = true;
                    }
                    true
                }
                None => {
                    news.extend(trouble.is_recorded.then(|| (vip.clone(), format!("VIP {vip} is in order again"))));
                    false
                }
            });
            self.vip_troubles.extend(problems.into_iter().map(|(vip, problem)| (vip, Trouble::new(problem, now))));
            news.iter().for_each(|(vip, message)| self.world.record_of_vip(now, EventKind::Vrrp, vip, None, message));
        }
        let unrecorded = self.vip_troubles.values().filter_map(Trouble::due);
        let is_timed = |roster: &Roster| roster.homing || !roster.departed.is_empty();
        unrecorded.chain(self.world.rosters.values().any(is_timed).then_some(now.up + LISTED_AFTER_REMOVAL.0)).min()
    }

    /// What `check` cannot know, because it takes the running fleet to tell.
    pub(super) fn check_vips(&self, proposal: &Revision, warnings: &mut Vec<String>) -> Result<(), Refusal> {
        let world = &self.world;
        for definition in
            proposal.fleet.vips.keys().filter_map(|name| Definition::of(proposal, name, &world.seen.floating))
        {
            let Definition { name, vip, .. } = definition;
            let refuse = |why: String| Err(Refusal::Conflict(format!("VIP {name}: {why}")));
            if let Some(clash) = own_address_among(world.nodes.values(), definition) {
                // What one node says of itself must not block every apply of a VIP that is in service.
                if world
                    .goal()
                    .and_then(|(goal, _)| goal.fleet.vips.get(name))
                    .is_none_or(|old| old.addresses != vip.addresses)
                {
                    return refuse(clash);
                }
                warnings.push(format!("VIP {name}: {clash}"));
            }
            let is_rival = |(other, roster): &(&Name, &Roster)| {
                *other != name
                    && Some(roster.router_id) == vip.router_id
                    && proposal.fleet.vips.get(*other).is_some_and(|its| its.router_id.is_none())
            };
            if let Some((other, roster)) = world.rosters.iter().find(is_rival) {
                return refuse(format!("router ID {} is in use for VIP {other}", roster.router_id));
            }
            let pool: Vec<_> = world.nodes.values().filter(|node| definition.is_for(node)).collect();
            if let Some(preferred) =
                vip.prefer.as_ref().filter(|name| !pool.is_empty() && pool.iter().all(|node| node.name != **name))
            {
                warnings.push(format!("VIP {name} prefers {preferred}, which is no node of pool {} now", vip.pool));
            }
            if pool.len() == 1 && proposal.fleet.pools.get(&vip.pool).is_some_and(|pool| pool.size().is_none()) {
                warnings.push(format!("pool {} has one node, so VIP {name} has no backup", vip.pool));
            }
            if world.rosters.get(name).is_some_and(|roster| {
                roster.peers.len() > 1
                    && Definition::in_force(world, name, roster)
                        .is_some_and(|old| old.dialect(roster) != definition.dialect(roster))
            }) {
                warnings.push(format!(
                    "peers of VIP {name} with the old and the new settings cannot hear each other, so the backups stop for a few seconds, while the holder changes"
                ));
            }
        }
        Ok(())
    }
}
