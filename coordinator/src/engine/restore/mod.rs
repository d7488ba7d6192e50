//! Going on from records that are older than the fleet.
//!
//! Such records say nothing sure of any node, and their intents may have been carried out or called off long ago. So
//! the intents are dropped, every node is withheld until it shows that it has just what its record says, and the
//! coordinator begins nothing by itself. An apply ends that, and lets its waves take the withheld nodes on.

mod callers;
mod machines;
mod withheld;

use std::net::IpAddr;

use muster_shared::names::NodeId;

use super::{Engine, Refusal};
use crate::fleet::Fleet;
use crate::plan::recovery;
use crate::world::{DrainCause, EventKind, Holding, Lifecycle, Now, Transit, Upkeep, Withheld};

const MOST_DISTRUSTERS: usize = 16;

impl Engine {
    pub(super) fn tend_recovery(&mut self, now: Now) {
        if self.world.recovery.just_restored {
            self.begin_recovery(self.world.recovery.standstill.clone().unwrap_or_default(), now);
            self.call_off_intents(now);
        }
        self.give_names_back(now);
    }

    fn begin_recovery(&mut self, cause: String, now: Now) {
        // The clock tells two restores of one backup apart. If it is wrong, nodes that are beyond get epochs of their own.
        let by_clock = u64::try_from(now.wall.as_millisecond()).unwrap_or(0);
        self.world.control.update(|control| control.epoch = control.epoch.saturating_add(1).max(by_clock));
        self.world.record(now, EventKind::Coordinator, None, None, &format!("{cause}; a new epoch begins"));
        self.world.recovery.update(|recovery| {
            (recovery.since, recovery.standstill, recovery.just_restored) = (Some(now.wall), Some(cause), false);
        });
        for id in self.world.nodes.keys().cloned().collect::<Vec<_>>() {
            let presence = self.world.seen.presence.get(&id);
            if presence.is_none_or(|presence| presence.expected.is_none()) {
                let holding =
                    presence.map(|presence| Holding { digest: presence.held.map(|held| held.digest), revision: None });
                let doubt = self.world.withheld.get(&id).and_then(|earlier| earlier.doubt);
                self.world.withheld.insert(id.clone(), Withheld { holding, doubt, taken_on_by: None });
                self.queue.remove(&id);
                self.stale.insert(id);
            }
        }
        self.world.transit.update(|transit| *transit = Transit::default());
        // A VIP that has moved since these records did not fail over just now.
        self.world.vip_holders.remove_where(|_, _| true);
        self.review_machines();
    }

    /// This cannot be undone, and so takes more than one node's word.
    fn call_off_intents(&mut self, now: Now) {
        self.world.seen.omens.awaits_witness = None;
        for id in self.world.nodes.keys().cloned().collect::<Vec<_>>() {
            self.call_off_work(&id, now);
        }
        // Each may have been used up or revoked.
        self.world.join_tokens.remove_where(|_, _| true);
        self.revoke_old_api_tokens(now);
        self.call_off_removals(now);
        self.review_machines();
    }

    fn call_off_work(&mut self, id: &NodeId, now: Now) {
        let Some(node) = self.world.nodes.get(id).cloned() else { return };
        let what = [
            (node.leaving, "its removal"),
            (node.upkeep.replacement.is_some(), "its replacement"),
            (node.upkeep.reboot_step().is_some(), "its reboot"),
        ];
        for (_, what) in what.into_iter().filter(|(was_pending, _)| *was_pending) {
            let message = format!("{what} was pending in the old records, and is called off");
            self.world.record(now, EventKind::Maintenance, None, Some(&node.name), &message);
        }
        let drain = node.upkeep.drain.filter(|drain| drain.cause == DrainCause::Operator);
        self.update_node(id, |node| (node.leaving, node.upkeep) = (false, Upkeep { drain, ..Upkeep::default() }));
    }

