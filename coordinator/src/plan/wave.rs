//! Picks the next wave.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_shared::names::{Arch, Name, NodeId};

use super::change::Change;
use super::render::pool_in;
use super::rollout::Decision;
use super::standing::{self, ProblemKind};
use super::upkeep::drain;
use super::vip::handover;
use super::vrrp::Peers;
use super::wait::Wait;
use crate::fleet::{Policy, Window};
use crate::world::{
    Class, DrainCause, Node, Now, Presence, Revision, Rollout, RolloutState, START_GRACE, Traveller, Wave, World,
};

/// How long a node that is busy with something else keeps its wave waiting. What was wrong with it before the change
/// is known only once it has settled.
pub const SETTLING: Duration = Duration::from_secs(30);
/// How long a node in a wave may be out of touch, beyond the time that it takes to notice.
const PATIENCE: Duration = Duration::from_secs(10);

/// A node that is online and not on its goal.
struct Candidate<'a> {
    node: &'a Node,
    presence: &'a Presence,
    change: &'a Change,
    class: Class,
    lane: String,
    policy: &'a Policy,
}

pub fn class_of(node: &Node) -> Option<Class> {
    Some((node.pool.clone(), node.build.as_ref()?.arch.clone()))
}

/// The group within which a pool's waves are counted: see [`Rollout::steps`].
pub fn lane_of<'a>(revision: &Revision, pool_names: impl IntoIterator<Item = &'a Name>) -> String {
    let own = pool_in(&revision.fleet, pool_names).filter(|(_, pool)| pool.own_waves);
    own.map_or(String::new(), |(name, _)| name.to_string())
}

pub fn next(world: &World, changes: &BTreeMap<NodeId, Change>, now: Now) -> Decision {
    let Some((goal, rollout)) = world.goal() else { return Decision::Idle };
    let behind = || {
        changes.iter().filter_map(|(id, change)| Some((world.nodes.get(id)?, change))).filter(|(node, _)| !node.leaving)
    };

    let untouched =
        behind().filter(|(node, change)| change.is_nothing() && !world.transit.unproved.contains_key(&node.id));
    let untouched: Vec<_> = untouched.map(|(node, _)| node.id.clone()).collect();
    if !untouched.is_empty() {
        return Decision::Relabel(untouched);
    }

    let candidates = behind().filter_map(|(node, change)| {
        let presence = world.seen.presence.get(&node.id).filter(|presence| !presence.is_paused())?;
        let policy = pool_in(&goal.fleet, node.pool_names()).map_or(&goal.fleet.rollout, |(_, pool)| &pool.rollout);
        Some(Candidate {
            node,
            presence,
            change,
            class: class_of(node)?,
            lane: lane_of(goal, node.pool_names()),
            policy,
        })
    });
    let (returning, advancing): (Vec<_>, Vec<_>) = candidates.partition(|c| c.node.revision > world.goal_of(c.node));
    if !returning.is_empty() {
        // No pause, freeze or window keeps a node on a revision that has failed.
        return Picker::new(world, goal, rollout, true, now).pick(returning);
    }
    if rollout.state == RolloutState::Paused {
        return Decision::Wait(Wait::Paused, None);
    }
    let unknown = behind().find(|(node, _)| node.absence.is_none() && !world.seen.presence.contains_key(&node.id));
    if let Some((node, _)) = unknown {
        return Decision::Wait(Wait::Unknown { node: node.name.clone() }, Some(START_GRACE));
    }
    match advancing.is_empty() {
        true if rollout.state == RolloutState::Running => Decision::Finish,
        true => Decision::Idle,
        false if world.control.frozen_by.is_some() => Decision::Wait(Wait::Frozen, None),
        false => Picker::new(world, goal, rollout, false, now).pick(advancing),
    }
}

struct Picker<'a> {
    world: &'a World,
    goal: &'a Revision,
    rollout: &'a Rollout,
    back: bool,
    now: Now,
    peers: Peers<'a>,
    members: BTreeMap<NodeId, Traveller>,
    in_lane: BTreeMap<String, usize>,
    in_class: BTreeMap<Class, usize>,
    in_pool: BTreeMap<Name, usize>,
}

impl<'a> Picker<'a> {
    fn new(world: &'a World, goal: &'a Revision, rollout: &'a Rollout, back: bool, now: Now) -> Self {
        let (members, in_lane, in_class, in_pool) = Default::default();
        Self { world, goal, rollout, back, now, peers: Peers::new(world), members, in_lane, in_class, in_pool }
    }

