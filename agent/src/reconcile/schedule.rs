//! Decides which group gets a pass when. It does no I/O, and is told the time.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_shared::desired::ResourceKey;
use muster_shared::report::{BRIEF_MESSAGE, MAX_DIFFS, MAX_MESSAGE, MAX_MESSAGES, ResourceState, ResourceStatus};
use muster_shared::text;

use super::group::Group;
use super::order::BRIEFLY;
use super::pass::{Attempt, Job, Report};
use super::slot::Slot;
use crate::resources::Stage;
use crate::resources::reserve::is_for_want_of_room;

/// Passes that run at once, not counting those that have turned out to be slow.
const BRISK_PASSES: usize = 4;
const MAX_PASSES: usize = 64;
const SLOW_AFTER: Duration = Duration::from_millis(250);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(300);
/// Whoever has made room on a disk is waiting to see the node recover.
const LAST_RETRY_FOR_ROOM: Duration = Duration::from_secs(15);

type Obstacle = (Option<(ResourceState, String)>, Option<Instant>);

struct Running {
    group: Arc<Group>,
    attempt: Attempt,
    since: Instant,
}

#[derive(Default)]
pub struct Schedule {
    /// In their order.
    slots: Vec<Slot>,
    by_key: BTreeMap<ResourceKey, usize>,
    running: Vec<Running>,
    /// Counts the regroupings.
    round: u64,
    /// No step waits long for another.
    pub is_hurried: bool,
    /// A pass has found these as they should be, and nothing has hinted at a change since.
    sure: BTreeSet<ResourceKey>,
    repairs: BTreeMap<ResourceKey, u32>,
}

impl Schedule {
    /// Takes the groups in their order, each with whether it has a change to make.
    ///
    /// A group that is as it was keeps its verdict, unless `retry` asks for another on what has not worked.
    pub fn regroup(&mut self, groups: Vec<(Arc<Group>, bool)>, retry: bool, now: Instant) {
        self.round += 1;
        let mut before: Vec<_> = std::mem::take(&mut self.slots).into_iter().map(Some).collect();
        for (group, is_changing) in groups {
            let former = group.keys().next().and_then(|key| before[*self.by_key.get(key)?].take());
            let again = retry || former.as_ref().is_some_and(|slot| slot.again);
            let alike = former.as_ref().filter(|slot| slot.group.is_removal == group.is_removal);
            let since = is_changing.then(|| alike.and_then(|slot| slot.since).unwrap_or(self.round));
            if former.as_ref().is_some_and(|slot| slot.group.mode != group.mode) {
                self.sure.clear();
            }
            let is_in_doubt = |slot: &Slot| !slot.is_settled() || slot.failure().is_some();
            let kept = former.filter(|slot| slot.group == group && !(retry && is_in_doubt(slot)));
            let mut slot = kept.unwrap_or_else(|| Slot::new(group, again, now));
            slot.since = since;
            self.slots.push(slot);
        }
        let indexed = self.slots.iter().enumerate();
        self.by_key =
            indexed.flat_map(|(index, slot)| slot.group.keys().map(move |key| (key.clone(), index))).collect();
        self.repairs.retain(|key, _| self.by_key.contains_key(key));
        self.sure.retain(|key| self.by_key.contains_key(key));
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.by_key.contains_key(key)
    }

    pub fn look_at(&mut self, key: &str, when: Instant) {
        self.sure.remove(key);
        if let Some(index) = self.by_key.get(key) {
            self.slots[*index].look_at(when);
        }
    }

    pub fn sweep(&mut self, now: Instant) {
        self.sure.clear();
        self.slots.iter_mut().for_each(|slot| slot.look_at(now));
    }

    pub fn content_changed(&mut self, now: Instant) {
        for slot in &mut self.slots {
            // A pass that is under way may have looked just too early.
            let is_unsure = slot.statuses.is_none() && slot.due.is_none();
            if slot.awaits_content || is_unsure {
                slot.due = Some(now);
            }
        }
    }

