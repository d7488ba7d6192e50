//! Takes a node out of the fleet.

use std::time::Duration;

use muster_shared::identity::PublicKey;
use muster_shared::names::NodeId;
use muster_shared::wire::Dismissal;

use crate::engine::{Effect, Engine, Refusal};
use crate::world::{Author, Cleanup, EventKind, Node, Now, Tombstone};

/// Time for a dismissed node to stop keepalived, and for a peer to take over with the slowest usual settings.
const HANDOVER: Duration = Duration::from_secs(5);

impl Engine {
    pub fn remove(&mut self, typed: &str, keep_files: bool, author: &Author, now: Now) -> Result<(), Refusal> {
        let node = self.node_named(typed)?.clone();
        if node.hosting.is_some() {
            return self.remove_with_server(&node, keep_files, author, now);
        }
        let message = if keep_files { "removed; its files stay as they are" } else { "removed" };
        self.world.record(now, EventKind::Membership, Some(author), Some(&node.name), message);
        self.dismiss(node, keep_files, true, now);
        Ok(())
    }

    /// Shuts a node out now, and leaves the intent to clean its machine.
    pub(in crate::engine) fn dismiss(&mut self, node: Node, keep_files: bool, by_name: bool, now: Now) {
        self.strike_off(&node, keep_files, now);
        let by_name = by_name || node.upkeep.replacement.is_some();
        let Node { id, name, key, claim, virtual_addresses, .. } = node;
        self.world.seen.vacated.extend(virtual_addresses.into_iter().map(|vip| (vip, now.up + HANDOVER)));
        let keep_files = self.shut_out(&id, key, keep_files);
        if self.world.servers.contains_key(&id) {
            self.tear_down(&id, claim.map(|claim| claim.access.machine()), now);
        } else if let Some(claim) = claim {
            let machine = claim.access.machine();
            let revision = (!by_name).then_some(self.world.control.pools_from);
            let mut record = self.world.machines.get(&machine).cloned().unwrap_or_default();
            record.set_aside = by_name;
            record.cleanup =
                Some(Cleanup { node: id.clone(), name, access: claim.access, arch: claim.arch, keep_files, revision });
            self.world.seen.visits.entry(machine.clone()).and_modify(|visit| visit.finding = None);
            self.world.machines.insert(machine, record);
        }
        self.forget(&id);
    }

    /// Dismisses whoever holds this key, now or whenever they call. Says whether they keep their files.
    pub(super) fn shut_out(&mut self, id: &NodeId, key: Option<PublicKey>, keep_files: bool) -> bool {
        // A machine that Muster only watched is left as it is found.
        let keep_files = keep_files || self.outputs.get(id).is_some_and(|output| !output.enforce);
        if let Some(key) = key {
            self.world.tombstones.insert(key.to_string(), Tombstone { node: id.clone(), keep_files });
        }
        if let Some(presence) = self.world.seen.presence.get(id) {
            self.effects.push(Effect::End { session: presence.session, dismissal: Some(Dismissal { keep_files }) });
        }
        keep_files
    }

    pub(in crate::engine) fn forget(&mut self, id: &NodeId) {
        self.world.seen.presence.remove(id);
        self.world.seen.lost_at.remove(id);
        self.revoke_tokens_of(id);
        self.world.transit.update(|transit| {
            transit.unproved.remove(id);
            transit.passed.remove(id);
        });
        self.replace_node(id, None);
        self.review_machines();
    }
}
