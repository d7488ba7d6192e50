//! The next step in the life of one server.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_shared::names::{Name, NodeId};
use muster_shared::text;

use super::{CALM, Step, Steps, size};
use crate::fleet::Access;
use crate::providers::cloud::{ProviderId, Server, ServerState};
use crate::world::{ConditionKind, Finding, Lifecycle, Node, Now, ServerProgress, ServerRecord, World};

/// How many listings in a row must lack the server of an order before that order counts as lost. With the usual
/// interval that is a minute and a half, and a create that is slower than that is caught as a duplicate.
const MISSES: u32 = 18;

pub struct Survey<'a> {
    world: &'a World,
    now: Now,
    listed: BTreeMap<&'a ProviderId, &'a Server>,
    /// The names of servers on their way out, which a cloud may not give twice.
    outgoing_names: BTreeSet<&'a str>,
    /// How many more orders each pool may send now.
    room: BTreeMap<&'a Name, usize>,
    most_orders: usize,
    has_failed: BTreeMap<&'a Name, bool>,
    /// The pools that are giving up a node whose server has vanished. Each gives up one at a time.
    writing_off: BTreeSet<&'a Name>,
}

impl<'a> Survey<'a> {
    pub fn new(world: &'a World, now: Now, most_orders: usize) -> Self {
        let clouds = &world.seen.clouds;
        let listed =
            clouds.watches.values().flat_map(|watch| &watch.servers).map(|server| (&server.id, server)).collect();
        let mut room = BTreeMap::new();
        for (id, server) in world.servers.iter().filter(|(_, server)| server.lifecycle == Lifecycle::Requested) {
            if clouds.servers.get(id).is_some_and(|progress| progress.calls.underway || progress.calls.error.is_some())
            {
                let room = room.entry(&server.pool).or_insert(most_orders);
                *room = room.saturating_sub(1);
            }
        }
        let going = world.servers.iter().filter(|(id, server)| {
            server.is_being_removed() || (server.is_real() && world.nodes.get(*id).is_some_and(|node| node.leaving))
        });
        let outgoing_names = going.map(|(_, server)| server.name.as_str()).collect();
        Self {
            world,
            now,
            listed,
            outgoing_names,
            room,
            most_orders,
            has_failed: BTreeMap::new(),
            writing_off: BTreeSet::new(),
        }
    }

    pub fn decide(&mut self, id: &NodeId, server: &'a ServerRecord, steps: &mut Steps) {
        let unknown = ServerProgress::default();
        let progress = self.world.seen.clouds.servers.get(id).unwrap_or(&unknown);
        let state = server.id.as_ref().and_then(|id| self.listed.get(id)).map(|listed| &listed.state);
        let is_gone = match server.id {
            // A cloud may not know its own new server for a while.
            Some(_) if !server.listed => progress.misses >= MISSES,
            Some(_) => progress.misses > 0 || state == Some(&ServerState::Deleting),
            None => !server.may_exist || progress.misses >= MISSES,
        };
        let (now, account, step) = (self.now, &server.account, |step: fn(NodeId) -> Step| move || step(id.clone()));
        match (server.lifecycle, self.world.nodes.get(id)) {
            _ if progress.calls.underway => {}
            (Lifecycle::Deleted, _) => {}
            (Lifecycle::ShuttingDown | Lifecycle::Deleting, _) if is_gone => steps.now.push(Step::Deleted(id.clone())),
            (Lifecycle::ShuttingDown, _) => {
                let deadline = if state == Some(&ServerState::Off) {
                    Duration::ZERO
                } else {
                    progress.step_began + account.shutdown_timeout
                };
                if !steps.at(deadline, now, step(Step::BeginDeleting)) && !progress.is_asked {
                    steps.call(Some(&progress.calls), account, now, step(Step::ShutDown));
                }
            }
            (Lifecycle::Deleting, _) if server.id.is_none() => {}
            (Lifecycle::Deleting, _) if progress.is_asked => {
                steps.at(
                    progress.calls.ended_at.unwrap_or_default() + account.poll_interval * CALM,
                    now,
                    step(Step::Delete),
                );
            }
            (Lifecycle::Deleting, _) => drop(steps.call(Some(&progress.calls), account, now, step(Step::Delete))),
            (_, None) => {}
            (_, Some(node)) if node.leaving => {}
            (Lifecycle::Requested, Some(node)) if is_gone && node.key.is_none() => {
                self.order(node, server, progress, steps)
            }
            (Lifecycle::Requested, _) => {}
            (Lifecycle::Failed, Some(node)) if node.is_managed() && state == Some(&ServerState::Running) => {
                steps.now.push(Step::Ready(id.clone()))
            }
            (Lifecycle::Failed, _) => {}
            (_, Some(node)) if is_gone => self.write_off(node, server, steps),
            (Lifecycle::Joining, Some(node)) if node.is_managed() => steps.now.push(Step::Ready(id.clone())),
            (Lifecycle::Provisioning | Lifecycle::Joining, Some(node)) => {
                let give_up = || Step::GiveUp(id.clone(), self.why_not_ready(node, server));
                if !steps.at(progress.step_began + account.ready_timeout, now, give_up)
                    && server.lifecycle == Lifecycle::Joining
                    && !self.world.is_unheard(id)
                {
                    self.log_in(node, server, progress, steps);
                }
            }
            (Lifecycle::Ready | Lifecycle::Draining, _) => {}
        }
    }