    fn pick(mut self, mut candidates: Vec<Candidate<'a>>) -> Decision {
        // Nodes that may be broken already are the cheapest canaries, and healthy ones the most telling.
        candidates.sort_by_cached_key(|c| {
            let unproved = self.world.transit.unproved.contains_key(&c.node.id);
            let troubled = !standing::problems(c.node, c.presence).is_empty();
            (!unproved, troubled, standing::holdings(self.world, c.node), c.node.index, c.node.pool.clone())
        });
        let totals = self.lane_totals(&candidates);
        // A node that waits for its VIP's next peers must not be waited for by them.
        let waiting = candidates.iter().filter(|c| handover::hindrance(self.world, c.node).is_none());
        let waiting: BTreeSet<_> = waiting.map(|c| &c.node.id).collect();
        let mut first_hindrance = None;
        let mut ready = Vec::new();
        for candidate in &candidates {
            match self.hindrance(candidate, &waiting) {
                None => ready.push(candidate),
                // A wait for a peer only follows from that peer's own reason.
                Some(wait) if matches!(first_hindrance, None | Some(Wait::Peer { .. })) => first_hindrance = Some(wait),
                Some(_) => {}
            }
        }

        let room = self.room_in_pools();
        let proved_archs: BTreeSet<&Arch> = self.rollout.proved.iter().map(|(_, arch)| arch).collect();
        let mut canaries = BTreeSet::new();
        for c in ready.iter().filter(|c| !proved_archs.contains(&c.class.1)) {
            if !canaries.contains(&c.class.1) && self.admit(c, &room) {
                canaries.insert(&c.class.1);
            }
        }
        // A class that has proved nothing gets its place before others fill the wave.
        for only_first_of_class in [true, false] {
            for c in &ready {
                let total = totals.get(&c.lane).copied().unwrap_or(0);
                let step = if self.back { usize::MAX } else { self.rollout.steps.get(&c.lane).copied().unwrap_or(0) };
                let in_class = self.in_class.get(&c.class).copied().unwrap_or(0);
                let proved = self.back || self.rollout.proved.contains(&c.class);
                let fits = self.in_lane.get(&c.lane).copied().unwrap_or(0) < c.policy.wave_size(step, total)
                    && (proved || in_class < c.policy.wave_size(0, total));
                if (fits || self.rollout.is_hurried()) && (!only_first_of_class || (!proved && in_class == 0)) {
                    self.admit(c, &room);
                }
            }
        }
        match first_hindrance {
            Some(wait) if self.members.is_empty() => Decision::Wait(wait, Some(self.now.up + Duration::from_secs(1))),
            _ => {
                let wave = Wave { revision: self.goal.number, back: self.back, members: self.members };
                if wave.members.values().any(|traveller| traveller.drains) {
                    Decision::Board(wave)
                } else {
                    Decision::Begin(wave)
                }
            }
        }
    }

    /// How many nodes of each lane the revision changes.
    fn lane_totals(&self, candidates: &[Candidate<'_>]) -> BTreeMap<String, usize> {
        let passed = self.rollout.passed.iter().filter(|_| self.rollout.state.is_open());
        let passed = passed.map(|(pool, count)| (lane_of(self.goal, [pool]), *count));
        let mut totals = BTreeMap::new();
        for (lane, count) in passed.chain(candidates.iter().map(|c| (c.lane.clone(), 1))) {
            *totals.entry(lane).or_default() += count;
        }
        totals
    }

    /// What `max_unavailable` leaves. It is never none: a node that was down before must not stop a rollout for good.
    fn room_in_pools(&self) -> BTreeMap<&'a Name, usize> {
        let mut counts: BTreeMap<&Name, (usize, usize, _)> = BTreeMap::new();
        for node in self.world.nodes.values().filter(|node| node.is_managed() && !self.rollout.is_hurried()) {
            let Some(limit) =
                pool_in(&self.goal.fleet, node.pool_names()).and_then(|(_, pool)| pool.rollout.max_unavailable)
            else {
                continue;
            };
            let (all, down, _) = counts.entry(&node.pool).or_insert((0, 0, limit));
            *all += 1;
            *down += usize::from(!self.world.seen.presence.get(&node.id).is_some_and(Presence::is_healthy));
        }
        counts.into_iter().map(|(pool, (all, down, limit))| (pool, limit.of(all).saturating_sub(down).max(1))).collect()
    }

