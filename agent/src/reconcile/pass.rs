//! One pass over one group. Every change is a trial: validate, apply, run the triggers, else put the last good back.

mod abreast;
mod change;
mod hold;
mod observe;

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use muster_shared::desired::ResourceKey;
use muster_shared::report::{self, ResourceState, ResourceStatus};
use muster_shared::text;

use super::Mode;
use super::action::{Action, Occasion};
use super::drift::Watcher;
use super::group::{Goal, Group};
use super::ledger::Ledger;
use super::member::Member;
use crate::resources::{self, Kind, Machine};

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
            let forget = |key: &&str| machine.files.directories.let_go_of_all().and_then(|()| ledger.forget(key)).err();
            let keys = pass.members.iter().map(|member| member.key);
            let failures = keys.filter_map(|key| {
                Some(ResourceStatus::new(key, ResourceState::Failed, Some(describe(&forget(&key)?))))
            });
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
            member.entry.rejected.take_if(|rejected| !stands || rejected.fingerprint != *fingerprint);
        }
        let rejection = self.members.iter().find_map(|member| member.entry.rejected.as_ref());
        let setback = if let Some(rejection) = rejection {
            Some(Setback { state: ResourceState::Reverted, why: rejection.reason.clone(), culprit: None })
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
            self.report.statuses.push(ResourceStatus::new(member.key, state, message));
        }
    }
}

fn describe(error: &anyhow::Error) -> String {
    report::message(&format!("{error:#}"))
}
