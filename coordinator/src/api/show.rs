//! Makes the API's views from the world.

use std::collections::BTreeMap;

use jiff::Timestamp;
use muster_shared::report::CheckState;

use super::clouds;
use super::views::*;
use crate::engine::Engine;
use crate::plan::claims::{Availability, Survey};
use crate::plan::standing::{self, ProblemKind, Stage};
use crate::world::{Node, Presence, Revision, World};

const MOST_IN_STATUS: usize = 20;

fn node(world: &World, node: &Node) -> NodeView {
    let (standing, presence) = (standing::standing(world, node), world.seen.presence.get(&node.id));
    let healthy = presence.is_some_and(Presence::is_healthy);
    let health_reason = presence.filter(|_| !healthy).map(|presence| {
        let problems = standing::problems(node, presence).into_iter();
        let problems = problems.filter(|p| matches!(p.kind, ProblemKind::Check | ProblemKind::Vrrp)).map(|p| p.message);
        let checks =
            presence.status.iter().flat_map(|status| &status.checks).filter(|check| check.state == CheckState::Unknown);
        let undecided = checks
            .map(|check| format!("check {}: {}", check.name, check.message.as_deref().unwrap_or("no verdict yet")));
        problems.chain(undecided).next().unwrap_or_else(|| "no report yet".to_owned())
    });
    let clock_offset = presence.map(|presence| presence.clock_offset);
    NodeView {
        id: node.id.clone(),
        name: node.name.clone(),
        pool: node.pool.clone(),
        online: presence.is_some(),
        healthy,
        converged: standing.stage == Stage::Converged,
        drained: node.upkeep.drain.is_some(),
        lifecycle: clouds::lifecycle(world, node),
        state: standing.stage,
        commit: node.build.as_ref().map(|build| build.commit.clone()),
        arch: node.build.as_ref().map(|build| build.arch.clone()),
        address: node.addresses.main(),
        transport: presence.map(|presence| presence.transport),
        revision: Some(node.revision).filter(|revision| *revision != 0),
        reason: Some(standing.reason).filter(|reason| !reason.is_empty()),
        health_reason,
        warnings: super::identity::warnings(node, clock_offset),
        twin: node.twin.clone(),
        clock_offset_seconds: clock_offset,
        certificate_expires_at: node.credential.and_then(|held| Timestamp::from_second(held.expires_at).ok()),
    }
}

pub fn nodes(world: &World) -> Vec<NodeView> {
    let mut nodes: Vec<_> = world.nodes.values().collect();
    nodes.sort_by_key(|node| (&node.pool, node.index));
    nodes.into_iter().map(|each| node(world, each)).collect()
}

pub fn node_detail(world: &World, shown: &Node) -> NodeDetail {
    let presence = world.seen.presence.get(&shown.id);
    let status = presence.and_then(|presence| presence.status.clone()).unwrap_or_default();
    let its_own = world
        .events
        .values()
        .rev()
        .filter(|event| event.node.as_ref() == Some(&shown.name) && event.at >= shown.created_at);
    let mut events: Vec<_> = its_own.take(10).cloned().collect();
    events.reverse();
    let server = world.servers.get(&shown.id);
    NodeDetail {
        node: node(world, shown),
        index: shown.index,
        zone: shown.zone().cloned(),
        provider_id: server.and_then(|server| server.id.clone()),
        region: server.and_then(|server| server.region.clone()),
        conditions: server.map(|server| server.conditions.clone()).unwrap_or_default(),
        machine: shown.claim.as_ref().map(|claim| claim.access.machine()),
        created_at: shown.created_at,
        version: shown.build.as_ref().map(|build| build.version.clone()),
        remote: presence.map(|presence| {
            std::net::SocketAddr::new(presence.remote.ip().to_canonical(), presence.remote.port()).to_string()
        }),
        coordinator: presence.and_then(|presence| Some(presence.coordinator.as_deref()?.to_owned())),
        paused_until: status.paused_until.and_then(|until| {
            Timestamp::from_second(i64::try_from(until).ok()?.checked_sub(presence?.clock_offset)?).ok()
        }),
        facts: shown.facts.clone(),
        sample: presence.and_then(|presence| presence.sample.clone()),
        resources: status.resources,
        checks: status.checks,
        vrrp: status.vrrp,
        events,
    }
}

