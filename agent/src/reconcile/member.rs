//! One resource during one pass over its group: the journalled steps that move it between versions.

use anyhow::{Context, Result};
use muster_shared::desired::{OnRemove, Resource};

use super::action::Action;
use super::group::{Goal, Group};
use super::ledger::{Entry, Ledger};
use super::pass::Job;
use crate::resources::reserve::Reserve;
use crate::resources::{self, Detail, Kind, Machine, Original};

pub struct Member<'a> {
    machine: &'a Machine,
    ledger: &'a Ledger,
    group: &'a Group,
    pub key: &'a str,
    pub goal: &'a Goal,
    /// Ahead of the ledger until [`Self::save`].
    pub entry: Entry,
    /// The goal is not the last good version.
    pub is_changing: bool,
    /// It is known to be in place, so it is not looked at.
    pub is_sure: bool,
    /// This pass has begun to change it on the machine.
    pub touched: bool,
    /// This pass has put back what someone else changed.
    pub repaired: bool,
    /// The version that was applied last, and waits for [`Kind::activate`].
    pub to_activate: Option<Resource>,
    pub problem: Option<String>,
    pub remark: Option<String>,
}

impl<'a> Member<'a> {
    pub fn new(machine: &'a Machine, ledger: &'a Ledger, job: &'a Job, key: &'a str, goal: &'a Goal) -> Self {
        let (group, entry) = (&job.group, ledger.get(key));
        let is_changing = goal.is_change(Some(&entry));
        let is_at_rest = !is_changing && entry.tried.is_none() && entry.owed.is_empty();
        // Only for files does the watcher tell of every change.
        let is_sure = is_at_rest && !job.unsure.contains(key) && matches!(goal, Goal::Version(Resource::File(_)));
        let (touched, repaired, to_activate, problem, remark) = Default::default();
        Self {
            machine,
            ledger,
            group,
            key,
            goal,
            entry,
            is_changing,
            is_sure,
            touched,
            repaired,
            to_activate,
            problem,
            remark,
        }
    }

