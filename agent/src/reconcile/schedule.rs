//! Decides which group gets a pass when. It does no I/O, and is told the time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_shared::desired::ResourceKey;
use muster_shared::report::{MAX_DIFFS, ResourceState, ResourceStatus};

use super::group::{Goal, Group};
use super::pass::{self, Attempt, Report};

/// Passes that run at once, not counting those that have turned out to be slow.
const BRISK_PASSES: usize = 4;
const MAX_PASSES: usize = 64;
const SLOW_AFTER: Duration = Duration::from_millis(250);
/// How long a stage waits for earlier ones, so that one which hangs blocks nothing for long.
const PATIENCE: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(300);
/// Repairs that follow each other within this time are a fight with another program.
const TRUCE: Duration = Duration::from_secs(5);

struct Slot {
    group: Arc<Group>,
    /// `None` until a pass has seen this goal.
    statuses: Option<Vec<ResourceStatus>>,
    due: Option<Instant>,
    again: bool,
    awaits_content: bool,
    failures: u32,
    retry_at: Option<Instant>,
    /// Repairs in a row, and until when the next must wait.
    fight: Option<(u32, Instant)>,
}

impl Slot {
    fn new(group: Arc<Group>, again: bool, now: Instant) -> Self {
        let (statuses, awaits_content, failures, retry_at, fight) = Default::default();
        Self { group, statuses, due: Some(now), again, awaits_content, failures, retry_at, fight }
    }

    fn is_settled(&self) -> bool {
        self.statuses.as_ref().is_some_and(|all| all.iter().all(|status| status.state != ResourceState::Pending))
    }

    fn has(&self, state: ResourceState) -> bool {
        self.statuses.iter().flatten().any(|status| status.state == state)
    }

    fn look_at(&mut self, when: Instant) {
        let when = self.fight.map_or(when, |(_, until)| when.max(until));
        self.due = Some(self.due.map_or(when, |due| due.min(when)));
    }

    fn next_pass(&self) -> Option<Instant> {
        self.due.into_iter().chain(self.retry_at).min()
    }

    fn note_repair(&mut self, now: Instant) {
        let rounds = self.fight.filter(|(_, until)| now < *until + TRUCE).map_or(0, |(rounds, _)| rounds) + 1;
        // A repair that disturbs a service is worth much less haste than one that does not.
        let (free, first, most) = if self.group.has_actions { (3, 1000, 60_000) } else { (50, 100, 10_000) };
        let pause = rounds.checked_sub(free + 1).map_or(0, |excess| (first << excess.min(10)).min(most));
        let until = now + Duration::from_millis(pause);
        self.fight = Some((rounds, until));
        self.due = self.due.map(|due| due.max(until));
    }
}

struct Running {
    group: Arc<Group>,
    attempt: Attempt,
    since: Instant,
}

#[derive(Default)]
pub struct Schedule {
    /// In the order of their stages.
    slots: Vec<Slot>,
    by_key: BTreeMap<ResourceKey, usize>,
    running: Vec<Running>,
    patient_until: Option<Instant>,
    repairs: BTreeMap<ResourceKey, u32>,
}

impl Schedule {
    /// A group that is as it was keeps its verdict, unless `retry` asks for another on what has not worked.
    pub fn regroup(&mut self, groups: Vec<Arc<Group>>, retry: bool, now: Instant) {
        let mut before: Vec<_> = std::mem::take(&mut self.slots).into_iter().map(Some).collect();
        for group in groups {
            let former = group.keys().next().and_then(|key| before[*self.by_key.get(key)?].take());
            let again = retry || former.as_ref().is_some_and(|slot| slot.again);
            let is_in_doubt = |slot: &Slot| {
                !slot.is_settled() || slot.has(ResourceState::Failed) || slot.has(ResourceState::Reverted)
            };
            let kept = former.filter(|slot| slot.group == group && !(retry && is_in_doubt(slot)));
            self.slots.push(kept.unwrap_or_else(|| Slot::new(group, again, now)));
        }
        let indexed = self.slots.iter().enumerate();
        self.by_key =
            indexed.flat_map(|(index, slot)| slot.group.keys().map(move |key| (key.clone(), index))).collect();
        self.repairs.retain(|key, _| self.by_key.contains_key(key));
        self.patient_until = Some(now + PATIENCE);
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.by_key.contains_key(key)
    }

    pub fn look_at(&mut self, key: &str, when: Instant) {
        if let Some(index) = self.by_key.get(key) {
            self.slots[*index].look_at(when);
        }
    }