fn count<'a>(nodes: impl IntoIterator<Item = &'a NodeView>) -> Counts {
    nodes.into_iter().fold(Counts::default(), |counts, node| Counts {
        total: counts.total + 1,
        online: counts.online + usize::from(node.online),
        healthy: counts.healthy + usize::from(node.healthy),
        converged: counts.converged + usize::from(node.converged),
    })
}

fn attention(mut nodes: Vec<NodeView>) -> Vec<NodeView> {
    nodes.retain(|node| !node.converged || !node.healthy || node.drained || !node.warnings.is_empty());
    nodes.sort_by_key(|node| node.state);
    nodes
}

pub fn status(engine: &Engine, coordinator: CoordinatorView) -> StatusView {
    let (world, survey) = (&engine.world, Survey::new(&engine.world));
    let nodes = nodes(world);
    let shortages = world
        .fleet()
        .into_iter()
        .flat_map(|fleet| fleet.racks())
        .filter_map(|(pool, rack)| survey.shortage(pool, rack));
    let vips = super::vips::problems(world);
    let store = world
        .seen
        .store_trouble
        .iter()
        .map(|cause| format!("the store cannot be written, so changes are refused and rollouts wait: {cause}"));
    StatusView {
        coordinator,
        coordinators: Vec::new(),
        fleet: world.fleet().map(|fleet| fleet.name.clone()),
        agent_commit: world.goal().map(|(goal, _)| goal.agent.commit.clone()),
        frozen_by: world.control.frozen_by.clone(),
        rollout: world.latest().and_then(|(latest, _)| rollout(engine, latest)),
        nodes: count(&nodes),
        attention: attention(nodes).into_iter().take(MOST_IN_STATUS).collect(),
        problems: store
            .chain(crate::plan::recovery::problems(world))
            .chain(shortages)
            .chain(releases_underway(world, None).filter_map(Result::err))
            .chain(vips)
            .chain(super::identity::clock_problem(world))
            .chain(engine.export_problems())
            .chain(engine.webhook_problems())
            .chain(clouds::problems(world))
            .collect(),
    }
}

/// The machines that are being released, or why they cannot be. With a revision: only those that it released.
fn releases_underway(world: &World, revision: Option<u64>) -> impl Iterator<Item = Result<String, String>> {
    world.machines.iter().filter_map(move |(machine, record)| {
        let cleanup = record.cleanup.as_ref().filter(|cleanup| revision.is_none() || cleanup.revision == revision)?;
        Some(match world.seen.visits.get(machine).and_then(|visit| visit.trouble()) {
            Some(why) => Err(format!("{} has left, but its machine {machine} cannot be released: {why}; if it is gone for good, `muster node forget {machine}`", cleanup.name)),
            None => Ok(format!("releasing {machine}")),
        })
    })
}

