//! One pass over one group. Every change is a trial: validate, apply, run the triggers, else put the last good back.

mod abreast;
mod observe;

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use muster_shared::desired::{Resource, ResourceKey};
use muster_shared::report::{MAX_MESSAGE, ResourceState, ResourceStatus};
use muster_shared::text;

use super::Mode;
use super::action::{Action, Occasion};
use super::drift::Watcher;
use super::group::{Goal, Group};
use super::ledger::{Ledger, Rejection};
use super::member::Member;
use crate::resources::{self, Kind, Machine, Stage};

/// A trigger that takes the agent down with it, as a reboot does, would otherwise run for ever.
const MAX_RESUMED: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    /// The last pass failed a short while ago. Only put drift back.
    Wait,
    /// An earlier step is not done. Only put drift back.
    Behind,
    Usual,
    /// Try even a change that was reverted.
    Again,
}

pub struct Job {
    pub group: Arc<Group>,
    pub attempt: Attempt,
    /// The members that somebody else may have changed since a pass last saw them.
    pub unsure: BTreeSet<ResourceKey>,
}

#[derive(Debug, Default)]
pub struct Report {
    pub statuses: Vec<ResourceStatus>,
    pub repaired: Vec<ResourceKey>,
    /// The machine was changed, other than by a repair.
    pub changed: bool,
    /// The change is not in effect.
    pub is_unfinished: bool,
    pub awaits_content: bool,
}

/// Why a group's change is not in effect.
struct Setback {
    state: ResourceState,
    why: String,
    /// The member to blame, if it is one rather than all.
    culprit: Option<usize>,
}

struct Pass<'a> {
    machine: &'a Machine,
    group: &'a Group,
    members: Vec<Member<'a>>,
    /// Some member is, so no program's output may be quoted.
    sensitive: bool,
    report: Report,
}

pub fn run(machine: &Machine, ledger: &Ledger, watcher: &Watcher, job: &Job) -> Report {
    let group = &*job.group;
    let members: Vec<_> =
        group.members.iter().map(|(key, goal)| Member::new(machine, ledger, job, key, goal)).collect();
    let sensitive = members.iter().any(Member::is_sensitive);
    let mut pass = Pass { machine, group, members, sensitive, report: Report::default() };
    // Watching before looking leaves no moment in which a change goes unseen.
    for member in pass.members.iter().filter(|member| group.mode != Mode::LetGo && !member.is_sure) {
        member.kinds().flat_map(Kind::paths).for_each(|path| watcher.watch(&machine.layout, member.key, path));
    }
    match group.mode {
        Mode::Enforce | Mode::Rescue => pass.enforce(job.attempt),
        Mode::Observe => pass.observe(),
        Mode::LetGo => {
            let forget = |key: &&str| machine.files.let_go_of_all().and_then(|()| ledger.forget(key)).err();
            let keys = pass.members.iter().map(|member| member.key);
            let failures =
                keys.filter_map(|key| Some(status(key, ResourceState::Failed, Some(describe(&forget(&key)?)))));
            pass.report.statuses = failures.collect();
        }
    }
    let unowned = pass.members.iter().filter(|member| member.is_changing && member.entry.original.is_none());
    unowned.for_each(|member| ledger.places.release(member.key));
    pass.report
}

