//! When a withheld node may be sent a state again.

use std::sync::Arc;

use muster_shared::names::NodeId;

use crate::engine::Engine;
use crate::plan::change::Change;
use crate::plan::render::Rendered;
use crate::plan::standing;
use crate::world::Doubt;

impl Engine {
    /// Corrects what moving a withheld node to `prospect` is thought to change: its record does not tell.
    pub(in crate::engine) fn assume_unknown_state(&mut self, id: &NodeId, prospect: &Rendered) {
        let Some(withheld) = self.world.withheld.get(id) else { return };
        let build = self.world.nodes.get(id).and_then(|node| node.build.as_ref());
        let (Some(holding), Some(build), true) = (withheld.holding, build, self.world.is_taken_on(withheld)) else {
            self.changes.remove(id);
            return;
        };
        let mut change = Change::default();
        if holding.digest != Some(prospect.digest()) {
            change = Change::from_nothing(prospect, build);
            change.keys.insert(standing::NODE.to_owned());
            // A drain is a state too, and would take it back to the backup's revision first.
            (change.interrupts, change.restarts, change.stops_service) = (true, true, false);
        }
        self.changes.insert(id.clone(), change);
    }

    /// Says whether the node is withheld. One that may be sent `wanted` is rendered again, like any other.
    pub(in crate::engine) fn withholds(&mut self, id: &NodeId, wanted: &Arc<Rendered>) -> bool {
        let world = &self.world;
        let (Some(withheld), Some(node)) = (world.withheld.get(id), world.nodes.get(id)) else { return false };
        let has_it = withheld.holding.is_some_and(|holding| holding.digest == Some(wanted.digest()));
        let is_free = match world.is_taken_on(withheld) {
            true => has_it || node.revision == world.goal_of(node),
            false => has_it && matches!(withheld.doubt, None | Some(Doubt::JoinedSince)),
        };
        let is_free = is_free && world.seen.presence.contains_key(id);

        // It has never had its earlier renders, so none of them is a base to try live changes from.
        self.outputs.remove(id);
        self.live.unrendered.remove(id);
        self.forget_in_trials(id);
        if is_free {
            self.world.withheld.remove(id);
            self.stale.insert(id.clone());
        } else {
            self.subscribe(id, &wanted.inputs);
            self.outputs.insert(id.clone(), wanted.clone());
        }
        true
    }
}