pub fn pools(world: &World) -> Vec<PoolView> {
    let (nodes, survey) = (nodes(world), Survey::new(world));
    let machine = |listed: &crate::fleet::Machine| {
        let address = listed.access.machine();
        let (state, node, reason) = match survey.availability(&address) {
            Availability::Claimed(node) => (MachineState::Claimed, Some(node), None),
            Availability::Releasing => (MachineState::Releasing, None, None),
            Availability::Unseen | Availability::Free { .. } => (MachineState::Unclaimed, None, None),
            Availability::Unavailable(why) => (MachineState::Unavailable, None, Some(why)),
        };
        let (lifecycle, zone) = (node.and_then(|node| clouds::lifecycle(world, node)), listed.zone.clone());
        MachineView { address, state, lifecycle, zone, node: node.map(|node| node.name.clone()), reason }
    };
    let pools = world.fleet().into_iter().flat_map(|fleet| &fleet.pools);
    pools
        .map(|(name, pool)| PoolView {
            name: name.clone(),
            provider: pool
                .rack
                .as_ref()
                .map(|rack| &rack.provider)
                .or(pool.cloud.as_ref().map(|cloud| &cloud.account.name))
                .cloned(),
            size: pool.size(),
            enforce: pool.enforce,
            nodes: count(nodes.iter().filter(|node| node.pool == *name)),
            machines: pool
                .rack
                .iter()
                .flat_map(|rack| &rack.machines)
                .map(machine)
                .chain(pool.cloud.iter().flat_map(|cloud| clouds::machines(world, name, cloud)))
                .collect(),
            reason: pool
                .rack
                .as_ref()
                .and_then(|rack| survey.shortage(name, rack))
                .or_else(|| clouds::stoppage(world, name)),
        })
        .collect()
}

pub fn rollout(engine: &Engine, revision: &Revision) -> Option<RolloutView> {
    let world = &engine.world;
    let rollout = world.rollouts.get(&revision.number)?;
    let is_latest = world.latest().is_some_and(|(latest, _)| latest.number == revision.number);
    let members = world.transit.wave.iter().filter(|_| is_latest).flat_map(|wave| wave.members.keys());
    let mut in_flight: Vec<_> = members.filter_map(|id| Some(world.nodes.get(id)?.name.clone())).collect();
    in_flight.sort();
    let returning = world.nodes.values().filter(|node| is_latest && node.revision > world.goal_of(node));
    Some(RolloutView {
        revision: revision.number,
        state: rollout.state,
        summary: revision.summary.clone(),
        author: revision.author.clone(),
        agent_commit: revision.agent.commit.clone(),
        created_at: revision.created_at,
        ended_at: rollout.ended_at,
        reason: rollout.message.clone(),
        waves: rollout.waves_begun,
        recent_waves: world.recent_waves(revision.number),
        nodes: world.nodes.values().filter(|node| node.revision == revision.number).count(),
        in_flight,
        returning: returning.count(),
        unrecovered: rollout.unrecovered.iter().map(|(node, why)| format!("{node}: {why}")).collect(),
        untried: rollout.untried,
        waiting_for: engine.wait.as_ref().filter(|_| is_latest).map(ToString::to_string),
    })
}

pub fn progress(engine: &Engine, revision: &Revision, version: u64, all: bool) -> Option<Progress> {
    let (world, survey) = (&engine.world, Survey::new(&engine.world));
    let (mut machine_work, mut machine_failures) = (Vec::new(), Vec::new());
    for (pool, rack) in
        world.fleet().into_iter().flat_map(|fleet| fleet.racks()).filter(|(_, rack)| survey.lack(rack) > 0)
    {
        match survey.shortage(pool, rack) {
            Some(shortage) => machine_failures.push(shortage),
            None if world.control.frozen_by.is_some() => machine_work.push(crate::plan::wait::Wait::Frozen.to_string()),
            None => machine_work.push(format!("claiming {} for pool {pool}", survey.lack(rack))),
        }
    }
    for release in releases_underway(world, Some(world.control.pools_from)).chain(clouds::work(world)) {
        release.map_or_else(|why| machine_failures.push(why), |work| machine_work.push(work));
    }
    let nodes = nodes(world);
    let counts = count(&nodes);
    let mut states = BTreeMap::new();
    nodes.iter().for_each(|node| *states.entry(node.state).or_default() += 1);
    let mut attention = attention(nodes);
    if !all {
        attention.dedup_by_key(|node| node.state);
    }
    Some(Progress {
        version,
        rollout: rollout(engine, revision)?,
        nodes: counts,
        machine_work,
        machine_failures,
        states,
        attention,
    })
}
