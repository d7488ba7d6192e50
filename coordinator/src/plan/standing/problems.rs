//! What a connected node's reports say: what is wrong on it, and what it is still doing.

use std::time::Duration;

use muster_shared::report::{CheckState, ResourceState, VrrpState};

use crate::world::{Node, Now, Presence, World};

/// The key of problems with the agent's own upgrade.
pub const AGENT: &str = "agent";

/// The key of a problem with the desired state as a whole.
pub const NODE: &str = "node";

#[derive(Debug, Clone, PartialEq)]
pub struct Problem {
    /// The same from one report to the next: a resource's key, `check:NAME`, `vrrp:NAME`, `agent` or `node`.
    pub key: String,
    pub kind: ProblemKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProblemKind {
    /// Something was tried on the node, and failed.
    Failure,
    /// Something could not be tried, so the node is as it was.
    Gap,
    Check,
    Vrrp,
}

/// What is wrong in the node's last status, whichever desired state that was about.
pub fn problems(node: &Node, presence: &Presence) -> Vec<Problem> {
    let mut problems: Vec<_> = agent_problem(node, presence).into_iter().collect();
    let Some(status) = &presence.status else { return problems };
    let mut add = |key: String, kind, message: String| problems.push(Problem { key, kind, message });
    if let Some(failure) = &status.failure {
        add(NODE.to_owned(), ProblemKind::Failure, failure.clone());
    }
    for resource in &status.resources {
        let (kind, what) = match resource.state {
            ResourceState::Failed => (ProblemKind::Failure, "failed"),
            ResourceState::Reverted => (ProblemKind::Failure, "was reverted"),
            ResourceState::Held => (ProblemKind::Gap, "cannot be rendered"),
            ResourceState::Unsupported => (ProblemKind::Gap, "is unsupported by this agent"),
            ResourceState::Converged | ResourceState::Pending | ResourceState::Differs => continue,
        };
        add(resource.key.clone(), kind, because(format!("{} {what}", resource.key), resource.message.as_ref()));
    }
    for check in status.checks.iter().filter(|check| check.state == CheckState::Failing) {
        let message = because(format!("check {} fails", check.name), check.message.as_ref());
        add(format!("check:{}", check.name), ProblemKind::Check, message);
    }
    for vrrp in &status.vrrp {
        let message = match (vrrp.state, &vrrp.problem) {
            (VrrpState::Fault | VrrpState::Stopped, why) => {
                because(format!("VRRP instance {} is in state {}", vrrp.instance, vrrp.state), why.as_ref())
            }
            (_, Some(problem)) => format!("VRRP instance {}: {problem}", vrrp.instance),
            _ => continue,
        };
        add(format!("vrrp:{}", vrrp.instance), ProblemKind::Vrrp, message);
    }
    problems
}

fn because(what: String, why: Option<&String>) -> String {
    why.map_or(what.clone(), |why| format!("{what}: {why}"))
}

pub fn agent_problem(node: &Node, presence: &Presence) -> Option<Problem> {
    let (wanted, build) = (presence.expected.as_ref()?.agent.as_ref()?, node.build.as_ref()?);
    if wanted.is_met_by(&build.commit, build.binary) {
        return None;
    }
    let commit = wanted.commit.short();
    let (kind, message) = match (wanted.binary, &presence.upgrade.failed) {
        (None, _) => {
            let stays = build.commit.short();
            let message = format!("no agent binary of commit {commit} for {}, so it stays on {stays}", wanted.arch);
            (ProblemKind::Gap, format!("{message}; `muster release add` registers one"))
        }
        (Some(binary), Some(failed)) if (failed.binary, failed.asked_in) == (binary.hash, wanted.asked_in) => {
            (ProblemKind::Failure, format!("agent {commit} failed and was rolled back: {}", failed.cause))
        }
        _ => return None,
    };
    Some(Problem { key: AGENT.to_owned(), kind, message })
}

/// What a connected node is still doing about the state that it is meant to have.
pub fn activity(node: &Node, presence: &Presence) -> Option<String> {
    let (Some(status), Some(build)) = (&presence.status, &node.build) else {
        return Some("waiting for its first report".to_owned());
    };
    let Some(expected) = &presence.expected else { return Some("waiting for its desired state".to_owned()) };
    if presence.verdict().is_none() {
        return Some(status.busy.clone().unwrap_or_else(|| "taking its desired state".to_owned()));
    }
    let upgrade = &presence.upgrade;
    if upgrade.on_trial {
        return Some(format!("agent {} is on trial", build.commit.short()));
    }
    if presence.is_paused() {
        return None;
    }
    let unmet = expected.agent.as_ref().filter(|wanted| !wanted.is_met_by(&build.commit, build.binary));
    if let Some(wanted) = unmet.filter(|_| agent_problem(node, presence).is_none()) {
        return Some(because(
            format!("upgrading to {}", wanted.commit.short()),
            upgrade.obstacle.as_ref().or(upgrade.busy.as_ref()),
        ));
    }
    let pending = status.resources.iter().find(|resource| resource.state == ResourceState::Pending)?;
    Some(because(format!("{} is pending", pending.key), pending.message.as_ref()))
}

/// Its [`activity`], for no longer than `limit`: a node that is stuck must not keep others waiting for ever.
pub fn recent_activity(world: &World, node: &Node, limit: Duration, now: Now) -> Option<String> {
    let presence = world.seen.presence.get(&node.id)?;
    let on_its_way = presence.expected.is_some() || presence.status.is_none();
    activity(node, presence).filter(|_| on_its_way && now.up < presence.stirred_at + limit)
}
