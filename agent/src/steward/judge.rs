//! Feeds the trial of a change with what the reconciler and the link have seen, and acts on its steps.

use std::time::Duration;

use muster_shared::report::ResourceState;
use tokio::time::Instant;

use super::Steward;
use super::probe::Question;
use super::trial::{Seen, Stage, Step};
use crate::news;
use crate::reconcile::Outcome;

const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(3);

impl Steward {
    /// Moves the trial on, and says when to look again.
    pub(super) fn judge(&mut self, mut answer: Option<Question>) -> Option<Instant> {
        let (question, timer) = loop {
            let Some(mandate) = &mut self.custody.mandate else { break (None, None) };
            let (timeout, revision) = (mandate.confirm_timeout(), mandate.header.revision);
            let outcome = self.wiring.outcomes.borrow();
            if outcome.serial == self.serial && mandate.try_deferred(&outcome.resources) {
                self.custody.save_trial();
                continue;
            }
            let Some(trial) = &mut mandate.trial else { break (None, None) };
            let (changed, applied) = progress(&outcome, self.serial, trial.stage);
            let failed =
                outcome.resources.iter().filter(|r| matches!(r.state, ResourceState::Failed | ResourceState::Reverted));
            let failed = failed.map(|status| status.key.clone()).collect();
            drop(outcome);
            if self.paused_until.is_some() {
                trial.suspend();
                break (None, None);
            }
            let question = Question { serial: self.serial, applied, interval: LONGEST_PROBE_INTERVAL.min(timeout / 4) };
            let (reached, linked) = (answer.take() == Some(question), self.wiring.link.borrow().session().is_some());
            if reached && !linked {
                self.wiring.wake_link.notify_one();
            }
            match trial.advance(Seen { changed, applied, reached, linked }, timeout, Instant::now()) {
                Step::Wait(timer) => break (trial.wants_handshakes().then_some(question), timer),
                Step::Confirmed => {
                    mandate.confirm(&failed);
                    self.custody.save_trial();
                }
                Step::Moved => {
                    let stage = trial.stage;
                    if stage != Stage::Resting {
                        tracing::warn!("{}", trial.describe(revision, timeout));
                    }
                    self.custody.save_trial();
                    if matches!(stage, Stage::Trying | Stage::Undone) {
                        self.aim(true);
                    }
                }
            }
        };
        news::publish(&self.wiring.questions, question);
        timer
    }
}

/// Whether the target has changed the machine, and whether it has no more changes to make.
pub(super) fn progress(outcome: &Outcome, serial: u64, stage: Stage) -> (bool, bool) {
    let is_pending = stage == Stage::Trying && outcome.resources.iter().any(|r| r.state == ResourceState::Pending);
    (outcome.serial == serial && outcome.changed, outcome.serial == serial && outcome.applied && !is_pending)
}
