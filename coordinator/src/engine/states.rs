//! Renders the nodes that are stale, and sends each its desired state.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_shared::desired::{Generation, Header};
use muster_shared::names::NodeId;
use muster_shared::report::Received;

use super::{Effect, Engine};
use crate::plan::change::Change;
use crate::plan::render::{Member, Rendered};
use crate::world::{Expected, Node, Now, Revision, RolloutState};

impl Engine {
    /// A node's record as it is on another revision.
    pub(super) fn arrived(&self, node: &Node, revision: &Revision) -> Node {
        let pool = self.world.fleet().and_then(|fleet| fleet.pools.get(&node.pool));
        let renamed = self.register.renamed(node, &revision.fleet).unwrap_or_else(|| node.clone());
        Node {
            revision: revision.number,
            reports_only: pool.map_or(node.reports_only, |pool| !pool.enforce),
            ..renamed
        }
    }

    /// Some nodes have a new goal.
    pub(super) fn reconsider_all(&mut self) {
        let behind = |node: &&Node| self.changes.contains_key(&node.id) || node.revision != self.world.goal_of(node);
        let behind: Vec<_> = self.world.nodes.values().filter(behind).map(|node| node.id.clone()).collect();
        self.stale.extend(behind);
    }

    pub(super) fn refresh(&mut self, now: Now) {
        while let Some(id) = self.stale.pop_first() {
            self.changes.remove(&id);
            self.stirred.insert(id.clone());
            let Some(node) = self.world.nodes.get(&id).filter(|node| node.is_managed()) else {
                self.outputs.remove(&id);
                continue;
            };
            let stable = self.world.control.stable;
            if node.revision == 0 && stable != 0 {
                self.update_node(&id, |node| (node.revision, node.fallback) = (stable, stable));
                continue;
            }
            let Some(revision) = self.world.revisions.get(&node.revision) else { continue };
            let output = Arc::new(self.renderer.render(revision, &Member::of(node)));
            let (mut reads, mut inputs) = (output.reads.clone(), BTreeSet::new());
            let goal = self.world.revisions.get(&self.world.goal_of(node)).filter(|goal| goal.number != node.revision);
            if let Some((goal, build)) = goal.zip(node.build.as_ref()) {
                let prospect = Member::of(&self.arrived(node, goal));
                let prospect = self.renderer.render(goal, &prospect);
                self.changes.insert(id.clone(), Change::between(&output, &prospect, build));
                self.assume_unknown_state(&id, &prospect);
                reads.extend(prospect.reads);
                inputs = prospect.inputs;
            }
            for pool in reads {
                self.readers.entry(pool).or_default().insert(id.clone());
            }
            self.subscribe(&id, &inputs);
            if self.withholds(&id, &output) {
                continue;
            }
            let output = self.let_through(&id, output, now);
            let old = self.outputs.insert(id.clone(), output.clone());
            if !self.queue_state(&id, old.as_ref(), &output) {
                self.assign(&id, &output, now);
            }
        }
    }

    /// Sends a node its desired state, unless it has it.
    pub(super) fn assign(&mut self, id: &NodeId, state: &Arc<Rendered>, now: Now) {
        let (Some(node), Some(presence)) = (self.world.nodes.get(id), self.world.seen.presence.get(id)) else { return };
        let digest = state.digest();
        let held = match &presence.expected {
            Some(expected) if expected.received.digest == digest => {
                // Nodes that share an address can change places, and no resource with them.
                let expected = self.world.seen.presence.get_mut(id).and_then(|presence| presence.expected.as_mut());
                return expected.into_iter().for_each(|expected| expected.traffic = state.traffic.clone());
            }
            Some(_) => None,
            None => presence.held.filter(|held| held.digest == digest),
        };
        // A node that missed a change which has been given up since must not get it now, outside any wave.
        let given_up = self
            .world
            .rollouts
            .get(&node.revision)
            .is_some_and(|rollout| rollout.state.was_stopped() || rollout.state == RolloutState::Superseded);
        let given_up = given_up || node.revision > self.world.goal_of(node);
        if given_up && presence.expected.is_none() && held.is_none() && !self.world.is_in_wave(id) {
            return;
        }
        self.generations += 1;
        let generation = Generation { epoch: self.world.epoch_of(id), counter: self.generations };
        // After a restore, a state that the node has is sent once more, under a generation of the new epoch.
        let held = held.filter(|held| held.generation.epoch == generation.epoch);
        let header = held.is_none().then(|| Header {
            generation,
            digest,
            revision: node.revision,
            enforce: state.enforce,
            confirm_timeout: state.confirm_timeout,
        });
        self.effects.push(Effect::Assign { session: presence.session, state: state.clone(), header });
        if let Some(presence) = self.world.seen.presence.get_mut(id) {
            presence.expected = Some(Expected {
                received: held.unwrap_or(Received { generation, digest }),
                agent: state.agent.clone(),
                traffic: state.traffic.clone(),
            });
            presence.stirred_at = now.up;
        }
    }
}