impl Pass<'_> {
    fn enforce(&mut self, attempt: Attempt) {
        let group = self.group;
        let fingerprint = LazyCell::new(|| group.fingerprint());
        let was_interrupted = attempt != Attempt::Wait && self.note_interruption();
        for member in &mut self.members {
            let stands = member.is_changing && attempt != Attempt::Again;
            member.entry.rejected.take_if(|rejected| !stands || rejected.of != *fingerprint);
        }
        let rejection = self.members.iter().find_map(|member| member.entry.rejected.as_ref());
        let setback = if let Some(rejection) = rejection {
            Some(Setback { state: ResourceState::Reverted, why: rejection.why.clone(), culprit: None })
        } else if !self.members.iter().any(|member| member.is_changing) {
            None
        } else if attempt == Attempt::Behind {
            Some(Setback { state: ResourceState::Pending, why: "it waits for its turn".to_owned(), culprit: None })
        } else if let Some(missing) = self.missing_content(|member| member.is_changing) {
            Some(missing)
        } else if attempt == Attempt::Wait {
            Some(Setback { state: ResourceState::Failed, why: "it will be tried again".to_owned(), culprit: None })
        } else {
            let tried = self.try_change();
            self.report.changed |= was_interrupted && tried.is_ok();
            return self.conclude(tried.err());
        };
        self.hold(attempt);
        self.conclude(setback);
    }

    /// Counts a pass that finds actions owed. One that sees them through resets the count.
    fn note_interruption(&mut self) -> bool {
        let owing = self.members.iter_mut().find(|member| !member.entry.owed.is_empty());
        owing
            .map(|member| {
                member.entry.resumed += 1;
                // If the disk is full, the actions still deserve their run.
                let _ = member.save();
            })
            .is_some()
    }

    fn missing_content(&mut self, among: impl Fn(&Member) -> bool) -> Option<Setback> {
        let blobs = &self.machine.blobs;
        let missing =
            self.members.iter().enumerate().filter(|(_, member)| among(member)).filter_map(|(index, member)| {
                let content = member.wanted()?.content().filter(|content| !blobs.has(*content))?;
                let (state, why) = match blobs.obstacle(content.hash) {
                    Some(obstacle) => (ResourceState::Failed, obstacle),
                    None => {
                        (ResourceState::Pending, format!("its content ({}) is on its way", text::bytes(content.size)))
                    }
                };
                Some(Setback { state, why, culprit: Some(index) })
            });
        let worst = missing.min_by_key(|setback| setback.state == ResourceState::Pending);
        self.report.awaits_content |= worst.is_some();
        worst
    }

    fn try_change(&mut self) -> Result<(), Setback> {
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

    fn run_action(&mut self, action: &Action, is_gone: impl Fn(&Member) -> bool) -> Result<()> {
        let owes = |member: &Member| member.entry.owed.iter().any(|owed| owed.subject() == action.subject());
        let removal = self.members.iter().filter(|member| owes(member)).all(is_gone);
        if let Some(remark) = action.run(self.machine, Occasion { removal, sensitive: self.sensitive })? {
            self.members
                .iter_mut()
                .filter(|member| owes(member))
                .for_each(|member| member.remark = Some(remark.clone()));
        }
        Ok(())
    }

    fn activate(&mut self, index: usize) -> Result<()> {
        let version = self.members[index].to_activate.take();
        version.as_ref().and_then(resources::kind).map_or(Ok(()), |kind| kind.activate(self.machine, self.sensitive))
    }

    fn revert(&mut self, error: &anyhow::Error, recovery: Vec<Action>) -> Setback {
        let mut rejection = Rejection { of: self.group.fingerprint(), why: describe(error) };
        tracing::warn!("putting the last good version back: {}", text::one_line(&rejection.why));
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
            let [first, second] = [&rejection.why, &also].map(|why| text::clip(why, MAX_MESSAGE / 2 - 50));
            rejection.why = format!("{first}\nwith the old version back, {second}");
            for member in self.members.iter_mut().filter(|member| member.is_changing) {
                member.entry.rejected = Some(rejection.clone());
                let _ = member.save();
            }
        }
        Setback { state: ResourceState::Reverted, why: rejection.why, culprit: None }
    }

    /// Enforces the last good versions, and runs what is owed. Returns how the recovery from a revert failed, if it did.
    fn hold(&mut self, attempt: Attempt) -> Option<String> {
        // What never was good goes first: a good version may need its path.
        let mut order: Vec<_> = self.members.iter_mut().collect();
        order.sort_by_key(|member| member.entry.good.is_some());
        for member in order {
            member.problem = member.hold().err().as_ref().map(describe);
            let content = member.entry.good.as_ref().and_then(Resource::content);
            self.report.awaits_content |=
                !member.is_sure && content.is_some_and(|content| !self.machine.blobs.has(content));
        }
        let is_half_undone = self.members.iter().any(|member| member.problem.is_some() && member.entry.tried.is_some());
        let is_due = attempt != Attempt::Wait || self.members.iter().any(|member| member.touched);
        let is_recovery = self.members.iter().any(|member| member.entry.rejected.is_some() && !member.repaired);
        let gives_up = self.members.iter().any(|member| member.entry.resumed > MAX_RESUMED);

        let mut failure = None;
        if is_due && !is_half_undone {
            let owed = self.members.iter().filter(|member| !gives_up && member.problem.is_none());
            for action in Action::in_order(owed.flat_map(|member| &member.entry.owed)) {
                failure = failure.or(self.run_action(&action, |member| member.entry.good.is_none()).err());
            }
            for index in 0..self.members.len() {
                if let Err(error) = self.activate(index) {
                    self.members[index].problem = Some(describe(&error));
                }
            }
        }
        let failure = failure.as_ref().map(describe);
        // A recovery is tried once. After a repair, a failed trigger stays owed and is tried again.
        let is_done = is_due && !is_half_undone && (failure.is_none() || is_recovery);
        for member in &mut self.members {
            let saved = member.settle(is_done).err().as_ref().map(describe);
            let unfinished =
                member.entry.owed.first().map(|owed| failure.clone().unwrap_or(format!("{owed} is still due")));
            member.problem = member.problem.take().or(unfinished).or(saved);
        }
        failure.filter(|_| is_recovery)
    }

    fn conclude(&mut self, setback: Option<Setback>) {
        self.report.is_unfinished = setback.is_some();
        for (index, member) in self.members.iter().enumerate() {
            self.report.repaired.extend(member.repaired.then(|| member.key.to_owned()));
            let (state, message) = match (setback.as_ref().filter(|_| member.is_changing), &member.problem, member.goal)
            {
                (Some(Setback { state: ResourceState::Reverted, why, .. }), Some(problem), _) => {
                    (ResourceState::Failed, Some(format!("the last good version is not back: {problem}\n{why}")))
                }
                (Some(Setback { state, why, culprit: Some(culprit) }), ..) if *culprit != index => {
                    (*state, Some(format!("it changes together with {}: {why}", self.members[*culprit].key)))
                }
                (Some(setback), ..) => (setback.state, Some(setback.why.clone())),
                (None, Some(problem), _) => (ResourceState::Failed, Some(problem.clone())),
                (None, None, Goal::Gone) => continue,
                (None, None, Goal::Standing(state, why)) => (*state, Some(why.clone())),
                (None, None, Goal::Version(_)) => {
                    let left_out = member.kinds().next().and_then(|kind| kind.remark(self.machine));
                    (ResourceState::Converged, left_out.or(member.remark.clone()))
                }
            };
            self.report.statuses.push(status(member.key, state, message));
        }
    }
}

fn describe(error: &anyhow::Error) -> String {
    text::clip(&format!("{error:#}"), MAX_MESSAGE - '…'.len_utf8())
}

pub fn status(key: &str, state: ResourceState, message: Option<String>) -> ResourceStatus {
    let message = message.map(|message| text::clip(&message, MAX_MESSAGE - '…'.len_utf8()));
    ResourceStatus { key: key.to_owned(), state, message, diff: None, repairs: 0 }
}
