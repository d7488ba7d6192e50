//! What the schedule knows of one group.

use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_shared::report::{ResourceState, ResourceStatus};

use super::group::{Goal, Group};
use super::order::Step;
use crate::resources::Stage;

/// Repairs that follow each other within this time are a fight with another program.
const TRUCE: Duration = Duration::from_secs(5);

pub struct Slot {
    pub group: Arc<Group>,
    pub born: Instant,
    /// See [`Step::since`].
    pub since: Option<u64>,
    /// `None` until a pass has seen this goal.
    pub statuses: Option<Vec<ResourceStatus>>,
    /// What is said of its change while an earlier step holds that up.
    pub waits: Option<(ResourceState, String)>,
    /// Its last pass left the change for later.
    pub is_behind: bool,
    pub due: Option<Instant>,
    pub again: bool,
    pub awaits_content: bool,
    pub failures: u32,
    pub retry_at: Option<Instant>,
    /// Repairs in a row, and until when the next must wait.
    fight: Option<(u32, Instant)>,
}

impl Slot {
    pub fn new(group: Arc<Group>, again: bool, now: Instant) -> Self {
        let (since, statuses, waits, is_behind, awaits_content, failures, retry_at, fight) = Default::default();
        let (born, due) = (now, Some(now));
        Self { group, born, since, statuses, waits, is_behind, due, again, awaits_content, failures, retry_at, fight }
    }

    pub fn step(&self) -> Step {
        Step { since: self.since, ..self.group.step() }
    }

    pub fn name(&self) -> &str {
        self.group.keys().next().map_or("", String::as_str)
    }

    pub fn is_settled(&self) -> bool {
        matches!(self.waits, Some((ResourceState::Failed, _)))
            || self.statuses.as_ref().is_some_and(|all| all.iter().all(|status| status.state != ResourceState::Pending))
    }

    /// Whether a later step may fall with its change. Thousands of plain files that fail need no comparing.
    pub fn can_be_needed(&self) -> bool {
        self.since.is_some()
            && (matches!(self.group.stage, Stage::EarlyFile | Stage::Packages) || !self.group.units.is_empty())
    }

    /// The first member that has failed or was reverted.
    pub fn failure(&self) -> Option<&ResourceStatus> {
        self.statuses.iter().flatten().find(|it| matches!(it.state, ResourceState::Failed | ResourceState::Reverted))
    }

    pub fn look_at(&mut self, when: Instant) {
        let when = self.fight.map_or(when, |(_, until)| when.max(until));
        self.due = Some(self.due.map_or(when, |due| due.min(when)));
    }

    pub fn next_pass(&self) -> Option<Instant> {
        self.due.into_iter().chain(self.retry_at).min()
    }

    pub fn note_repair(&mut self, now: Instant) {
        let rounds = self.fight.filter(|(_, until)| now < *until + TRUCE).map_or(0, |(rounds, _)| rounds) + 1;
        // A repair that disturbs a service is worth much less haste than one that does not.
        let (free, first, most) = if self.group.has_actions { (3, 1000, 60_000) } else { (50, 100, 10_000) };
        let pause = rounds.checked_sub(free + 1).map_or(0, |excess| (first << excess.min(10)).min(most));
        let until = now + Duration::from_millis(pause);
        self.fight = Some((rounds, until));
        self.due = self.due.map(|due| due.max(until));
    }

    pub fn report(&self, all: &mut Vec<ResourceStatus>) {
        let first = all.len();
        match &self.statuses {
            Some(statuses) => all.extend(statuses.iter().cloned()),
            None => all.extend(self.group.members.iter().map(|(key, goal)| match goal {
                Goal::Standing(state, why) => ResourceStatus::new(key, *state, Some(why.clone())),
                _ => ResourceStatus::new(key, ResourceState::Pending, None),
            })),
        }
        let Some((state, why)) = &self.waits else { return };
        for status in all[first..].iter_mut().filter(|status| status.state == ResourceState::Pending) {
            *status = ResourceStatus::new(&status.key, *state, Some(why.clone()));
        }
    }
}