    /// The passes to begin now, and when to ask again if nothing else happens.
    pub fn start(&mut self, now: Instant) -> (Vec<Job>, Option<Instant>) {
        let mut started = Vec::new();
        let mut wake: Option<Instant> = None;
        let mut wake_at = |when: Instant| wake = Some(wake.map_or(when, |wake| wake.min(when)));
        let busy: BTreeSet<_> = self.running.iter().flat_map(|running| running.group.keys().cloned()).collect();
        // The slots that can hold others up. Of like ones that are under way, the first stands for all.
        let (mut open, mut failed) = (Vec::<usize>::new(), Vec::new());

        for index in 0..self.slots.len() {
            let is_busy = self.slots[index].group.keys().any(|key| busy.contains(key));
            let (waits, until) = if is_busy && !self.slots[index].is_behind {
                (None, None)
            } else {
                self.obstacle(&self.slots[index], &open, &failed, now)
            };
            self.slots[index].waits = waits;
            let slot = &self.slots[index];
            if !slot.is_settled() && !open.iter().any(|other| self.slots[*other].step() == slot.step()) {
                open.push(index);
            } else if slot.can_be_needed() && slot.failure().is_some() && slot.waits.is_none() {
                failed.push(index);
            }

            let slot = &mut self.slots[index];
            until.into_iter().for_each(&mut wake_at);
            if slot.is_behind && slot.waits.is_none() {
                slot.due = Some(now);
            }
            let Some(mut when) = slot.next_pass() else { continue };
            if slot.waits.is_some() {
                // Most waits are short. Through a long one, passes keep the last good version in place.
                when = when.max(slot.born + BRIEFLY);
            }
            if now < when {
                wake_at(when);
                continue;
            }
            if is_busy {
                continue;
            }
            let brisk = self.running.iter().filter(|running| now < running.since + SLOW_AFTER).count();
            if brisk >= BRISK_PASSES || self.running.len() >= MAX_PASSES {
                wake_at(now + SLOW_AFTER);
                continue;
            }
            let attempt = if slot.waits.is_some() {
                Attempt::Behind
            } else if slot.again {
                Attempt::Again
            } else if slot.retry_at.is_some_and(|at| now < at) && !slot.awaits_content {
                Attempt::Wait
            } else {
                Attempt::Usual
            };
            slot.is_behind = attempt == Attempt::Behind;
            (slot.due, slot.again) = (None, slot.again && slot.is_behind);
            slot.retry_at.take_if(|_| attempt != Attempt::Wait);
            self.running.push(Running { group: slot.group.clone(), attempt, since: now });
            // They count as sure from here on, so that a change during the pass is not lost.
            let unsure = slot.group.keys().filter(|key| self.sure.insert((*key).clone())).cloned().collect();
            started.push(Job { group: slot.group.clone(), attempt, unsure });
        }
        (started, wake)
    }

    /// Why a slot's change is held up, and when that ends by itself.
    fn obstacle(&self, slot: &Slot, open: &[usize], failed: &[usize], now: Instant) -> Obstacle {
        let step = slot.step();
        if step.since.is_none() && slot.is_settled() && slot.waits.is_none() {
            return (None, None);
        }
        let is_ahead = |other: &&Slot| other.step().rank() < step.rank();
        for other in failed.iter().map(|index| &self.slots[*index]).filter(is_ahead).filter(|_| !self.is_hurried) {
            let shares_unit = !other.group.units.is_disjoint(&slot.group.units);
            if let Some(failure) = other.failure().filter(|_| step.falls_with(other.step(), shares_unit)) {
                let cause = failure.message.as_deref().unwrap_or_default();
                // Thousands of files may say this.
                let cause = text::clip(cause, if slot.group.stage == Stage::Service { MAX_MESSAGE } else { 300 });
                let why = format!("it waits for {}, which failed: {cause}", failure.key);
                return (Some((ResourceState::Failed, why)), None);
            }
        }
        let mut ahead = open.iter().map(|index| &self.slots[*index]).filter(is_ahead);
        let obstacle = ahead.find_map(|other| {
            let patience = if self.is_hurried { Some(BRIEFLY) } else { step.patience(other.step()) };
            let until = patience.map(|patience| slot.born + patience);
            let waits = || Some((ResourceState::Pending, format!("it waits for {}", other.name())));
            until.is_none_or(|until| now < until).then(|| (waits(), until))
        });
        obstacle.unwrap_or_default()
    }

