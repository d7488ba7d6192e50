//! New revisions: from an apply, a rollback, a retry, or a change of the wanted agent.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_shared::blob::{Blob, Hash};
use muster_shared::names::{Commit, NodeId};
use muster_shared::stamp::Stamp;
use muster_shared::text;
use serde::{Deserialize, Serialize};

use super::{Engine, Refusal};
use crate::fleet::Fleet;
use crate::plan::preview::{Plan, Preview, Read};
use crate::plan::render::Rendered;
use crate::plan::reshape::reshape;
use crate::world::{AgentBinary, Author, EventKind, Node, Now, Pins, Revision, Rollout, RolloutState, WantedAgent};

/// What somebody wants the fleet to be.
#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Proposal {
    /// A fleet file as the command line has read it, in a form that only Muster writes.
    Fleet(#[schemars(with = "serde_json::Map<String, serde_json::Value>")] Box<Fleet>),
    /// What an earlier revision said. With no number, the last one that went out whole before the latest.
    Rollback(Option<u64>),
}

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Applied {
    pub plan: Plan,
    /// The revision to wait for, which is not a new one if nothing changed.
    pub revision: u64,
}

/// A proposal, worked out against the world.
pub struct Draft {
    pub plan: Plan,
    pub revision: Revision,
    revises: bool,
    reshaped: BTreeMap<NodeId, Node>,
}

impl Engine {
    pub fn draft(&self, proposal: Proposal, author: &Author, read: Read<'_>, now: Now) -> Result<Draft, Refusal> {
        self.work_out(proposal, author, read, None, now)
    }

    /// `blind`: the desired states to compare with, if templates are to get stand-ins for secrets.
    pub(super) fn work_out(
        &self,
        proposal: Proposal,
        author: &Author,
        read: Read<'_>,
        blind: Option<&BTreeMap<NodeId, Arc<Rendered>>>,
        now: Now,
    ) -> Result<Draft, Refusal> {
        let mut warnings = crate::plan::recovery::warnings(&self.world);
        let (fleet, agent, pins, summary) = match proposal {
            Proposal::Fleet(fleet) => {
                let agent = self.agent_for(&fleet, &mut warnings)?;
                let pins = self.newest_pins(&fleet);
                (Arc::from(fleet), agent, pins, "apply".to_owned())
            }
            Proposal::Rollback(number) => {
                let earlier = self.rollback_target(number)?;
                (
                    earlier.fleet.clone(),
                    self.carry_on(earlier.agent.clone()),
                    earlier.pins.clone(),
                    format!("rollback to revision {}", earlier.number),
                )
            }
        };
        self.check_secrets(&fleet, &pins)?;
        let reshaped = reshape(&self.world, &fleet).map_err(Refusal::Conflict)?;
        self.check_protection(&reshaped, &fleet)?;
        let revises = self.needs_revision()
            || !self.world.latest().is_some_and(|(latest, rollout)| {
                let going =
                    matches!(rollout.state, RolloutState::Running | RolloutState::Done) && rollout.setbacks.is_empty();
                going
                    && latest.fleet == fleet
                    && latest.agent == agent
                    && latest.pins == pins
                    && self.world.fleet() == Some(&fleet)
            });
        let mut revision = self.next_revision(fleet, agent, pins, author, summary, now);
        self.check_vips(&revision, &mut warnings)?;
        self.check_floating_ips(&revision.fleet)?;
        if self.world.control.frozen_by.is_some() {
            warnings.push("the fleet is frozen, so nothing moves before `muster thaw`".to_owned());
        }
        let salt = self.vault.fingerprint("plans", &[]);
        let preview = Preview {
            world: &self.world,
            outputs: blind.unwrap_or(&self.outputs),
            is_blind: blind.is_some(),
            proposal: &revision,
            reshaped: &reshaped,
            read,
            salt,
            now,
        };
        let plan = preview.plan(revises, warnings);
        let mut subjects: Vec<_> = plan.changes.iter().map(|change| change.subject.as_str()).collect();
        subjects.dedup();
        if !subjects.is_empty() {
            revision.summary = text::clip(&format!("{}: {}", revision.summary, subjects.join(", ")), 200);
        }
        Ok(Draft { plan, revision, revises, reshaped })
    }

