//! The trial of a group's change: write, run the triggers, and then commit or revert.

use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use muster_shared::desired::Resource;
use muster_shared::report::{MAX_MESSAGE, ResourceState};
use muster_shared::text;

use super::{Attempt, MAX_RESUMED, Pass, Setback, abreast, describe};
use crate::reconcile::action::Action;
use crate::reconcile::group::Goal;
use crate::reconcile::ledger::Rejection;
use crate::reconcile::member::Member;
use crate::resources::{Kind, Stage};

impl Pass<'_> {
    pub(super) fn try_change(&mut self) -> Result<(), Setback> {
        let owed_before: Vec<_> = self.members.iter().map(|member| member.entry.owed.clone()).collect();
        if let Err((culprit, error)) = self.advance() {
            // No service has been told of the files written so far, so none needs telling that they are back.
            for (member, owed) in self.members.iter_mut().zip(owed_before) {
                if member.is_changing && member.touched {
                    member.entry.owed = owed;
                }
            }
            self.hold(Attempt::Usual);
            return Err(Setback { state: ResourceState::Failed, why: describe(&error), culprit: Some(culprit) });
        }
        self.report.changed = self.members.iter().any(|member| member.is_changing && member.touched);

        let mut recovery = Vec::new();
        if let Err(error) = self.run_actions(&mut recovery) {
            return Err(self.revert(&error, recovery));
        }
        abreast::each(&mut self.members, &|_, member| {
            // Power fails here: those not yet committed still owe their actions, which run once more.
            let saved = if member.is_changing { member.commit() } else { member.settle(true) };
            member.problem = member.problem.take().or(saved.err().as_ref().map(describe));
        });
        Ok(())
    }

    /// Puts each goal on the machine, up to the first member that fails.
    fn advance(&mut self) -> Result<(), (usize, anyhow::Error)> {
        let (sensitive, failure) = (self.sensitive, OnceLock::new());
        let (mut first, mut is_unchecked) = (0, false);
        // Files with no validator do not depend on each other, but a path may have to be given up before it is taken.
        let lane = |member: &Member| match member.goal {
            Goal::Version(Resource::File(file)) if file.validate.is_none() => Some(file.stage()),
            _ => None,
        };
        for run in self.members.chunk_by_mut(|one, next| lane(one).is_some() && lane(one) == lane(next)) {
            abreast::each(run, &|index, member| match (failure.get(), member.is_changing) {
                (Some(_), _) => {}
                (None, true) => _ = member.advance(sensitive).map_err(|error| failure.set((first + index, error))),
                (None, false) => member.problem = member.hold().err().as_ref().map(describe),
            });
            if failure.get().is_some() {
                break;
            }
            for (index, member) in run.iter().enumerate() {
                // What is owed tells of a write that a crash has parted from its validation.
                let is_written = member.is_changing && (member.touched || !member.entry.owed.is_empty());
                is_unchecked |= is_written && member.kinds().all(|kind| kind.stage() < Stage::ValidatedFile);
                // A file with no validator of its own is likely to be included by one that has.
                if is_unchecked && !(member.is_changing && member.touched) && member.problem.is_none() {
                    member.validate_again(sensitive).map_err(|error| (first + index, error))?;
                }
            }
            first += run.len();
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Runs what is owed up to the first failure. `recovery` collects what would undo that, given the old files.
    fn run_actions(&mut self, recovery: &mut Vec<Action>) -> Result<()> {
        let actions = Action::in_order(self.members.iter().flat_map(|member| &member.entry.owed));
        if !actions.is_empty() && self.members.iter().any(|member| member.entry.resumed > MAX_RESUMED) {
            return Err(anyhow!("the agent was stopped each time that it ran the triggers"));
        }
        for action in actions {
            let result = self.run_action(&action, |member| member.is_changing && member.wanted().is_none());
            recovery.push(if result.is_ok() { action } else { action.recovery() });
            result?;
        }
        (0..self.members.len()).try_for_each(|index| self.activate(index))
    }

    fn revert(&mut self, error: &anyhow::Error, recovery: Vec<Action>) -> Setback {
        let mut rejection = Rejection { fingerprint: self.group.fingerprint(), reason: describe(error) };
        tracing::warn!("putting the last good version back: {}", text::one_line(&rejection.reason));
        for member in self.members.iter_mut().filter(|member| member.is_changing) {
            member.entry.rejected = Some(rejection.clone());
            member.entry.owed = recovery.clone();
            member.entry.resumed = 0;
            member.touched = true;
            // Power fails after the first of these: the next start finds the group rejected, and finishes the revert.
            let _ = member.save();
        }
        self.members.iter_mut().for_each(|member| member.entry.resumed = 0);
        if let Some(also) = self.hold(Attempt::Usual) {
            let [first, second] = [&rejection.reason, &also].map(|why| text::clip(why, MAX_MESSAGE / 2 - 50));
            rejection.reason = format!("{first}\nwith the old version back, {second}");
            for member in self.members.iter_mut().filter(|member| member.is_changing) {
                member.entry.rejected = Some(rejection.clone());
                let _ = member.save();
            }
        }
        Setback { state: ResourceState::Reverted, why: rejection.reason, culprit: None }
    }
}