    /// A change may be what others lacked, and may have stopped a service or left it to be started.
    fn follow_up(&mut self, group: &Group, now: Instant) {
        let is_for_all = matches!(group.stage, Stage::EarlyFile | Stage::Packages);
        if !is_for_all && group.units.is_empty() {
            return;
        }
        for slot in self.slots.iter_mut().filter(|slot| slot.group.stage > group.stage && !slot.group.is_removal) {
            let has_failed = slot.failures > 0;
            let is_service = slot.group.stage == Stage::Service;
            if (is_for_all && (has_failed || is_service)) || (is_service && !slot.group.units.is_disjoint(&group.units))
            {
                slot.look_at(now);
                if has_failed {
                    // The old verdict must not pass for one on this target.
                    (slot.statuses, slot.failures, slot.retry_at) = (None, 0, None);
                }
            }
        }
    }

    /// False if the pass was for a goal that has since been replaced: it may have left more in the ledger to remove.
    pub fn finish(&mut self, group: &Arc<Group>, report: Report, now: Instant) -> bool {
        let position = self.running.iter().position(|running| Arc::ptr_eq(&running.group, group));
        let Some(Running { attempt, .. }) = position.map(|position| self.running.swap_remove(position)) else {
            return false;
        };
        for key in &report.repaired {
            *self.repairs.entry(key.clone()).or_default() += 1;
        }
        for status in report.statuses.iter().filter(|status| status.state != ResourceState::Converged) {
            self.sure.remove(&status.key);
        }
        if report.changed {
            self.follow_up(group, now);
        }
        let Some(slot) = self.slot_of(group).map(|index| &mut self.slots[index]) else { return false };
        slot.since.take_if(|_| !report.is_unfinished);
        if !report.repaired.is_empty() {
            slot.note_repair(now);
        }
        let has_failed = report.statuses.iter().any(|status| status.state == ResourceState::Failed);
        if attempt == Attempt::Wait && has_failed {
            return true;
        }
        slot.again |= attempt == Attempt::Again && report.awaits_content;
        slot.awaits_content = report.awaits_content;
        slot.failures = if has_failed { slot.failures + 1 } else { 0 };
        let lacks_room = report.statuses.iter().filter_map(|status| status.message.as_deref()).any(is_for_want_of_room);
        let longest = if lacks_room { LAST_RETRY_FOR_ROOM } else { LAST_RETRY };
        slot.retry_at = slot.failures.checked_sub(1).map(|n| now + (FIRST_RETRY * (1 << n.min(10))).min(longest));

        let mut statuses = report.statuses;
        if !report.changed && report.repaired.is_empty() {
            // What was remarked on the last change holds until the next.
            for (new, old) in statuses.iter_mut().zip(slot.statuses.iter().flatten()) {
                if new.key == old.key && [new.state, old.state] == [ResourceState::Converged; 2] {
                    new.message = new.message.take().or(old.message.clone());
                }
            }
        }
        slot.statuses = Some(statuses);
        true
    }

    fn slot_of(&self, group: &Arc<Group>) -> Option<usize> {
        let index = *self.by_key.get(group.keys().next()?)?;
        Arc::ptr_eq(&self.slots[index].group, group).then_some(index)
    }

    pub fn running(&self) -> impl Iterator<Item = &Arc<Group>> {
        self.running.iter().map(|running| &running.group)
    }

    /// What is still to be done before every resource has a verdict.
    pub fn busy(&self) -> Option<String> {
        let Some(slot) = self.slots.iter().find(|slot| !slot.is_settled()) else {
            let stale = self.running().find(|group| self.slot_of(group).is_none())?;
            return Some(format!("finishing an earlier change to {}", stale.keys().next()?));
        };
        let doing = if slot.awaits_content { "fetching" } else { "applying" };
        Some(format!("{doing} {}", slot.name()))
    }

    /// Sorted by key.
    pub fn statuses(&self) -> Vec<ResourceStatus> {
        let mut all = Vec::new();
        self.slots.iter().for_each(|slot| slot.report(&mut all));
        all.sort_by(|one, other| one.key.cmp(&other.key));
        let (mut diff_bytes, mut message_bytes) = (0, 0);
        for status in &mut all {
            status.repairs = self.repairs.get(&status.key).copied().unwrap_or(0);
            diff_bytes += status.diff.as_ref().map_or(0, String::len);
            status.diff.take_if(|_| diff_bytes > MAX_DIFFS);
            message_bytes += status.message.as_ref().map_or(0, String::len);
            if let Some(message) = status.message.as_mut().filter(|_| message_bytes > MAX_MESSAGES) {
                *message = text::clip(message, BRIEF_MESSAGE);
            }
        }
        all
    }
}
