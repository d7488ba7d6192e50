//! Carries out the planner's decisions on the world, and says what must happen outside it.
//!
//! The engine does no I/O and reads no clock. Its owner feeds it what happened, calls [`Engine::tick`], stores what
//! [`World::take_writes`] gives, and only then carries out the [`Effect`]s and answers anybody. So nothing is ever
//! acknowledged or attempted that a crash could make the coordinator forget.

mod admission;
mod api_tokens;
mod blind;
mod certificates;
mod clocks;
mod cloud;
mod collect;
mod coordinators;
mod exports;
mod feedback;
mod live;
mod machines;
mod notices;
mod pacing;
mod reports;
mod restore;
mod revise;
mod secrets;
mod showing;
mod spread;
mod states;
#[cfg(test)]
mod tests;
mod transitions;
mod trials;
mod twins;
mod upkeep;
mod vips;
mod waves;
mod webhooks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::desired::Header;
use muster_shared::names::{Commit, Name, NodeId};
use muster_shared::wire::{Dismissal, Message};

pub use admission::{Admission, TokenRequest};
pub use cloud::{Bootstrap, Call, CloudAnswer, CloudJob, Listing};
pub use machines::{Errand, Job, JobResult};
pub use reports::Report;
pub use revise::{Applied, Proposal};
pub use secrets::UPLOADED;
pub use showing::Shown;
pub use webhooks::{Undelivered, WebhookJob};

use crate::plan::change::Change;
use crate::plan::naming::Register;
use crate::plan::render::{Rendered, Renderer};
use crate::plan::vigil::Vigil;
use crate::plan::wait::Wait;
use crate::store::vault::Vault;
use crate::world::{Node, Now, World};

/// Something to do once the world has been stored.
#[derive(Debug)]
pub enum Effect {
    /// `header` is `None` if the node has this state already, and only needs leave to fetch its blobs.
    Assign {
        session: u64,
        state: Arc<Rendered>,
        header: Option<Header>,
    },
    Retry {
        session: u64,
    },
    /// Tells a node to reboot, unless it has left this boot behind.
    Reboot {
        session: u64,
        boot_id: String,
    },
    /// Ends a session: because its node was removed, or because it has a newer one.
    End {
        session: u64,
        dismissal: Option<Dismissal>,
    },
    /// Sends a frame in a session. It takes the place of an unsent one of its kind.
    Tell {
        session: u64,
        message: Box<Message>,
    },
    /// The CAs have changed, and so must the TLS material.
    Keys(Box<crate::pki::Keys>),
    Visit(Box<Job>),
    Cloud(Box<CloudJob>),
    Webhook(Box<WebhookJob>),
    /// See [`crate::store::blobs::Blobs::collect`].
    Collect {
        used: BTreeSet<Hash>,
        spent: BTreeSet<Hash>,
    },
}

/// Why a request was turned down. Nothing has changed.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
}

pub struct Engine {
    pub world: World,
    /// The coordinator's own.
    pub commit: Commit,
    /// The fingerprint of the fleet's first CA.
    ca: Hash,
    vault: Arc<Vault>,
    /// What the rollout is waiting for.
    pub wait: Option<Wait>,
    vigil: Option<Vigil>,
    /// The nodes that have reported or changed since the rollout was last looked at.
    stirred: BTreeSet<NodeId>,
    register: Register,
    renderer: Renderer,
    /// The desired state of each managed node.
    outputs: BTreeMap<NodeId, Arc<Rendered>>,
    /// The nodes whose VIPs depend on each pool's members.
    readers: BTreeMap<Name, BTreeSet<NodeId>>,
    live: live::Live,
    /// What its goal would change on each node that is not on it.
    changes: BTreeMap<NodeId, Change>,
    /// Nodes to render and send again.
    stale: BTreeSet<NodeId>,
    queue: BTreeMap<NodeId, pacing::Queued>,
    last_retried: Option<NodeId>,
    vip_troubles: BTreeMap<String, vips::Trouble>,
    /// A VRRP instance has changed since the troubles were last looked at.
    vrrp_moved: bool,
    machines_due: Option<Duration>,
    machines_tended: Duration,
    /// The nodes that have not called since the start have been marked offline.
    grace_over: bool,
    generations: u64,
    renewals: certificates::Renewals,
    twins: twins::Calls,
    lookout: notices::Lookout,
    couriers: webhooks::Couriers,
    /// What the monotonic clock and the wall clock last showed.
    last_seen: Option<(Duration, jiff::Timestamp)>,
    effects: Vec<Effect>,
}