    /// `seen` is the fingerprint of the plan that the author agreed to, if they were shown one.
    pub fn apply(
        &mut self,
        draft: Draft,
        seen: Option<Hash>,
        at_once: bool,
        allow_destroy: bool,
        now: Now,
    ) -> Result<Applied, Refusal> {
        let Draft { plan, revision, revises, reshaped } = draft;
        if seen.is_some_and(|seen| seen != plan.fingerprint) {
            return Err(Refusal::Conflict(
                "the plan is stale: the fleet has changed since it was made; plan again".into(),
            ));
        }
        if let Some(change) = plan.changes.iter().find(|change| change.destroys && !allow_destroy) {
            let what = format!("{} ({})", change.subject, change.details.join("; "));
            return Err(Refusal::Conflict(format!(
                "this cannot be undone: {what}; nothing was applied, and --allow-destroy allows it"
            )));
        }

        self.check_recovery(&revision.fleet, allow_destroy)?;
        let fleet = revision.fleet.clone();
        if revises {
            self.world.control.update(|control| control.pools_from = revision.number);
            self.adopt(revision, Rollout::new(RolloutState::Running, at_once), now);
        }
        let number = self.world.latest().map_or(0, |(latest, _)| latest.number);
        self.world.rollouts.update(&number, |rollout| rollout.at_once |= at_once && rollout.state.is_open());
        for (id, node) in reshaped {
            self.replace_node(&id, Some(node));
        }
        self.take_on(number, now);
        self.follow_renamed_pools(&fleet);
        self.follow_cloud_pools(&fleet);
        self.forget_machine_troubles();
        self.retry_failures(now);
        Ok(Applied { plan, revision: number })
    }

    fn check_protection(&self, reshaped: &BTreeMap<NodeId, Node>, fleet: &Fleet) -> Result<(), Refusal> {
        let outgoing =
            self.world.nodes.values().rev().filter_map(|node| Some((&node.pool, node.upkeep.replacement.as_ref()?)));
        let outgoing: BTreeMap<_, _> = outgoing.collect();
        let is_protected = |node: &Node| {
            let pool = fleet.pools.get(&node.pool).or_else(|| self.world.fleet()?.pools.get(&node.pool));

            // The successor of a replacement that is called off has never had a place of its own.
            let is_successor = outgoing
                .get(&node.pool)
                .is_some_and(|replacement| !replacement.by_name && node.serial > replacement.after_serial);
            node.key.is_some()
                && !self.world.is_singled_out(node)
                && !is_successor
                && pool.is_some_and(|pool| pool.protect)
        };
        match reshaped.values().find(|node| node.leaving && is_protected(node)) {
            Some(Node { pool, name, .. }) => Err(Refusal::Conflict(format!(
                "pool {pool} is protected, and this would take {name} from it; `muster node remove {name}` does that by name"
            ))),
            None => Ok(()),
        }
    }

    fn rollback_target(&self, number: Option<u64>) -> Result<&Revision, Refusal> {
        let before_latest = || self.world.rollouts.iter().rev().skip(1).find(|(_, rollout)| rollout.went_out_whole());
        let Some(number) = number.or_else(|| before_latest().map(|(number, _)| *number)) else {
            return Err(Refusal::Conflict(
                "no earlier revision went out whole, so there is none to roll back to".into(),
            ));
        };
        let revision = self.world.revisions.get(&number);
        revision.ok_or_else(|| {
            Refusal::NotFound(format!("there is no revision {number}; `muster history` lists those that are kept"))
        })
    }

    fn next_number(&self) -> u64 {
        self.world.latest().map_or(1, |(latest, _)| latest.number + 1)
    }

    pub(super) fn next_revision(
        &self,
        fleet: Arc<Fleet>,
        agent: WantedAgent,
        pins: Pins,
        author: &Author,
        summary: String,
        now: Now,
    ) -> Revision {
        let (number, author, secrets) = (self.next_number(), author.clone(), Default::default());
        let revision = Revision { number, created_at: now.wall, author, summary, fleet, agent, pins, secrets };
        self.unseal(&revision);
        revision
    }

    pub(super) fn adopt(&mut self, revision: Revision, rollout: Rollout, now: Now) {
        let number = revision.number;
        if let Some((open, _)) = self.world.latest().filter(|(_, rollout)| rollout.state.is_open()) {
            let open = open.number;
            self.world.rollouts.update(&open, |rollout| {
                (rollout.state, rollout.ended_at) = (RolloutState::Superseded, Some(now.wall));
                rollout.message = Some(format!("superseded by revision {number}"));
            });
        }
        if revision.agent.asked_in == number {
            self.world
                .releases
                .update_where(|release| release.stamp.commit == revision.agent.commit, |release| release.failed = None);
        }
        self.world.record(
            now,
            EventKind::Revision,
            Some(&revision.author),
            None,
            &format!("revision {number}: {}", revision.summary),
        );
        self.world.transit.update(|transit| transit.passed.clear());
        self.world.revisions.insert(number, revision);
        self.world.rollouts.insert(number, rollout);
        self.reconsider_all();
        self.collect(now);
    }

    /// The agent of this commit, as if it were asked for now.
    fn resolve(&self, typed: Option<&Commit>) -> Result<WantedAgent, Refusal> {
        let typed = typed.unwrap_or(self.default_commit());
        let known = self.world.releases.values().map(|release| &release.stamp.commit).chain([&self.commit]);
        let matching: BTreeSet<_> = known.filter(|commit| commit.answers_to(typed)).collect();
        if matching.len() > 1 && !matching.contains(typed) {
            return Err(Refusal::Conflict(format!(
                "{typed} abbreviates several commits; `muster release list` shows them"
            )));
        }
        let commit = matching.get(typed).or(matching.first()).copied().unwrap_or(typed).clone();
        let binaries = self.world.releases.values().filter(|release| release.stamp.commit == commit);
        let binaries = binaries.map(|release| (release.stamp.arch.clone(), release.blob)).collect();
        Ok(WantedAgent { commit, binaries, asked_in: self.next_number() })
    }

