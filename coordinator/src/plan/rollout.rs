//! The one mechanism that moves nodes between revisions, for config and agents, forwards and back.
//!
//! At most one wave is underway. This file judges it; [`super::wave`] picks the next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_shared::names::NodeId;
use muster_shared::report::CheckState;
use muster_shared::text;

use super::change::Change;
use super::standing::{self, Problem, ProblemKind};
use super::upkeep::drain;
use super::vrrp::Peers;
use super::wait::Wait;
use super::wave;
use crate::world::{Node, Now, Presence, RolloutState, START_GRACE, STRANDED_GRACE, Traveller, Wave, World};

/// keepalived passes through its fault state when it starts or reloads.
const VRRP_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    Idle,
    /// Decide again when something is reported, or at the given time.
    Wait(Wait, Option<Duration>),
    /// Their goal would change nothing on these machines, so they need no wave.
    Relabel(Vec<NodeId>),
    /// These nodes are next, once they are drained.
    Board(Wave),
    /// They are not, after all.
    Disband,
    Begin(Wave),
    Soak,
    /// The wave is over. These members show that the change is good.
    Pass(BTreeSet<NodeId>),
    /// A wave that went back is over. These members did not recover.
    Returned(BTreeMap<NodeId, String>),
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
    if let Some(wait) = super::recovery::wait(world) {
        return Decision::Wait(wait, None);
    }
    let doubt = match review_passed(world, now) {
        Some(failure @ Decision::Fail { .. }) => return failure,
        doubt => doubt,
    };
    match &world.transit.wave {
        Some(wave) => judge(world, wave, now),
        None => doubt.unwrap_or_else(|| match &world.transit.boarding {
            Some(wave) => board(world, wave, changes, now),
            None => wave::next(world, changes, now),
        }),
    }
}

fn board(world: &World, wave: &Wave, changes: &BTreeMap<NodeId, Change>, now: Now) -> Decision {
    let may_begin = world.goal().is_some_and(|(goal, rollout)| {
        let is_held = rollout.state == RolloutState::Paused || world.control.frozen_by.is_some();
        goal.number == wave.revision && (wave.back || !is_held)
    });
    let peers = Peers::new(world);
    let mut waiting = None;
    for (id, traveller) in &wave.members {
        let node = world.nodes.get(id).filter(|node| may_begin && !node.leaving && changes.contains_key(id));
        let Some(node) = node.filter(|_| world.seen.presence.get(id).is_some_and(|presence| !presence.is_paused()))
        else {
            return Decision::Disband;
        };
        let progress = if traveller.drains { drain::progress(world, node, now) } else { drain::Progress::default() };
        let draining = progress
            .waiting_for
            .map(|what| Wait::Node { node: node.name.clone(), activity: format!("draining: {what}") });
        // A backup may have failed while the node was drained.
        let is_hurried = world.rollouts.get(&wave.revision).is_some_and(|rollout| rollout.is_hurried());
        if draining.is_none() && traveller.drains && !is_hurried && peers.missing_backup(node, |_| true).is_some() {
            return Decision::Disband;
        }
        waiting = waiting.or(draining).or_else(|| peers.turn(node, |_| false, now));
    }
    waiting.map_or_else(
        || Decision::Begin(wave.clone()),
        |wait| Decision::Wait(wait, Some(now.up + Duration::from_secs(1))),
    )
}

/// A fault that is slower than the soak shows in the earlier waves. In a large fleet something is always failing by
/// itself, so it takes more than a tenth of their nodes, or a failed release, to stop a rollout.
fn review_passed(world: &World, now: Now) -> Option<Decision> {
    let (mut failures, mut doubts) = (Vec::new(), Vec::new());
    for (id, traveller) in &world.transit.passed {
        let Some(node) = world.nodes.get(id) else { continue };
        match judge_passed(world, node, traveller, now) {
            Some(Verdict::Failed { why, blames_release: true }) => {
                return Some(Decision::Fail { node: id.clone(), why, blames_release: true });
            }
            Some(Verdict::Failed { why, .. }) => failures.push((id, why)),
            Some(Verdict::Underway(activity, deadline)) => doubts.push((node, activity, deadline)),
            Some(Verdict::Arrived { .. }) | None => {}
        }
    }
    let tolerated = world.transit.passed.len() / 10;
    if failures.len() > tolerated {
        return failures.into_iter().next().map(|(id, why)| Decision::Fail {
            node: id.clone(),
            why,
            blames_release: false,
        });
    }
    let (node, activity, deadline) = doubts.into_iter().nth(tolerated - failures.len())?;
    Some(Decision::Wait(Wait::Node { node: node.name.clone(), activity }, Some(deadline)))
}

/// `None` if nothing speaks against the change.
pub(super) fn judge_passed(world: &World, node: &Node, traveller: &Traveller, now: Now) -> Option<Verdict> {
    let Some(presence) = world.seen.presence.get(&node.id) else {
        return Some(judge_silent(world, node, traveller, now));
    };
    let deadline = presence.connected_at + traveller.patience;
    let is_untold = presence.status.is_none() && now.up < deadline;
    new_problem(node, presence, traveller, now)
        .or_else(|| is_untold.then(|| Verdict::Underway("waiting for its first report".to_owned(), deadline)))
}

