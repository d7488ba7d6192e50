//! Spares a waiting rollout a look at the whole fleet for each report.
//!
//! It only ever says that [`super::rollout::decide`] need not be asked yet, and never for long. So a flaw here can
//! delay a decision by a second, and cannot make a wrong one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use muster_shared::names::NodeId;

use super::change::Change;
use super::rollout::{Verdict, is_overtaken, judge_member, judge_passed};
use super::wait::Wait;
use crate::world::{Now, Wave, World};

const LONGEST: Duration = Duration::from_secs(1);

/// A decision to wait, and what it rests on.
pub struct Vigil {
    pub wait: Option<Wait>,
    /// When to decide again at the latest.
    pub until: Duration,
    edits: u64,
    /// A member of the wave that is still underway. All before it had arrived when they were looked at.
    awaited: Option<NodeId>,
}

impl Vigil {
    pub fn begin(world: &World, wait: Option<Wait>, wake: Option<Duration>, now: Now) -> Self {
        let until = wake.unwrap_or(Duration::MAX).min(now.up + LONGEST);
        Self { wait, until, edits: world.rollout_edits(), awaited: None }
    }

    /// Whether the decision stands, now that these nodes have reported or changed.
    pub fn holds(
        &mut self,
        world: &World,
        changes: &BTreeMap<NodeId, Change>,
        stirred: &BTreeSet<NodeId>,
        now: Now,
    ) -> bool {
        let is_still_well = |id| {
            let passed = world.nodes.get(id).zip(world.transit.passed.get(id));
            passed.is_none_or(|(node, traveller)| judge_passed(world, node, traveller, now).is_none())
        };
        if now.up >= self.until || self.edits != world.rollout_edits() || !stirred.iter().all(is_still_well) {
            return false;
        }
        match &world.transit.wave {
            Some(wave) => !is_overtaken(world, wave) && self.follow(world, wave, stirred, now),
            None => match &self.wait {
                None => changes.is_empty() && stirred.iter().all(|id| !world.transit.passed.contains_key(id)),
                Some(Wait::Paused | Wait::Frozen | Wait::Window { .. } | Wait::Unknown { .. }) => {
                    !changes.is_empty() && stirred.iter().all(|id| self.must_wait_too(world, changes, id))
                }
                Some(_) => false,
            },
        }
    }

    fn must_wait_too(&self, world: &World, changes: &BTreeMap<NodeId, Change>, id: &NodeId) -> bool {
        let Some(node) = world.nodes.get(id) else { return false };
        let is_cause = match &self.wait {
            Some(Wait::Unknown { node: name }) => *name == node.name,
            // Another pool's window may be open. And the last candidate may have gone.
            Some(Wait::Window { pool, .. }) => *pool != node.pool && changes.contains_key(id) || node.absence.is_some(),
            _ => node.absence.is_some(),
        };
        let goes_anyway =
            changes.get(id).is_some_and(|change| change.is_nothing() || node.revision > world.goal_of(node));
        !is_cause && !goes_anyway
    }

    /// Whether the wave still has a member to wait for, or goes on soaking.
    fn follow(&mut self, world: &World, wave: &Wave, stirred: &BTreeSet<NodeId>, now: Now) -> bool {
        let judge = |id: &NodeId| {
            let node = world.nodes.get(id)?;
            Some((node, judge_member(world, node, wave.members.get(id)?, wave.back, now)))
        };
        for (_, verdict) in stirred.iter().filter_map(judge) {
            match verdict {
                Verdict::Failed { .. } => return false,
                Verdict::Underway(..) if matches!(self.wait, Some(Wait::Soak { .. })) => return false,
                Verdict::Underway(_, deadline) => self.until = self.until.min(deadline),
                Verdict::Arrived { .. } => {}
            }
        }
        if matches!(self.wait, Some(Wait::Soak { .. })) {
            return true;
        }
        let from = self.awaited.take().map_or(Bound::Unbounded, Bound::Included);
        for id in wave.members.range((from, Bound::Unbounded)).map(|(id, _)| id) {
            if let Some((node, Verdict::Underway(activity, _))) = judge(id) {
                (self.awaited, self.wait) = (Some(id.clone()), Some(Wait::Node { node: node.name.clone(), activity }));
                return true;
            }
        }
        false
    }
}
