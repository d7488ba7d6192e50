//! What can disturb a node outside a rollout, a live input or a retry, waits its turn too.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use muster_shared::desired::Resource;
use muster_shared::names::NodeId;
use muster_shared::report::ResourceState;

use super::{Effect, Engine};
use crate::plan::change::{self, Change};

use crate::plan::render::{Rendered, pool_in};
use crate::plan::standing::{self, ProblemKind};
use crate::plan::vrrp::Peers;
use crate::plan::wait::Wait;
use crate::world::{Node, Now, Traffic};

/// A disturbance that is waiting its turn.
#[derive(Debug, Clone, Default)]
pub(super) struct Queued {
    pub state: bool,
    pub retry: bool,
    /// It stops a service for a moment, which the holder of a VIP must not do without a backup.
    pub restarts: bool,
    /// What the node has meanwhile, if that is known.
    sent: Option<Arc<Rendered>>,
}

impl Engine {
    /// Queues a new desired state, if it could disturb a node that has VRRP peers. `old` is the state before it.
    pub(super) fn queue_state(&mut self, id: &NodeId, old: Option<&Arc<Rendered>>, new: &Rendered) -> bool {
        let (Some(node), Some(presence)) = (self.world.nodes.get(id), self.world.seen.presence.get(id)) else {
            return false;
        };
        let has = presence.expected.as_ref().map(|expected| expected.received).or(presence.held);
        if node.virtual_addresses.is_empty()
            || self.world.is_in_wave(id)
            || has.is_some_and(|has| has.digest == new.digest())
        {
            self.queue.remove(id);
            self.world.seen.presence.get_mut(id).into_iter().for_each(|presence| presence.queued = None);
            return false;
        }
        // Of a node that has just connected, only the digest of its state is known.
        let old = old.filter(|_| presence.expected.is_some());
        let change = old.zip(node.build.as_ref()).map(|(old, build)| Change::between(old, new, build));
        if change.as_ref().is_some_and(|change| !change.interrupts || change.only_steers())
            && !self.queue.contains_key(id)
        {
            return false;
        }
        let queued = self.queue.entry(id.clone()).or_default();
        if !std::mem::replace(&mut queued.state, true) {
            queued.sent = old.cloned();
        }
        let at_worst = || node.build.as_ref().is_some_and(|build| Change::from_nothing(new, build).restarts);
        queued.restarts |= change.map_or_else(at_worst, |change| change.restarts);
        true
    }

    /// Whoever applies again has probably mended something by hand. Nodes that are about to change try anyway.
    pub(super) fn retry_failures(&mut self, now: Now) {
        let Some((goal, _)) = self.world.goal().filter(|_| self.world.control.frozen_by.is_none()) else { return };
        let may_change = |node: &Node| {
            let pool = pool_in(&goal.fleet, node.pool_names());
            node.revision == goal.number && pool.is_some_and(|(_, pool)| pool.rollout.is_open(now.wall))
        };
        let mut harmless = Vec::new();
        for (id, presence) in &self.world.seen.presence {
            let Some(node) = self.world.nodes.get(id).filter(|node| may_change(node) && !self.world.is_in_wave(id))
            else {
                continue;
            };
            let Some(status) = &presence.status else { continue };
            let problems = standing::problems(node, presence);
            if status.failure.is_some() || status.resources.iter().any(|r| r.state == ResourceState::Reverted) {
                let queued = self.queue.entry(id.clone()).or_default();
                (queued.retry, queued.restarts) = (true, true);
            } else if problems
                .iter()
                .any(|problem| problem.kind == ProblemKind::Failure && problem.key != standing::AGENT)
            {
                // The agent tries these again by itself from time to time.
                harmless.push(id.clone());
            }
        }
        harmless.iter().for_each(|id| self.retry(id, now));
    }