pub(super) enum Verdict {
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
    let mut unrecovered = BTreeMap::new();
    let is_overtaken = is_overtaken(world, wave);

    for (id, traveller) in &wave.members {
        let Some(node) = world.nodes.get(id) else { continue };
        let presence = world.seen.presence.get(id);
        match judge_member(world, node, traveller, wave.back, now) {
            // The next revision may be the cure for what keeps this node busy, so it does not wait for long.
            Verdict::Underway(..)
                if is_overtaken
                    && presence.is_some()
                    && (!wave.back || now.up >= world.seen.wave_began + wave::SETTLING) => {}
            Verdict::Failed { why, .. } if wave.back => drop(unrecovered.insert(id.clone(), why)),
            Verdict::Failed { why, blames_release } => return Decision::Fail { node: id.clone(), why, blames_release },
            Verdict::Underway(activity, deadline) => {
                let deadline = if is_overtaken { deadline.min(now.up + Duration::from_secs(1)) } else { deadline };
                if underway.as_ref().is_none_or(|(_, earliest)| deadline < *earliest) {
                    underway = Some((Wait::Node { node: node.name.clone(), activity }, deadline));
                }
            }
            Verdict::Arrived { proves } => {
                proof.extend(proves.then(|| id.clone()));
                if is_current && !traveller.soak.is_zero() && rollout.is_some_and(|rollout| !rollout.is_hurried()) {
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
        _ if wave.back => Decision::Returned(unrecovered),
        _ => Decision::Pass(proof),
    }
}

/// Whether a later revision is waiting for this wave to end.
pub(super) fn is_overtaken(world: &World, wave: &Wave) -> bool {
    world.goal().is_some_and(|(goal, rollout)| goal.number > wave.revision && rollout.state.is_open())
}

pub(super) fn judge_member(world: &World, node: &Node, traveller: &Traveller, back: bool, now: Now) -> Verdict {
    match world.seen.presence.get(&node.id) {
        Some(presence) => judge_connected(world, node, presence, traveller, back, now),
        None => judge_silent(world, node, traveller, now),
    }
}

fn judge_silent(world: &World, node: &Node, traveller: &Traveller, now: Now) -> Verdict {
    let (expected, cause) = match world.seen.lost_at.get(&node.id) {
        None => (START_GRACE, "not heard from since the coordinator started"),
        Some(lost_at) if node.absence.is_none() => (*lost_at + STRANDED_GRACE, "its coordinator was lost"),
        // A node cannot always tell the end of its own link from that of all, and then it waits as for a crowd.
        Some(lost_at) => (*lost_at + world.seen.spread, ""),
    };
    let (deadline, why) = (expected + traveller.patience, node.absence.as_ref().map_or(cause, |absence| &absence.why));
    if now.up < deadline {
        Verdict::Underway(format!("waiting for it to reconnect ({why})"), deadline)
    } else {
        Verdict::Failed { why: format!("it went silent after it was given the change ({why})"), blames_release: false }
    }
}

/// What has gone wrong since the node was given the change.
fn new_problem(node: &Node, presence: &Presence, traveller: &Traveller, now: Now) -> Option<Verdict> {
    // A failed release is reported apart from the status, and counts whatever else the agent is busy with.
    let mut problems = match presence.verdict() {
        Some(_) => standing::problems(node, presence),
        None => standing::agent_problem(node, presence).into_iter().collect(),
    };
    problems.retain(|problem| problem.kind != ProblemKind::Gap && !traveller.excused.contains(&problem.key));
    let Problem { key, kind, message } = problems.into_iter().next()?;
    Some(match kind {
        ProblemKind::Vrrp => until(presence.vrrp_changed_at + VRRP_GRACE, now, message.clone(), message),
        _ => Verdict::Failed { why: message, blames_release: key == standing::AGENT },
    })
}

fn judge_connected(
    world: &World,
    node: &Node,
    presence: &Presence,
    traveller: &Traveller,
    back: bool,
    now: Now,
) -> Verdict {
    if let Some(verdict) = new_problem(node, presence, traveller, now).filter(|_| !back) {
        return verdict;
    }
    let checks = presence.status.iter().flat_map(|status| &status.checks);
    let undecided = checks.filter(|check| check.state == CheckState::Unknown && check.message.is_none());
    let undecided = undecided.map(|check| format!("check {} has no verdict yet", check.name)).next();
    if let Some(activity) = standing::activity(node, presence).or(undecided) {
        let deadline = world.seen.wave_began + traveller.timeout + traveller.soak;
        let why = format!("it did not converge within {}: {activity}", text::roughly(traveller.timeout));
        return until(deadline, now, activity, why);
    }
    let problems = standing::problems(node, presence);
    // Checks take their time to pass again, so on the way back only what the agent could not do counts.
    if let Some(failure) = problems
        .iter()
        .find(|problem| back && problem.kind == ProblemKind::Failure && !traveller.unrelated.contains(&problem.key))
    {
        return Verdict::Failed { why: failure.message.clone(), blames_release: false };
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