    /// Wanting the build that is wanted already is not asking for it anew.
    fn carry_on(&self, agent: WantedAgent) -> WantedAgent {
        let goal = self.world.goal().map(|(goal, _)| &goal.agent).filter(|wanted| wanted.is_same_build(&agent));
        WantedAgent { asked_in: goal.map_or(self.next_number(), |wanted| wanted.asked_in), ..agent }
    }

    fn agent_for(&self, fleet: &Fleet, warnings: &mut Vec<String>) -> Result<WantedAgent, Refusal> {
        let agent = self.carry_on(self.resolve(fleet.commit.as_ref())?);
        let commit = agent.commit.short();
        if agent.binaries.is_empty() {
            warnings.push(format!("there is no agent binary of commit {commit}; `muster release add` registers one"));
        }
        let releases = self.world.releases.values().filter(|release| release.stamp.commit == agent.commit);
        let failure = releases.filter_map(|release| release.failed.as_ref()).next();
        let Some(failure) = failure.filter(|_| agent.asked_in == self.next_number()) else { return Ok(agent) };
        match self.world.goal() {
            // A file that names no commit does not ask for one.
            Some((goal, _)) if fleet.commit.is_none() => {
                let (stays, again) = (goal.agent.commit.short(), format!("[agent] commit = \"{commit}\""));
                warnings.push(format!(
                    "agents stay on {stays}, because {commit} failed ({failure}); {again} tries it again"
                ));
                Ok(goal.agent.clone())
            }
            _ => {
                warnings.push(format!("agent {commit} failed before, and is tried again ({failure})"));
                Ok(agent)
            }
        }
    }

    /// The latest revision once more, as a new one.
    pub(super) fn try_again(&mut self, author: &Author, now: Now) {
        let Some((latest, _)) = self.world.latest() else { return };
        let agent = self.resolve(Some(&latest.agent.commit)).unwrap_or_else(|_| latest.agent.clone());
        let summary = format!("revision {} again", latest.number);
        let revision = self.next_revision(latest.fleet.clone(), agent, self.mended_pins(latest), author, summary, now);
        self.adopt(revision, Rollout::new(RolloutState::Running, false), now);
    }

    /// Rolls out the build of `commit`, if that is what the fleet should run and does not.
    fn want(&mut self, commit: &Commit, author: &Author, cause: &str, now: Now) {
        let Some((goal, rollout)) = self.world.goal() else { return };
        let Ok(agent) = self.resolve(goal.fleet.commit.as_ref()) else { return };
        if agent.commit != *commit || agent.is_same_build(&goal.agent) {
            return;
        }
        let state = if rollout.state == RolloutState::Paused { rollout.state } else { RolloutState::Running };
        let summary = format!("agent {}: {cause}", commit.short());
        let revision = self.next_revision(goal.fleet.clone(), agent, goal.pins.clone(), author, summary, now);
        self.adopt(revision, Rollout::new(state, false), now);
    }

    pub(super) fn register_release(&mut self, stamp: Stamp, blob: Blob, author: &Author, now: Now) {
        let key = format!("{}/{}", stamp.commit, stamp.arch);
        let message = format!("agent {} for {} added ({:.12})", stamp.commit.short(), stamp.arch, blob.hash);
        self.world.record(now, EventKind::Release, Some(author), None, &message);
        self.world.releases.insert(key, AgentBinary { stamp, blob, added_at: now.wall, failed: None });
    }

    pub fn add_release(&mut self, stamp: Stamp, blob: Blob, author: &Author, now: Now) {
        let commit = stamp.commit.clone();
        self.register_release(stamp, blob, author, now);
        self.want(&commit, author, "a binary was added", now);
    }

    /// At each start, with the agent that lies beside the coordinator. Only a new build sets anything in motion.
    pub fn follow_own_build(&mut self, agent: Option<(Stamp, Blob)>, now: Now) {
        self.check_clock_at_start(now);
        let (commit, author) = (self.commit.clone(), "muster".to_owned());
        self.world.record(now, EventKind::Coordinator, None, None, &format!("coordinator {} started", commit.short()));
        let build =
            Some(format!("{commit}/{}", agent.as_ref().map_or(String::new(), |(_, blob)| blob.hash.to_string())));
        if self.world.control.own_build == build {
            return;
        }
        self.world.control.update(|control| control.own_build = build);
        if let Some((stamp, blob)) = agent {
            self.register_release(stamp, blob, &author, now);
        }
        self.want(&commit, &author, "the coordinator was replaced", now);
    }
}
