//! Planned work on nodes: when a drain ends, whose turn it is to reboot, and when a replaced node may go.

pub mod drain;
pub mod leaving;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_shared::names::Name;
use muster_shared::text;

use super::standing::{self, ProblemKind};
use super::vrrp::Peers;
use super::wait::Wait;
use crate::world::{DrainCause, Lifecycle, Node, Now, RebootStep, Replacement, World};

const REBOOT_TIMEOUT: Duration = Duration::from_secs(900);
/// How long a node stays drained for the checks that it passed before to pass again. A former primary's never do.
const RECOVERY: Duration = Duration::from_secs(30);

pub type Firsts<'a> = BTreeMap<&'a Name, &'a Node>;

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait(String),
    Undrain,
    BeginReboot,
    OrderReboot {
        boot_id: String,
        excused: BTreeSet<String>,
    },
    TellToReboot(String),
    Rebooted,
    FailReboot(String),
    /// Its successor is ready.
    Leave,
}

/// The next step for a node that has planned work, if there is one.
pub fn decide(world: &World, node: &Node, firsts: &Firsts<'_>, now: Now) -> Option<Step> {
    let age = now.up.saturating_sub(world.seen.in_upkeep.get(&node.id).copied().unwrap_or_default());
    let replacing = || replace(world, node, node.upkeep.replacement.as_ref().filter(|_| !node.leaving)?);
    let steps = [
        end_drain(world, node, now),
        node.upkeep.reboot_step().map(|step| reboot(world, node, step, age, firsts, now)),
        replacing(),
    ];
    steps.into_iter().flatten().min_by_key(|step| matches!(step, Step::Wait(_)))
}

fn end_drain(world: &World, node: &Node, now: Now) -> Option<Step> {
    let drain = node.upkeep.drain.as_ref()?;
    let presence = world.seen.presence.get(&node.id);
    let is_changing =
        presence.map_or(world.is_in_wave(&node.id), |presence| standing::activity(node, presence).is_some());
    let is_needed = match drain.cause {
        DrainCause::Operator => true,
        DrainCause::Leaving => node.leaving,
        DrainCause::Reboot => node.upkeep.is_rebooting(),
        DrainCause::Rollout => world.is_boarding(&node.id) || is_changing,
    };
    if is_needed {
        return None;
    }
    let is_recent = presence.is_some_and(|presence| now.up < presence.stirred_at + RECOVERY);
    let routes = drain::routes_to(world, node).into_iter().filter(|_| is_recent);
    let mut served = routes.filter(|route| drain.served.contains(&(route.vip.clone(), route.name.clone())));
    Some(match served.find(|route| route.status(world).is_some_and(|backend| !backend.up)) {
        Some(route) => Step::Wait(format!("drained until it passes the check of {}/{} again", route.vip, route.name)),
        None => Step::Undrain,
    })
}

fn reboot(world: &World, node: &Node, step: &RebootStep, age: Duration, firsts: &Firsts<'_>, now: Now) -> Step {
    let presence = world.seen.presence.get(&node.id);
    let boot_id = node.facts.as_ref().map_or("", |facts| &facts.boot_id);
    let wait_or_fail = |what: String| match age < REBOOT_TIMEOUT {
        true => Step::Wait(what),
        false => Step::FailReboot(format!("after {}: {what}", text::roughly(REBOOT_TIMEOUT))),
    };
    match (step, presence) {
        (RebootStep::Rebooting { .. }, None) => wait_or_fail("it has not come back from its reboot".to_owned()),
        (RebootStep::Rebooting { boot_id: old, .. }, Some(presence)) if old == boot_id => match presence.told_to_reboot
        {
            true => wait_or_fail("it has not gone down for its reboot".to_owned()),
            false => Step::TellToReboot(old.clone()),
        },
        (RebootStep::Rebooting { excused, .. }, Some(presence)) => {
            let problem =
                standing::problems(node, presence).into_iter().find(|problem| !excused.contains(&problem.key));
            let amiss = standing::activity(node, presence).or(problem.map(|problem| problem.message));
            let amiss = amiss.or_else(|| {
                (excused.is_empty() && !presence.is_healthy()).then(|| "a check has no verdict".to_owned())
            });
            amiss.map_or(Step::Rebooted, |what| wait_or_fail(format!("it is back from its reboot, but {what}")))
        }
        (_, None) if node.absence.is_some() && !world.is_in_wave(&node.id) => {
            Step::FailReboot("it is offline".to_owned())
        }
        (_, None) => Step::Wait(Wait::Unknown { node: node.name.clone() }.to_string()),
        (RebootStep::Draining, Some(presence)) => match drain::progress(world, node, now).waiting_for {
            Some(what) => Step::Wait(format!("draining before its reboot: {what}")),
            // A backup may have failed since the drain began.
            None if let Some(wait) = Peers::new(world).missing_backup(node, |_| true) => wait_or_fail(wait.to_string()),
            None => {
                let excused = standing::problems(node, presence).into_iter().map(|problem| problem.key).collect();
                Step::OrderReboot { boot_id: boot_id.to_owned(), excused }
            }
        },
        (_, Some(_)) => turn_to_reboot(world, node, firsts, now)
            .map_or(Step::BeginReboot, |why| Step::Wait(format!("waiting its turn to reboot: {why}"))),
    }
}