    fn hindrance(&self, candidate: &Candidate<'_>, waiting: &BTreeSet<&NodeId>) -> Option<Wait> {
        let Candidate { node, policy, class, .. } = candidate;
        if !self.back {
            if !policy.is_open(self.now.wall) {
                let windows = policy.windows.iter().map(Window::to_string).collect::<Vec<_>>().join("; ");
                return Some(Wait::Window { pool: node.pool.clone(), windows });
            }
            if !self.rollout.proved.contains(class) && !self.rollout.setbacks.is_empty() {
                return Some(Wait::Unproved { pool: node.pool.clone() });
            }
        }
        // What a node that goes back, or on from an unproved change, was like before is known already.
        let needs_baseline = !self.back && !self.world.transit.unproved.contains_key(&node.id);
        let settling = standing::recent_activity(self.world, node, SETTLING, self.now);
        if let Some(activity) = settling.filter(|_| needs_baseline || candidate.presence.status.is_none()) {
            return Some(Wait::Node { node: node.name.clone(), activity });
        }
        if let Some(wait) = self
            .peers
            .turn(node, |peer| waiting.contains(&peer.id), self.now)
            .or_else(|| handover::hindrance(self.world, node))
        {
            return Some(wait);
        }
        let mut in_upkeep = self.world.seen.in_upkeep.keys().filter_map(|id| self.world.nodes.get(id));
        let is_away = |other: &Node| {
            other.upkeep.is_rebooting()
                || matches!(other.upkeep.drain_cause(), Some(DrainCause::Rollout | DrainCause::Reboot))
        };
        let is_in_the_way = |other: &Node| match other.id == node.id {
            true => other.upkeep.is_rebooting(),
            false => other.pool == node.pool && candidate.change.stops_service && node.upkeep.drain.is_none(),
        };
        if let Some(other) = in_upkeep.find(|other| is_away(other) && is_in_the_way(other)) {
            let activity = self.world.seen.upkeep_waits.get(&other.id).cloned().unwrap_or_else(|| "drained".to_owned());
            return Some(Wait::Node { node: other.name.clone(), activity });
        }
        self.peers.missing_backup(node, |_| true).filter(|_| candidate.change.interrupts && !self.rollout.is_hurried())
    }

    fn admit(&mut self, candidate: &Candidate<'_>, room: &BTreeMap<&Name, usize>) -> bool {
        let node = candidate.node;
        let in_pool = self.in_pool.get(&node.pool).copied().unwrap_or(0);
        if self.members.contains_key(&node.id)
            || room.get(&node.pool).is_some_and(|room| in_pool >= *room)
            || self.peers.of(node).any(|peer| self.members.contains_key(&peer.id))
        {
            return false;
        }
        // Backends that are drained serve nobody, so half of them stay, unless `max_unavailable` says how many.
        if candidate.change.stops_service
            && !room.contains_key(&node.pool)
            && !drain::routes_to(self.world, node).is_empty()
        {
            let is_serving = |id: &&NodeId| {
                self.world.seen.presence.contains_key(*id) && !self.world.seen.in_upkeep.contains_key(*id)
            };
            let serving = self.world.seen.by_pool.get(&node.pool).into_iter().flatten().filter(is_serving);
            if in_pool >= (serving.take(2 * in_pool + 2).count() / 2).max(1) {
                return false;
            }
        }
        *self.in_lane.entry(candidate.lane.clone()).or_default() += 1;
        *self.in_class.entry(candidate.class.clone()).or_default() += 1;
        self.in_pool.insert(node.pool.clone(), in_pool + 1);
        self.members.insert(node.id.clone(), self.traveller(candidate));
        true
    }

    fn traveller(&self, Candidate { node, presence, change, policy, class, .. }: &Candidate<'_>) -> Traveller {
        let mut problems = standing::problems(node, presence);
        let proved = self.rollout.proved.contains(class);
        problems.retain(|problem| match problem.kind {
            // An earlier release that failed here excuses no other, and neither does a state that the node undid.
            _ if problem.key == standing::AGENT => !change.upgrades,
            _ if problem.key == standing::NODE => false,
            // If the very thing that changes fails again, that is the node's fault only if it held on others.
            ProblemKind::Failure => proved || !change.keys.contains(&problem.key),
            ProblemKind::Gap => !change.keys.contains(&problem.key),
            ProblemKind::Check | ProblemKind::Vrrp => true,
        });
        let hides_nothing = |problem: &&standing::Problem| {
            matches!(problem.kind, ProblemKind::Failure | ProblemKind::Gap) && !change.keys.contains(&problem.key)
        };
        let fresh = Traveller {
            excused: problems.iter().map(|problem| problem.key.clone()).collect(),
            unrelated: problems.iter().filter(hides_nothing).map(|problem| problem.key.clone()).collect(),
            soak: if change.can_be_watched { policy.soak } else { Duration::ZERO },
            // A candidate that hangs is silent for its whole trial, and the old agent then has to find its way back.
            patience: if change.upgrades { self.goal.fleet.trial_timeout + 3 * PATIENCE } else { PATIENCE },
            timeout: policy.wave_timeout,
            drains: change.stops_service && drain::has_traffic(self.world, node),
        };
        match self.world.transit.unproved.get(&node.id) {
            // What the superseded change broke is still to be blamed on it.
            Some(earlier) => Traveller {
                soak: if earlier.soak.is_zero() { fresh.soak } else { policy.soak },
                patience: fresh.patience.max(earlier.patience),
                timeout: fresh.timeout,
                drains: fresh.drains,
                ..earlier.clone()
            },
            None => fresh,
        }
    }
}