    fn call_off_removals(&mut self, now: Now) {
        let world = &mut self.world;
        for machine in world.machines.keys().cloned().collect::<Vec<_>>() {
            let mut cleanup = None;
            world.machines.update(&machine, |record| cleanup = record.cleanup.take());
            if let Some(cleanup) = cleanup {
                let message = format!("the clean-up of {machine} was pending in the old records, and is called off");
                world.record(now, EventKind::Membership, None, Some(&cleanup.name), &message);
            }
        }
        let going = world.servers.iter().filter(|(_, server)| server.is_being_removed());
        for (id, name) in going.map(|(id, server)| (id.clone(), server.name.clone())).collect::<Vec<_>>() {
            world.servers.remove(&id);
            world.recovery.update(|recovery| _ = recovery.written_off.insert(id));
            let message = "the deletion of its server was pending in the old records, and is called off";
            world.record(now, EventKind::Membership, None, Some(&name), message);
        }
        world.servers.update_where(
            |_| true,
            |server| {
                (server.removed_by_name, server.deleted_on_purpose) = (false, false);
                // It may have been ordered since, so the cloud is searched for it first.
                server.may_exist |= server.lifecycle == Lifecycle::Requested;
            },
        );
        // The address may have been released and made anew, and the new one has the same label.
        world.floating_ips.update_where(|_| true, |record| (record.unswept, record.current) = (Vec::new(), false));
    }

    /// Whether an apply must make a revision even of an unchanged file, for its waves to take nodes on.
    pub(super) fn needs_revision(&self) -> bool {
        let world = &self.world;
        let waits = |(id, withheld): (&NodeId, &Withheld)| {
            withheld.holding.is_some()
                && !world.is_taken_on(withheld)
                && world.nodes.get(id).is_some_and(|node| node.approved)
        };
        world.recovery.standstill.is_some() || world.withheld.iter().any(waits)
    }

    /// Refuses an apply that would do harm because of what the records lack.
    pub(super) fn check_recovery(&self, fleet: &Fleet, allow_destroy: bool) -> Result<(), Refusal> {
        let world = &self.world;
        let nodes = world.withheld.keys().filter_map(|id| world.nodes.get(id));
        if let Some(peer) = nodes.filter(|node| world.is_undecided(node)).find(|node| {
            // What a node says of itself holds up no apply once the fleet has gone on.
            !node.virtual_addresses.is_empty() && world.recovery.standstill.is_some()
        }) {
            return Err(Refusal::Conflict(format!(
                "{0} joined after the backup and runs a VIP; if its peers stopped listing it, both sides would take \
                 the address. Nothing was applied: first `muster node approve {0}` or `muster node remove {0}`",
                peer.name
            )));
        }
        let gets_machines = fleet.pools.values().any(|pool| pool.size().is_some_and(|size| size > 0));
        match recovery::mistaken_start(world).filter(|_| gets_machines && !allow_destroy) {
            Some(why) if !world.seen.omens.distrusted_by.is_empty() => Err(Refusal::Conflict(format!(
                "{why}. Nothing was applied, since it would set up a second fleet; --allow-destroy does that anyway"
            ))),
            _ => Ok(()),
        }
    }

    /// The plan of the apply that made this revision has named the withheld nodes that have called.
    pub(super) fn take_on(&mut self, revision: u64, now: Now) {
        let omens = &mut self.world.seen.omens;
        (omens.has_applied, omens.awaits_witness, omens.namesake_fleet_on) = (true, None, None);
        if self.world.recovery.standstill.is_some() {
            self.world.recovery.update(|recovery| recovery.standstill = None);
            self.world.record(now, EventKind::Coordinator, None, None, "the coordinator acts by itself again");
        }
        for (id, withheld) in (*self.world.withheld).clone() {
            let Some(node) = self.world.nodes.get(&id) else { continue };
            if node.key.is_none() {
                self.world.withheld.remove(&id);
            } else if node.approved && withheld.holding.is_some() && !self.world.is_taken_on(&withheld) {
                self.world.withheld.update(&id, |withheld| withheld.taken_on_by = Some(revision));
                self.stale.insert(id);
            }
        }
    }

    /// A peer has broken off its handshake, because it does not know this coordinator's CA.
    pub fn distrusted_by(&mut self, caller: IpAddr) {
        let (is_newborn, callers) = (self.world.is_newborn(), &mut self.world.seen.omens.distrusted_by);
        if is_newborn && callers.len() < MOST_DISTRUSTERS && callers.insert(caller.to_canonical()) {
            tracing::warn!("an agent at {} trusts another CA; {}", caller.to_canonical(), recovery::WRONG_DIRECTORY);
        }
    }
}