    pub fn sweep(&mut self, now: Instant) {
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
    pub fn start(&mut self, now: Instant) -> (Vec<(Arc<Group>, Attempt)>, Option<Instant>) {
        let mut started = Vec::new();
        let mut wake: Option<Instant> = None;
        let mut wake_at = |when: Instant| wake = Some(wake.map_or(when, |wake| wake.min(when)));
        let busy: BTreeSet<_> = self.running.iter().flat_map(|running| running.group.keys().cloned()).collect();
        let earliest_open = self.slots.iter().find(|slot| !slot.is_settled()).map(|slot| slot.group.stage);
        let patient_until = self.patient_until.filter(|until| now < *until);

        for slot in &mut self.slots {
            let Some(when) = slot.next_pass() else { continue };
            let must_wait = !slot.is_settled() && earliest_open < Some(slot.group.stage);
            if let Some(later) = patient_until.filter(|_| must_wait).or(Some(when).filter(|when| now < *when)) {
                wake_at(later);
                continue;
            }
            if slot.group.keys().any(|key| busy.contains(key)) {
                continue;
            }
            let brisk = self.running.iter().filter(|running| now < running.since + SLOW_AFTER).count();
            if brisk >= BRISK_PASSES || self.running.len() >= MAX_PASSES {
                wake_at(now + SLOW_AFTER);
                break;
            }
            let attempt = if slot.again {
                Attempt::Again
            } else if slot.retry_at.is_some_and(|at| now < at) && !slot.awaits_content {
                Attempt::Wait
            } else {
                Attempt::Usual
            };
            (slot.due, slot.again) = (None, false);
            slot.retry_at.take_if(|_| attempt != Attempt::Wait);
            self.running.push(Running { group: slot.group.clone(), attempt, since: now });
            started.push((slot.group.clone(), attempt));
        }
        (started, wake)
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
        let Some(slot) = self.slot_of(group).map(|index| &mut self.slots[index]) else { return false };
        if !report.repaired.is_empty() {
            slot.note_repair(now);
        }
        let has_failed = report.statuses.iter().any(|status| status.state == ResourceState::Failed);
        if attempt == Attempt::Wait && has_failed {
            return true;
        }
        slot.again = attempt == Attempt::Again && report.awaits_content;
        slot.awaits_content = report.awaits_content;
        slot.failures = if has_failed { slot.failures + 1 } else { 0 };
        slot.retry_at = slot.failures.checked_sub(1).map(|n| now + (FIRST_RETRY * (1 << n.min(10))).min(LAST_RETRY));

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
        Some(format!("{doing} {}", slot.group.keys().next().map_or("", String::as_str)))
    }

    /// Sorted by key.
    pub fn statuses(&self) -> Vec<ResourceStatus> {
        let mut all = Vec::new();
        for slot in &self.slots {
            match &slot.statuses {
                Some(statuses) => all.extend(statuses.iter().cloned()),
                None => all.extend(slot.group.members.iter().map(|(key, goal)| match goal {
                    Goal::Standing(state, why) => pass::status(key, *state, Some(why.clone())),
                    _ => pass::status(key, ResourceState::Pending, None),
                })),
            }
        }
        all.sort_by(|one, other| one.key.cmp(&other.key));
        let mut diff_bytes = 0;
        for status in &mut all {
            status.repairs = self.repairs.get(&status.key).copied().unwrap_or(0);
            diff_bytes += status.diff.as_ref().map_or(0, String::len);
            status.diff.take_if(|_| diff_bytes > MAX_DIFFS);
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reconcile::Mode;
    use crate::resources::Stage;

    fn group(key: &str, stage: Stage) -> Arc<Group> {
        let has_actions = stage != Stage::PlainFile;
        let members = vec![(key.to_owned(), Goal::Gone)];
        Arc::new(Group { mode: Mode::Enforce, stage, has_actions, members, withdrawn: BTreeSet::new() })
    }

    /// The seconds at which one group gets a real attempt, if each ends in `state` and sets off the watcher.
    fn attempts(stage: Stage, state: ResourceState, repairs: bool, seconds: u64) -> Vec<u64> {
        let (began, mut schedule, mut times) = (Instant::now(), Schedule::default(), Vec::new());
        schedule.regroup(vec![group("a", stage)], false, began);
        for tick in 0..seconds * 100 {
            let now = began + Duration::from_millis(tick * 10);
            for (group, attempt) in schedule.start(now).0 {
                times.extend((attempt != Attempt::Wait).then_some(tick / 100));
                let repaired = Vec::from_iter(repairs.then(|| "a".to_owned()));
                let report = Report { statuses: vec![pass::status("a", state, None)], repaired, ..Report::default() };
                assert!(schedule.finish(&group, report, now));
                schedule.look_at("a", now);
            }
        }
        times
    }

    #[test]
    fn a_failure_is_tried_again_ever_more_slowly_whatever_the_watcher_says() {
        let times = attempts(Stage::PlainFile, ResourceState::Failed, false, 1200);
        assert_eq!(times, [0, 2, 6, 14, 30, 62, 126, 254, 510, 810, 1110]);
    }

    #[test]
    fn a_fight_over_a_file_slows_down_and_sooner_if_a_service_suffers() {
        let times = attempts(Stage::TriggeringFile, ResourceState::Converged, true, 200);
        assert_eq!(times, [0, 0, 0, 0, 1, 3, 7, 15, 31, 63, 123, 183]);
        let times = attempts(Stage::PlainFile, ResourceState::Converged, true, 60);
        assert_eq!(times.iter().filter(|second| **second >= 20).count(), 4);
    }

    #[test]
    fn a_later_stage_waits_for_an_earlier_one_but_not_for_ever() {
        let (now, mut schedule) = (Instant::now(), Schedule::default());
        schedule.regroup(vec![group("file", Stage::PlainFile), group("keepalived", Stage::Keepalived)], false, now);
        let (started, wake) = schedule.start(now);
        assert_eq!((started.len(), wake), (1, Some(now + PATIENCE)));
        assert_eq!(schedule.start(now + PATIENCE).0[0].0.stage, Stage::Keepalived);
    }
}