    fn order(&mut self, node: &'a Node, server: &'a ServerRecord, progress: &ServerProgress, steps: &mut Steps) {
        let has_failed =
            *self.has_failed.entry(&node.pool).or_insert_with(|| size::failure(self.world, &node.pool).is_some());
        let room = self.room.entry(&server.pool).or_insert(self.most_orders);
        // One that is being tried again has its place already, so that an outage is met with few calls.
        let is_retry = progress.calls.error.is_some();
        if has_failed
            || (*room == 0 && !is_retry)
            || self.world.stands_still()
            || self.outgoing_names.contains(server.name.as_str())
        {
            return;
        }
        if steps.call(Some(&progress.calls), &server.account, self.now, || Step::Order(node.id.clone())) && !is_retry {
            *room -= 1;
        }
    }

    /// An agent that still calls proves that its machine exists, whatever a token for the wrong project is shown.
    fn write_off(&mut self, node: &'a Node, server: &ServerRecord, steps: &mut Steps) {
        let is_silent = node.absence.is_some() || node.build.is_none();
        if is_silent && self.world.control.frozen_by.is_none() && self.writing_off.insert(&node.pool) {
            let last = self.world.seen.clouds.vanished_at.get(&node.pool);
            steps.at(last.map_or(Duration::ZERO, |last| *last + server.account.poll_interval * CALM), self.now, || {
                Step::Vanished(node.id.clone())
            });
        }
    }

    fn why_not_ready(&self, node: &Node, server: &ServerRecord) -> String {
        let polls = self.world.seen.clouds.listing_error(&server.account);
        let visit = access(self.world, node, server).and_then(|access| self.world.seen.visits.get(&access.machine()));
        let why = match (server.lifecycle, polls, visit.and_then(|visit| visit.trouble())) {
            (Lifecycle::Provisioning, Some(error), _) => format!("the cloud cannot be asked: {error}"),
            (Lifecycle::Provisioning, None, _) => {
                let running = server.conditions.iter().find(|condition| condition.kind == ConditionKind::Running);
                running.map_or("the cloud has not listed it", |condition| &condition.message).to_owned()
            }
            (.., Some(trouble)) => format!("over SSH: {trouble}"),
            _ => "it runs, but its agent has not called; can it reach the coordinator, over TCP and UDP?".to_owned(),
        };
        format!("not ready after {}: {why}", text::roughly(server.account.ready_timeout))
    }

    /// Where the image runs no user data.
    fn log_in(&self, node: &Node, server: &ServerRecord, progress: &ServerProgress, steps: &mut Steps) {
        let Some(mut access) = access(self.world, node, server).filter(|_| node.claim.is_none()) else { return };
        access.host_key = server.id.as_ref().and_then(|id| self.listed.get(id)?.host_key.clone());
        // cloudscale reads the host key from the guest a little after it has started, which beats trusting a first contact.
        let patience = match server.account.cloud {
            crate::fleet::cloud::Cloud::Cloudscale if access.host_key.is_none() => server.account.poll_interval * CALM,
            _ => Duration::ZERO,
        };
        match self
            .world
            .seen
            .visits
            .get(&access.machine())
            .map(|visit| (visit.underway, visit.ended_at, &visit.finding))
        {
            Some((true, ..)) => {}
            Some((_, _, Some(Finding::Free { arch, .. }))) => {
                steps.now.push(Step::Claim(node.id.clone(), access, arch.clone()))
            }
            Some((_, ended_at, _)) => {
                steps.at(ended_at + server.account.poll_interval, self.now, || Step::Inspect(access));
            }
            None => drop(steps.at(progress.step_began + patience, self.now, || Step::Inspect(access))),
        }
    }
}

/// How to log in to a server, if its pool installs agents that way.
pub fn access(world: &World, node: &Node, server: &ServerRecord) -> Option<Access> {
    let common = world.fleet()?.pools.get(&node.pool)?.cloud.as_ref()?.ssh.as_ref()?;
    // Behind a jump host, the private address is the one to use.
    let address = node
        .addresses
        .private
        .filter(|_| common.jump.is_some())
        .or(node.hosting.as_ref()?.public)
        .or(node.addresses.main())?;
    let join_address = common.join_address.clone().or(server.account.join_address.clone());
    Some(Access { host: address.to_string(), join_address, ..common.clone() })
}