    fn retry(&mut self, id: &NodeId, now: Now) {
        if let Some(presence) = self.world.seen.presence.get_mut(id) {
            (presence.retrying, presence.stirred_at) = (true, now.up);
            self.effects.push(Effect::Retry { session: presence.session });
        }
    }

    /// A node whose state must wait still gets its backends and its drain, and in its turn its list of peers: one of
    /// those may be the very backup that it waits for.
    fn steer_meanwhile(&mut self, id: &NodeId, sent: &Rendered, with_peers: bool, now: Now) {
        let Some(wanted) = self.outputs.get(id) else { return };
        let own_config = |state: &Rendered| {
            state.resources.iter().find(|r| r.key() == Resource::KEEPALIVED_KEY).and_then(Resource::content)
        };
        let with_peers = with_peers && own_config(sent) == own_config(wanted);
        let mut keys: BTreeSet<_> = change::differences(&sent.resources, &wanted.resources).into_keys().collect();
        keys.retain(|key| {
            change::steers_backends(key)
                || (with_peers && (key == Resource::KEEPALIVED_KEY || change::steers_peers(key)))
        });
        if keys.is_empty() {
            return;
        }
        let instances = if with_peers { &wanted.traffic } else { &sent.traffic }.instances.clone();
        let traffic = Arc::new(Traffic { instances, ..(*wanted.traffic).clone() });
        let mut resources = sent.resources.clone();
        resources.0.retain(|resource| !keys.contains(&resource.key));
        resources.0.extend(wanted.resources.0.iter().filter(|resource| keys.contains(&resource.key)).cloned());
        let state = Arc::new(Rendered { traffic, resources, ..sent.clone() });
        self.assign(id, &state, now);
        self.queue.entry(id.clone()).and_modify(|queued| queued.sent = Some(state));
    }

    /// Lets through what may go now, and says when to look again.
    pub(super) fn serve_queue(&mut self, now: Now) -> Option<Duration> {
        self.queue.retain(|id, _| self.world.seen.presence.contains_key(id));
        for id in self.queue.keys().cloned().collect::<Vec<_>>() {
            let (Some(queued), Some(node)) = (self.queue.get(&id).cloned(), self.world.nodes.get(&id)) else {
                continue;
            };
            let peers = Peers::new(&self.world);
            let wait = peers.turn(node, |peer| self.queue.contains_key(&peer.id), now);
            let is_its_turn = wait.is_none();
            let status = self.world.seen.presence.get(&id).and_then(|presence| presence.status.as_ref());
            let may_hold = status.is_none_or(|status| status.vrrp.is_empty() && status.busy.is_some());
            let untold = || Wait::Node { node: node.name.clone(), activity: "waiting for its first report".to_owned() };
            let wait =
                wait.or_else(|| (queued.restarts && may_hold && !node.virtual_addresses.is_empty()).then(untold));
            let wait = wait.or_else(|| peers.missing_backup(node, |_| true).filter(|_| queued.restarts));
            let wait = wait.or_else(|| {
                let other =
                    self.world.nodes.get(self.last_retried.as_ref().filter(|other| queued.retry && **other != id)?)?;
                let activity = standing::recent_activity(&self.world, other, Peers::LONGEST_TURN, now)?;
                Some(Wait::Node { node: other.name.clone(), activity })
            });
            if wait.is_none() {
                self.queue.remove(&id);
                if let Some(output) = self.outputs.get(&id).filter(|_| queued.state).cloned() {
                    self.assign(&id, &output, now);
                }
                if queued.retry {
                    self.retry(&id, now);
                    self.last_retried = Some(id.clone());
                }
            } else if let Some(sent) = queued.sent {
                self.steer_meanwhile(&id, &sent, is_its_turn, now);
            }
            if let Some(presence) = self.world.seen.presence.get_mut(&id) {
                presence.queued = wait.map(|wait| wait.to_string());
            }
        }
        (!self.queue.is_empty()).then_some(now.up + Duration::from_secs(1))
    }
}
