//! The one mechanism that moves nodes between revisions, for config and agents, forwards and back.
//!
//! At most one wave is underway. This file judges it; [`super::wave`] picks the next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_shared::names::NodeId;
use muster_shared::report::CheckState;
use muster_shared::text;

use super::change::Change;
use super::standing::{self, ProblemKind};
use super::wait::Wait;
use super::wave;
use crate::world::{Node, Now, Presence, RolloutState, START_GRACE, Traveller, Wave, World};

/// keepalived passes through its fault state when it starts or reloads.
const VRRP_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    Idle,
    /// Decide again when something is reported, or at the given time.
    Wait(Wait, Option<Duration>),
    /// Their goal would change nothing on these machines, so they need no wave.
    Relabel(Vec<NodeId>),
    Begin(Wave),
    Soak,
    /// The wave is over. These members show that the change is good.
    Pass(BTreeSet<NodeId>),
    Fail {
        node: NodeId,
        why: String,
        blames_release: bool,
    },
    /// No node that could take the revision is left.
    Finish,
}

/// `changes` has an entry for each managed node that is not on its goal.
pub fn decide(world: &World, changes: &BTreeMap<NodeId, Change>, now: Now) -> Decision {
    match &world.transit.wave {
        Some(wave) => judge(world, wave, now),
        None => wave::next(world, changes, now),
    }
}

/// The revision to which a node returns from `failed`: the last one at or before `from` that went out whole.
pub fn back_to(world: &World, from: u64, failed: u64) -> u64 {
    let mut earlier = world.rollouts.range(..=from.min(failed.saturating_sub(1))).rev();
    earlier.find(|(_, rollout)| rollout.state == RolloutState::Done).map_or(from, |(number, _)| *number)
}

enum Verdict {
    /// With the time at which it becomes a failure, if it lasts.
    Underway(String, Duration),
    Failed {
        why: String,
        blames_release: bool,
    },
    Arrived {
        proves: bool,
    },
}

fn judge(world: &World, wave: &Wave, now: Now) -> Decision {
    let rollout = world.rollouts.get(&wave.revision);
    let is_current = !wave.back && world.goal().is_some_and(|(goal, _)| goal.number == wave.revision);
    let mut proof = BTreeSet::new();
    let mut underway: Option<(Wait, Duration)> = None;
    let mut soak_ends = None;

    for (id, traveller) in &wave.members {
        let Some(node) = world.nodes.get(id) else { continue };
        let presence = world.seen.presence.get(id);
        let verdict = match presence {
            Some(presence) => judge_connected(world, node, presence, traveller, wave.back, now),
            None => judge_silent(world, node, traveller, now),
        };
        match verdict {
            // There is nowhere further back to go. The node's standing says what is wrong with it.
            Verdict::Failed { .. } if wave.back => {}
            Verdict::Failed { why, blames_release } => return Decision::Fail { node: id.clone(), why, blames_release },
            Verdict::Underway(activity, deadline) => {
                if underway.as_ref().is_none_or(|(_, earliest)| deadline < *earliest) {
                    underway = Some((Wait::Node { node: node.name.clone(), activity }, deadline));
                }
            }
            Verdict::Arrived { proves } => {
                proof.extend(proves.then(|| id.clone()));
                if is_current && !traveller.soak.is_zero() && rollout.is_some_and(|rollout| !rollout.at_once) {
                    // An agent that restarts in its soak has not stayed healthy, and begins it anew.
                    let began =
                        world.seen.soak_began.unwrap_or(now.up).max(presence.map_or(now.up, |p| p.connected_at));
                    soak_ends = soak_ends.max(Some(began + traveller.soak));
                }
            }
        }
    }
    match (underway, soak_ends) {
        (Some((wait, deadline)), _) => Decision::Wait(wait, Some(deadline)),
        (None, Some(_)) if world.seen.soak_began.is_none() => Decision::Soak,
        (None, Some(end)) if now.up < end => {
            let wait = Wait::Soak { wave: rollout.map_or(0, |rollout| rollout.waves_begun), left: end - now.up };
            // Each second, so that the countdown moves.
            Decision::Wait(wait, Some(end.min(now.up + Duration::from_secs(1))))
        }
        _ => Decision::Pass(proof),
    }
}

fn judge_silent(world: &World, node: &Node, traveller: &Traveller, now: Now) -> Verdict {
    let deadline = world.seen.lost_at.get(&node.id).copied().unwrap_or(START_GRACE) + traveller.patience;
    let why = node.absence.as_ref().map_or("not heard from since the coordinator started", |absence| &absence.why);
    if now.up < deadline {
        Verdict::Underway(format!("waiting for it to reconnect ({why})"), deadline)
    } else {
        Verdict::Failed { why: format!("it went silent after it was given the change ({why})"), blames_release: false }
    }
}

fn judge_connected(
    world: &World,
    node: &Node,
    presence: &Presence,
    traveller: &Traveller,
    back: bool,
    now: Now,
) -> Verdict {
    // A failed release is reported apart from the status, and counts whatever else the agent is busy with.
    let problems = match presence.verdict() {
        Some(_) => standing::problems(node, presence),
        None => standing::agent_problem(node, presence).into_iter().collect(),
    };
    let new = || problems.iter().filter(|problem| !back && !traveller.excused.contains(&problem.key));
    if let Some(problem) = new().find(|problem| matches!(problem.kind, ProblemKind::Failure | ProblemKind::Check)) {
        return Verdict::Failed { why: problem.message.clone(), blames_release: problem.key == standing::AGENT };
    }
    if let Some(problem) = new().find(|problem| problem.kind == ProblemKind::Vrrp) {
        return until(presence.vrrp_changed_at + VRRP_GRACE, now, problem.message.clone(), problem.message.clone());
    }
    let checks = presence.status.iter().flat_map(|status| &status.checks);
    let undecided = checks.filter(|check| check.state == CheckState::Unknown && check.message.is_none());
    let undecided = undecided.map(|check| format!("check {} has no verdict yet", check.name)).next();
    if let Some(activity) = standing::activity(node, presence).or(undecided) {
        let deadline = world.seen.wave_began + traveller.timeout + traveller.soak;
        let why = format!("it did not converge within {}: {activity}", text::roughly(traveller.timeout));
        return until(deadline, now, activity, why);
    }
    Verdict::Arrived {
        proves: !presence.is_paused() && problems.iter().all(|problem| traveller.unrelated.contains(&problem.key)),
    }
}

fn until(deadline: Duration, now: Now, activity: String, why: String) -> Verdict {
    if now.up < deadline {
        Verdict::Underway(activity, deadline)
    } else {
        Verdict::Failed { why, blames_release: false }
    }
}
