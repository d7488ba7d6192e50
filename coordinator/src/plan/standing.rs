//! How a node stands, and why: the one account that tables, progress bars, JSON and rollouts all use.

mod problems;

use muster_shared::report::{ResourceState, VrrpState, VrrpStatus};
use muster_shared::text;
use serde::{Deserialize, Serialize};

pub use self::problems::{AGENT, NODE, Problem, ProblemKind, activity, agent_problem, problems, recent_activity};
use super::{claims, cloud};
use crate::world::{Lifecycle, Node, Presence, World};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "NodeState")]
pub enum Stage {
    Failed,
    Offline,
    /// The coordinator has just started, and the node has not called yet.
    Unknown,
    Unapproved,
    /// It may have something newer than a restored record says, and is sent nothing before an apply.
    Ahead,
    Paused,
    /// Its pool only reports, and it is not as wanted.
    Differs,
    /// It will get further by itself.
    Working,
    /// A rollout has yet to reach it.
    Queued,
    Converged,
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Standing {
    pub stage: Stage,
    /// Empty only when it has converged.
    pub reason: String,
}

pub fn standing(world: &World, node: &Node) -> Standing {
    let (stage, reason) = match world.seen.presence.get(&node.id) {
        _ if let Some(standing) = super::recovery::standing(world, node) => standing,
        _ if !node.approved => (Stage::Unapproved, format!("waiting for `muster node approve {}`", node.name)),
        _ if let Some(standing) = without_ready_server(world, node) => standing,
        Some(presence) => connected(world, node, presence),
        None => disconnected(world, node),
    };
    Standing { stage, reason }
}

fn without_ready_server(world: &World, node: &Node) -> Option<(Stage, String)> {
    let server = world.servers.get(&node.id).filter(|server| server.lifecycle != Lifecycle::Ready)?;
    let why = server.hindrance().unwrap_or_default();
    let polls = world.seen.clouds.listing_error(&server.account);
    Some(match (server.lifecycle, polls) {
        _ if node.leaving => (Stage::Working, format!("leaving pool {}", node.pool)),
        (Lifecycle::Failed, _) => (Stage::Failed, why.to_owned()),
        (Lifecycle::Requested, _)
            if !server.may_exist
                && let Some((other, _)) = cloud::size::failure(world, &node.pool) =>
        {
            (Stage::Failed, format!("not ordered, because {other} failed"))
        }
        (lifecycle, Some(error)) => (Stage::Working, format!("{lifecycle}: {why}; the cloud cannot be asked: {error}")),
        (lifecycle, None) => (Stage::Working, format!("{lifecycle}: {why}")),
    })
}

fn disconnected(world: &World, node: &Node) -> (Stage, String) {
    let visit = node.claim.as_ref().and_then(|claim| world.seen.visits.get(&claim.access.machine()));
    let trouble = visit.and_then(|visit| visit.trouble());
    match (&node.absence, trouble) {
        (Some(_), _) if node.upkeep.is_rebooting() => (Stage::Working, "rebooting".to_owned()),
        (None, Some(trouble)) => (Stage::Failed, format!("cannot install the agent: {trouble}")),
        (None, None) if node.claim.as_ref().is_some_and(|claim| !claim.installed) => {
            (Stage::Working, "installing the agent".to_owned())
        }
        (None, None) if node.build.is_none() => (Stage::Working, "waiting for its first report".to_owned()),
        (None, None) if world.seen.lost_at.contains_key(&node.id) => {
            (Stage::Unknown, "not heard from since its coordinator was lost".to_owned())
        }
        (None, None) => (Stage::Unknown, "not heard from since the coordinator started".to_owned()),
        (Some(absence), _) => {
            let mut reason =
                format!("offline since {}: {}", absence.since.strftime("%Y-%m-%d %H:%M:%S UTC"), absence.why);
            if let Some(trouble) = trouble {
                reason += &format!("; over SSH: {trouble}");
            } else if node.claim.is_some() && claims::much_is_disconnected(world) {
                reason += "; no agent is reinstalled while much of the fleet is disconnected";
            }
            (Stage::Offline, reason)
        }
    }
}

fn connected(world: &World, node: &Node, presence: &Presence) -> (Stage, String) {
    let goal = world.goal_of(node);
    let behind = node.revision != goal;
    if node.leaving {
        let wait = world.seen.kept.get(&node.id).map_or(String::new(), |wait| format!(": {wait}"));
        return (Stage::Working, format!("leaving pool {}{wait}", node.pool));
    }
    if let Some(wait) = &presence.queued {
        return (Stage::Working, format!("waiting its turn: {wait}"));
    }
    if let Some(activity) = activity(node, presence).filter(|_| presence.expected.is_some() || !behind) {
        return (Stage::Working, activity);
    }
    let problems = problems(node, presence);
    let failures: Vec<_> =
        problems.iter().filter(|p| matches!(p.kind, ProblemKind::Failure | ProblemKind::Gap)).collect();
    let resources = presence.status.iter().flat_map(|status| &status.resources);
    let differing: Vec<_> = resources.filter(|r| r.state == ResourceState::Differs).map(|r| r.key.as_str()).collect();
    let outdated = presence.expected.as_ref().and_then(|expected| expected.agent.as_ref()).zip(node.build.as_ref());
    let outdated = outdated.is_some_and(|(wanted, build)| !wanted.is_met_by(&build.commit, build.binary));
    let setback = [world.latest(), world.goal()].into_iter().flatten();
    let setback =
        setback.filter_map(|(revision, rollout)| Some((revision.number, rollout.setbacks.get(&node.id)?))).next();

    if presence.is_paused() && (behind || outdated || !differing.is_empty() || !failures.is_empty()) {
        (Stage::Paused, "paused on the node; `muster-agent resume` there lets it go on".to_owned())
    } else if let Some((revision, setback)) = setback {
        (Stage::Failed, format!("revision {revision} failed here: {setback}"))
    } else if let [first, others @ ..] = &failures[..] {
        let more = if others.is_empty() { String::new() } else { format!(" (and {} more)", others.len()) };
        (Stage::Failed, format!("{}{more}", first.message))
    } else if let Some(hold) = world.seen.holds.values().find(|hold| !behind && hold.nodes.contains(&node.id)) {
        (if hold.failed { Stage::Failed } else { Stage::Working }, hold.reason.clone())
    } else if behind {
        (Stage::Queued, format!("on revision {}, waiting for its wave to revision {goal}", node.revision))
    } else if let Some(failure) = world.seen.peer_failures.get(&node.id) {
        (Stage::Failed, failure.clone())
    } else if let Some(wait) = world.seen.peer_waits.get(&node.id).filter(|_| !node.reports_only) {
        (Stage::Working, wait.clone())
    } else if let Some(wait) =
        world.seen.upkeep_waits.get(&node.id).filter(|_| cloud::size::failure(world, &node.pool).is_none())
    {
        (Stage::Working, wait.clone())
    } else if !differing.is_empty() {
        (Stage::Differs, format!("reports only, and differs in {}", text::clip(&differing.join(", "), 300)))
    } else {
        (Stage::Converged, String::new())
    }
}

/// The VRRP instances that the node holds, or may hold for all that is known.
pub fn held<'a>(world: &'a World, node: &Node) -> impl Iterator<Item = &'a VrrpStatus> + use<'a> {
    let real = node.facts.as_ref().is_some_and(|facts| !facts.confined);
    let status = world.seen.presence.get(&node.id).and_then(|presence| presence.status.as_ref());
    let instances = status.into_iter().flat_map(|status| &status.vrrp);
    instances.filter(move |vrrp| vrrp.state == VrrpState::Master || (real && vrrp.state == VrrpState::Unknown))
}

/// Nodes that hold fewer VIPs go first.
pub fn holdings(world: &World, node: &Node) -> usize {
    held(world, node).count()
}