impl Engine {
    pub fn start(mut world: World, commit: Commit, ca: Hash, vault: Arc<Vault>) -> Self {
        world.control.update(|control| {
            control.epoch = control.epoch.max(1);
            control.starts += 1;
        });
        world.seen.by_key = world.nodes.values().filter_map(|node| Some((node.key?, node.id.clone()))).collect();
        let mut renderer = Renderer::default();
        for node in world.nodes.values() {
            renderer.observe(&node.id, Some(node));
            world.seen.index(None, Some(node));
        }
        world.rosters.iter().for_each(|(name, roster)| {
            renderer.observe_roster(name, Some(roster).zip(world.revisions.get(&roster.revision)))
        });
        let mut engine = Self {
            commit,
            ca,
            vault,
            wait: None,
            vigil: None,
            stirred: BTreeSet::new(),
            register: Register::of(world.nodes.values()),
            renderer,
            outputs: BTreeMap::new(),
            readers: BTreeMap::new(),
            live: live::Live::default(),
            changes: BTreeMap::new(),
            stale: world.nodes.keys().cloned().collect(),
            queue: BTreeMap::new(),
            last_retried: None,
            vip_troubles: BTreeMap::new(),
            vrrp_moved: false,
            machines_due: Some(Duration::ZERO),
            machines_tended: Duration::ZERO,
            grace_over: false,
            generations: world.control.starts << 32,
            renewals: Default::default(),
            twins: twins::Calls::of(&world),
            lookout: Default::default(),
            couriers: Default::default(),
            last_seen: None,
            effects: Vec::new(),
            world,
        };
        engine.renew_mask();
        engine.follow_floating_ips();
        engine.load_exports();
        engine.resume_trials();

        engine.world.revisions.values().for_each(|revision| engine.unseal(revision));
        engine
    }

    /// Does all that can be done now, and says when to be called again if nothing happens before.
    pub fn tick(&mut self, now: Now) -> Option<Duration> {
        self.tend_recovery(now);
        let grace = self.end_grace(now);
        self.world.seen.vacated.retain(|_, until| *until > now.up);
        let rollout = loop {
            if self.machines_due.is_some_and(|due| due <= now.up) {
                self.machines_tended = now.up;
                self.tend_machines(now);
            }
            self.spread_changes(now);
            self.refresh(now);
            if self.tend_rosters(now) || self.judge_trials(now) {
                continue;
            }
            // Before the next wave, which would keep its nodes' peers waiting again.
            self.serve_queue(now);
            match self.advance(now) {
                std::ops::ControlFlow::Continue(()) => self.review_machines(),
                std::ops::ControlFlow::Break(_) if self.tend_upkeep(now) => {}
                std::ops::ControlFlow::Break(wake) if self.machines_due.is_none_or(|due| due > now.up) => break wake,
                std::ops::ControlFlow::Break(_) => {}
            }
        };
        self.follow_fleet_size();
        let notices = self.tend_notices(now);
        [grace, rollout, self.serve_queue(now), self.watch_vips(now), self.upkeep_due(now), self.machines_due]
            .into_iter()
            .chain([self.live_due(now), self.tend_renewals(now), self.watch_twins(now), notices])
            .flatten()
            .min()
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// A review looks at every node, so a large fleet's reviews lie some way apart.
    fn review_machines(&mut self) {
        let soonest = self.machines_tended + Duration::from_millis(10) * (self.world.nodes.len() / 1000) as u32;
        self.machines_due = Some(self.machines_due.map_or(soonest, |due| due.min(soonest)));
    }

    /// The only way in which a node's record changes, so that all that derives from it follows.
    fn replace_node(&mut self, id: &NodeId, new: Option<Node>) {
        let old = self.world.nodes.get(id);
        if old == new.as_ref() {
            return;
        }
        if let Some(old) = old {
            self.register.remove(old);
            old.key.and_then(|key| self.world.seen.by_key.remove(&key));
        }
        self.world.seen.index(old, new.as_ref());
        self.stirred.insert(id.clone());
        let pools = self.renderer.observe(id, new.as_ref());
        let inputs = |node: &Node| (node.revision, node.is_managed(), node.build.clone());
        if !pools.is_empty() || old.map(inputs) != new.as_ref().map(inputs) {
            self.stale.insert(id.clone());
        }
        for pool in pools {
            self.stale.extend(self.readers.remove(&pool).unwrap_or_default());
        }
        match new {
            Some(node) => {
                self.register.add(&node);
                self.world.seen.by_key.extend(node.key.map(|key| (key, id.clone())));
                self.world.nodes.insert(id.clone(), node);
            }
            None => {
                self.world.nodes.remove(id);
                self.world.withheld.remove(id);
                self.world.seen.load.remove(id);
                self.drop_exports(id);
            }
        }
    }

    fn update_node(&mut self, id: &NodeId, change: impl FnOnce(&mut Node)) {
        if let Some(mut node) = self.world.nodes.get(id).cloned() {
            change(&mut node);
            self.replace_node(id, Some(node));
        }
    }

    pub fn node_named(&self, typed: &str) -> Result<&Node, Refusal> {
        self.world
            .find_node(typed)
            .ok_or_else(|| Refusal::NotFound(format!("there is no node {typed:?}; `muster nodes` lists them")))
    }
}