    pub fn wanted(&self) -> Option<&'a Resource> {
        if let Goal::Version(version) = self.goal { Some(version) } else { None }
    }

    /// Of the wanted version and those in the ledger.
    pub fn kinds(&self) -> impl Iterator<Item = &dyn Kind> {
        self.wanted().and_then(resources::kind).into_iter().chain(self.entry.kinds())
    }

    pub fn is_sensitive(&self) -> bool {
        self.kinds().any(Kind::is_sensitive)
    }

    pub fn is_kept_on_removal(&self) -> bool {
        !self.group.withdrawn.contains(self.key)
            && self.entry.kinds().next().is_some_and(|kind| kind.on_remove() == OnRemove::Keep)
    }

    pub fn save(&self) -> Result<()> {
        self.machine.reserve.lend(|| self.record())
    }

    /// [`Self::save`], within a step that has the reserve already or must not have it.
    fn record(&self) -> Result<()> {
        self.ledger.put(self.key, &self.entry)
    }

    /// Puts the goal on the machine. Until [`Self::commit`], [`Self::hold`] takes it back.
    pub fn advance(&mut self, sensitive: bool) -> Result<()> {
        let reserve = &self.machine.reserve;
        if reserve.is_rescuing() || self.wanted().is_none() {
            reserve.lend(|| self.put_goal(sensitive, None))
        } else {
            self.put_goal(sensitive, Some(reserve))
        }
    }

    /// What an undo would have to write.
    fn replaced_size(&self, original: &Original) -> u64 {
        match &self.entry.good {
            // It is in the ledger and in the file for nft too.
            Some(Resource::Firewall(spec)) => 4 * spec.ruleset.len() as u64,
            Some(good) => good.content().map_or(0, |content| content.size),
            None => original.size(),
        }
    }

    /// With a `reserve`, nothing is changed before that has the room to undo it.
    fn put_goal(&mut self, sensitive: bool, reserve: Option<&Reserve>) -> Result<()> {
        let Some(version) = self.wanted() else {
            return if self.is_kept_on_removal() { Ok(()) } else { self.restore() };
        };
        let kind = resources::kind(version).context("this agent cannot apply it")?;
        let is_new = self.entry.original.is_none();
        let is_leaving = |other: &str| self.group.members.iter().any(|(key, goal)| key == other && *goal == Goal::Gone);
        for path in kind.paths().into_iter().filter(|_| is_new) {
            self.ledger.places.claim(&self.machine.layout, self.key, path, is_leaving)?;
        }
        let mut original = self.entry.original.clone().map_or_else(|| kind.remember(self.machine), Ok)?;
        let differs = kind
            .remember_more(self.machine, &mut original)
            .and_then(|()| kind.compare(self.machine, Some(&original), Detail::Summary))
            .and_then(|difference| match difference {
                Some(_) => {
                    kind.validate(self.machine, &original, sensitive)?;
                    reserve.map_or(Ok(()), |reserve| reserve.secure(self.key, self.replaced_size(&original)))?;
                    Ok(difference)
                }
                None => Ok(None),
            })
            .inspect_err(|_| {
                if is_new {
                    original.discard(&self.machine.layout);
                }
            })?;
        let has_news = self.ledger.get(self.key).original.as_ref() != Some(&original);
        self.entry.original = Some(original.clone());
        self.entry.tried = Some(version.clone());
        let Some(difference) = differs else { return Ok(()) };

        self.touched = true;
        if difference.triggers {
            self.owe(Action::all_of(kind));
        }
        // With the original on record and nothing to follow, either version is safe to find after a crash.
        if has_news || !self.entry.owed.is_empty() {
            self.record()?;
        }
        self.to_activate = Some(version.clone());
        kind.apply(self.machine, &original)
    }

    /// Validates the version that is in place, now that its neighbours have changed.
    pub fn validate_again(&self, sensitive: bool) -> Result<()> {
        match (self.wanted().and_then(resources::kind), &self.entry.original) {
            (Some(kind), Some(original)) => kind.validate(self.machine, original, sensitive),
            _ => Ok(()),
        }
    }

    /// Makes the goal the last good version.
    pub fn commit(&mut self) -> Result<()> {
        if self.wanted().is_none() && self.is_kept_on_removal() {
            self.entry.kinds().flat_map(Kind::paths).try_for_each(|path| self.machine.files.let_go(path))?;
        }
        let mut original = self.wanted().and(self.entry.original.clone());
        if let (Some(kind), Some(original)) = (self.wanted().and_then(resources::kind), &mut original) {
            kind.forget_rest(self.machine, original);
        }
        let committed = Entry { original, good: self.wanted().cloned(), ..Entry::default() };
        self.machine.reserve.lend(|| self.ledger.put(self.key, &committed))?;
        self.entry = committed;
        Ok(())
    }

    /// Puts the last good version on the machine, or the original if there has been none.
    pub fn hold(&mut self) -> Result<()> {
        let reserve = &self.machine.reserve;
        reserve.lend(|| self.put_good())
    }

    fn put_good(&mut self) -> Result<()> {
        if self.is_sure {
            return Ok(());
        }
        let (Some(good), Some(original)) = (self.entry.good.clone(), self.entry.original.clone()) else {
            self.to_activate = None;
            self.restore()?;
            self.entry.original = None;
            return Ok(());
        };
        let kind = resources::kind(&good).context("this agent cannot apply it")?;
        let Some(difference) = kind.compare(self.machine, Some(&original), Detail::Summary)? else { return Ok(()) };
        // A unit that has come up since the comparison was starting then.
        let is_passing = || {
            kind.is_starting(self.machine)
                || matches!(kind.compare(self.machine, Some(&original), Detail::Summary), Ok(None))
        };
        let is_drift = !self.touched && self.entry.tried.is_none() && (difference.triggers || !is_passing());
        // When this pass undoes its own change, it has already settled what is owed for that.
        if difference.triggers && !self.touched {
            self.owe(Action::all_of(kind));
            self.record()?;
        }
        kind.apply(self.machine, &original)?;
        if is_drift {
            tracing::info!("{} was changed by someone else, and is put back: {}", self.key, difference.summary);
            self.repaired = true;
        }
        self.touched = true;
        self.to_activate = Some(good);
        Ok(())
    }

    /// Records that the pass has left it at its last good version, and whether its actions have run.
    pub fn settle(&mut self, actions_ran: bool) -> Result<()> {
        self.entry.resumed = 0;
        if self.problem.is_none() {
            if actions_ran {
                self.entry.owed.clear();
            }
            let good = self.entry.tried.take().and(self.entry.good.as_ref()).and_then(resources::kind);
            if let (Some(kind), Some(original)) = (good, &mut self.entry.original) {
                kind.forget_rest(self.machine, original);
            }
        }
        self.save()
    }

    fn restore(&mut self) -> Result<()> {
        let (Some(original), Some(version)) = (self.entry.original.clone(), self.entry.versions().next().cloned())
        else {
            return Ok(());
        };
        let kind = resources::kind(&version).context("this agent cannot remove it")?;
        if let Some(difference) = kind.compare_original(self.machine, &original, Detail::Summary)? {
            if difference.triggers && !self.touched {
                self.owe(Action::all_of(kind));
                self.record()?;
            }
            self.touched = true;
        }
        kind.restore(self.machine, &original)
    }

    fn owe(&mut self, actions: Vec<Action>) {
        self.entry.owed = Action::in_order(self.entry.owed.iter().chain(&actions));
    }
}
