//! What the markers on static machines show of the time that the records lack.

use crate::engine::Engine;
use crate::fleet::{Access, MachineId};
use crate::plan::recovery;
use crate::providers::ssh::{Inspection, Marker};
use crate::world::{Claim, EventKind, Finding, Now};

impl Engine {
    /// A coordinator with no nodes that meets its own fleet's name under another CA has probably lost its state. The
    /// spare machines would make a second fleet, with the same names and VIPs.
    pub(in crate::engine) fn suspect_lost_state(&mut self, machine: &MachineId, marker: Option<&Marker>) {
        let name = self.world.fleet().filter(|_| self.world.is_newborn()).map(|fleet| &fleet.name);
        if !marker.is_some_and(|marker| marker.ca != self.ca && Some(&marker.fleet) == name) {
            self.world.seen.omens.namesake_fleet_on.take_if(|earlier| earlier == machine);
            return;
        }
        self.world.seen.omens.namesake_fleet_on = Some(machine.clone());
        let trouble = recovery::mistaken_start(&self.world).map(Finding::Trouble);
        let visits = self.world.seen.visits.values_mut();
        visits
            .filter(|visit| matches!(visit.finding, Some(Finding::Free { .. })))
            .for_each(|visit| visit.finding = trouble.clone());
    }

    /// Ties a node that joined after a backup to the machine that carries its marker.
    pub(in crate::engine) fn restore_claim(&mut self, access: &Access, inspection: &Inspection, now: Now) {
        let (machine, ours) = (access.machine(), inspection.marker.as_ref().filter(|marker| marker.ca == self.ca));
        let node = ours.and_then(|marker| self.world.nodes.get(&marker.node));
        let Some(node) = node.filter(|node| node.claim.is_none() && node.hosting.is_none()).cloned() else { return };
        let rack = self.world.fleet().and_then(|fleet| fleet.pools.get(&node.pool)?.rack.as_ref());
        let Some(listed) = rack.and_then(|rack| rack.machines.iter().find(|listed| listed.access.machine() == machine))
        else {
            return;
        };
        let claim =
            Claim { access: access.clone(), zone: listed.zone.clone(), arch: inspection.arch.clone(), installed: true };
        let message = format!("machine {machine} was claimed for it after the backup");
        self.world.record(now, EventKind::Membership, None, Some(&node.name), &message);
        self.update_node(&node.id, |node| node.claim = Some(claim));
    }
}