/// For each pool, the node that is away for planned work, or else the next to reboot. Holders of VIPs go last.
pub fn firsts(world: &World) -> Firsts<'_> {
    let is_away = |node: &Node| {
        node.upkeep.is_rebooting() || node.upkeep.drain_cause().is_some_and(|cause| cause != DrainCause::Operator)
    };
    let place = |node: &Node| (!is_away(node), standing::holdings(world, node), node.index);
    let mut firsts = Firsts::new();
    for node in world
        .seen
        .in_upkeep
        .keys()
        .filter_map(|id| world.nodes.get(id))
        .filter(|node| is_away(node) || node.upkeep.reboot_step().is_some())
    {
        let first = firsts.entry(&node.pool).or_insert(node);
        *first = std::cmp::min_by_key(*first, node, |node| place(node));
    }
    firsts
}

fn turn_to_reboot(world: &World, node: &Node, firsts: &Firsts<'_>, now: Now) -> Option<String> {
    if let Some(other) = firsts.get(&node.pool).filter(|other| other.id != node.id) {
        return Some(format!("{} goes first", other.name));
    }
    if world.control.frozen_by.is_some() {
        return Some(Wait::Frozen.to_string());
    }
    let mut moving = world.transit.wave.iter().chain(&world.transit.boarding).flat_map(|wave| wave.members.keys());
    if moving.any(|id| world.nodes.get(id).is_some_and(|other| other.pool == node.pool)) {
        return Some("a wave is underway in its pool".to_owned());
    }
    let peers = Peers::new(world);
    let busy = standing::recent_activity(world, node, Peers::LONGEST_TURN, now);
    busy.or_else(|| {
        peers.turn(node, |_| false, now).or_else(|| peers.missing_backup(node, |_| true)).map(|wait| wait.to_string())
    })
}

fn replace(world: &World, node: &Node, replacement: &Replacement) -> Option<Step> {
    let fleet = world.fleet()?;
    let pool: Vec<_> = world.nodes_in(fleet, &node.pool).filter(|other| other.counts()).collect();
    let wait = |why: String| Some(Step::Wait(format!("being replaced: {why}")));
    if pool.len() + super::cloud::size::held_places(world, &node.pool) < fleet.pools.get(&node.pool)?.size()? {
        return wait("its pool has no machine for its successor yet".to_owned());
    }
    let own = world.seen.presence.get(&node.id);
    for successor in pool.iter().filter(|other| other.serial > replacement.after_serial) {
        let is_made = successor.is_managed()
            && world.servers.get(&successor.id).is_none_or(|server| server.lifecycle == Lifecycle::Ready);
        let Some(presence) = world.seen.presence.get(&successor.id).filter(|_| is_made) else {
            return wait(format!("{}: {}", successor.name, standing::standing(world, successor).reason));
        };
        // What the old node suffers from too makes the new one no worse. An offline peer is itself why it cannot start.
        let shared: Vec<_> =
            own.iter().flat_map(|own| standing::problems(node, own)).map(|problem| problem.key).collect();
        let problem = standing::problems(successor, presence)
            .into_iter()
            .find(|problem| !shared.contains(&problem.key) && (own.is_some() || problem.kind == ProblemKind::Failure));
        let starting = world.seen.peer_waits.get(&successor.id).filter(|_| own.is_some()).or(presence.queued.as_ref());
        let unchecked = drain::routes_to(world, node).into_iter().find(|route| {
            let is_up = |route: &drain::Route<'_>| route.status(world).is_some_and(|backend| backend.up);
            let is_same = |other: &drain::Route<'_>| {
                (other.vip, other.name, &other.balancer.id) == (route.vip, route.name, &route.balancer.id)
            };
            let serves = |other: &&Node| drain::routes_to(world, other).iter().any(|its| is_same(its) && is_up(its));
            is_up(route) && !pool.iter().any(serves)
        });
        let unchecked =
            unchecked.map(|route| format!("only the old node passes the check of {}/{}", route.vip, route.name));
        if let Some(why) = standing::activity(successor, presence)
            .or(problem.map(|problem| problem.message))
            .or(starting.cloned())
            .or(unchecked)
        {
            return wait(format!("{}: {why}", successor.name));
        }
    }
    Some(Step::Leave)
}
