//! Carries out the decisions about static pools, and takes in what SSH finds.

use std::time::Duration;

use muster_shared::blob::Blob;
use muster_shared::names::{Arch, NodeId};
use muster_shared::text;
use muster_shared::token::Secret;

use super::{Effect, Engine, Refusal};
use crate::fleet::{Access, MachineId};
use crate::plan::claims::{self, Step};
use crate::plan::recovery;
use crate::providers::ssh::{AgentState, HostKeys, Inspection, Marker, SshError};
use crate::store::vault::Sealed;
use crate::world::{Author, DrainCause, EventKind, Finding, Node, Now, Token};

const INSTALL_TOKEN_LIFE: Duration = Duration::from_secs(3600);

/// One SSH visit to one machine.
#[derive(Debug)]
pub struct Job {
    pub access: Access,
    pub host_keys: HostKeys,
    pub bootstrap_key: Option<Sealed>,
    pub errand: Errand,
}

#[derive(Debug)]
pub enum Errand {
    Inspect,
    Install { marker: Marker, agent: Blob, secret: Secret },
    Release { marker: Marker, agent: Option<Blob>, keep_files: bool },
}

pub enum JobResult {
    Inspected(Result<Inspection, SshError>),
    Installed(NodeId, Result<(), SshError>),
    Released(Result<(), SshError>),
}

impl Engine {
    pub(super) fn tend_machines(&mut self, now: Now) {
        let steps = claims::decide(&self.world, now);
        (self.machines_due, self.world.seen.kept) = (steps.wake, steps.kept);
        for step in steps.now {
            // A claim leads to an installation, and a dismissal to a clean-up.
            self.review_machines();
            match step {
                Step::Inspect(access) => self.visit(access, Errand::Inspect),
                Step::Claim { pool, machine, arch, hostname } => {
                    match self.new_node(&pool, &hostname, Some((&machine, arch)), now) {
                        Ok(node) => {
                            let message = format!("machine {} claimed for pool {pool}", machine.access.machine());
                            self.world.record(now, EventKind::Membership, None, Some(&node.name), &message);
                            self.note(&machine.access.machine(), None, now);
                            self.replace_node(&node.id.clone(), Some(node));
                        }
                        Err(why) => self.note(&machine.access.machine(), Some(Finding::Trouble(why)), now),
                    }
                }
                Step::Install(id) => self.install(&id, now),
                Step::Drain(id) => self.drain_for(&id, DrainCause::Leaving, None, now),
                Step::Dismiss(id) => {
                    if let Some(node) = self.world.nodes.get(&id).cloned() {
                        self.world.record(
                            now,
                            EventKind::Membership,
                            None,
                            Some(&node.name),
                            &format!("left pool {}", node.pool),
                        );
                        self.dismiss(node, false, false, now);
                    }
                }
                Step::Clean(machine) => self.clean(&machine),
            }
        }
        self.machines_due = [self.tend_clouds(now), self.machines_due].into_iter().flatten().min();
    }

    /// After an apply, every machine gets a fresh look.
    pub(super) fn forget_machine_troubles(&mut self) {
        self.forget_cloud_troubles();
        self.world.seen.visits.retain(|_, visit| visit.underway);
        self.world.seen.visits.values_mut().for_each(|visit| visit.finding = None);
        let machines =
            self.world.fleet().into_iter().flat_map(|fleet| fleet.racks()).flat_map(|(_, rack)| &rack.machines);
        for access in machines.map(|machine| machine.access.clone()).collect::<Vec<_>>() {
            self.world.machines.update(&access.machine(), |record| {
                record.set_aside = false;
                // The file may have what a clean-up was lacking, such as a new host key.
                record.cleanup.iter_mut().for_each(|cleanup| cleanup.access = access.clone());
            });
        }
        self.review_machines();
    }

    pub(super) fn visit(&mut self, access: Access, errand: Errand) {
        let record = self.world.machines.get(&access.machine());
        let host_keys = HostKeys {
            machine: access.host_key.clone().or_else(|| record?.host_keys.machine.clone()),
            jump: access
                .jump_host_key
                .clone()
                .or_else(|| record.filter(|record| record.jump == access.jump)?.host_keys.jump.clone()),
        };
        let bootstrap_key = access.bootstrap_key.as_ref().and_then(|key| self.world.sealed(key)).cloned();
        self.world.seen.visits.entry(access.machine()).or_default().underway = true;
        self.effects.push(Effect::Visit(Box::new(Job { access, host_keys, bootstrap_key, errand })));
    }

    /// The binary that a machine starts with. It stays there as the launcher, so a proved one is preferred.
    fn first_agent(&self, arch: &Arch) -> Result<Blob, String> {
        let mut revisions = [self.world.control.stable, self.world.control.pools_from].into_iter();
        revisions.find_map(|number| self.world.revisions.get(&number)?.agent.binaries.get(arch).copied()).ok_or_else(
            || format!("there is no agent binary of the wanted commit for {arch}; `muster release add` registers one"),
        )
    }

    fn marker(&self, node: &NodeId) -> Option<Marker> {
        Some(Marker { fleet: self.world.fleet()?.name.clone(), ca: self.ca, node: node.clone() })
    }

    fn install(&mut self, id: &NodeId, now: Now) {
        let Some(Node { claim: Some(claim), pool, .. }) = self.world.nodes.get(id).cloned() else { return };
        self.world.tokens.remove_where(|_, token| token.node.as_ref() == Some(id));
        let token = Token {
            pool,
            author: "muster".to_owned(),
            expires_at: now.wall.checked_add(INSTALL_TOKEN_LIFE).unwrap_or(now.wall),
            uses_left: 1,
            name: None,
            needs_approval: false,
            node: Some(id.clone()),
        };
        let errand = self.first_agent(&claim.arch).and_then(|agent| {
            let marker = self.marker(id).ok_or("no fleet has been applied")?;
            Ok(Errand::Install { marker, agent, secret: self.issue(token).map_err(|error| error.to_string())? })
        });
        match errand {
            Ok(errand) => self.visit(claim.access, errand),
            Err(why) => self.note(&claim.access.machine(), Some(Finding::Trouble(why)), now),
        }
    }

    /// Stops trying to release a machine, named by its address or by the node that it was.
    pub fn abandon(&mut self, typed: &str, author: &Author, now: Now) -> Result<(), Refusal> {
        let typed = typed.trim().to_ascii_lowercase();
        if self.abandon_server(&typed, author, now) {
            return Ok(());
        }
        let mut pending =
            self.world.machines.iter().filter_map(|(machine, record)| Some((machine, record.cleanup.as_ref()?)));
        let Some((machine, cleanup)) =
            pending.find(|(machine, cleanup)| **machine == typed || cleanup.name.as_str() == typed)
        else {
            return Err(Refusal::NotFound(format!("no machine {typed:?} is waiting to be released")));
        };
        let (machine, name) = (machine.clone(), cleanup.name.clone());
        self.world.machines.remove(&machine);
        self.world.record(
            now,
            EventKind::Membership,
            Some(author),
            Some(&name),
            &format!("machine {machine} forgotten, and not cleaned"),
        );
        self.review_machines();
        Ok(())
    }

    fn clean(&mut self, machine: &MachineId) {
        let Some(cleanup) = self.world.machines.get(machine).and_then(|record| record.cleanup.clone()) else { return };
        let Some(marker) = self.marker(&cleanup.node) else { return };
        let agent = self.first_agent(&cleanup.arch).ok();
        self.visit(cleanup.access, Errand::Release { marker, agent, keep_files: cleanup.keep_files });
    }

    fn note(&mut self, machine: &MachineId, finding: Option<Finding>, now: Now) {
        let finding = finding.map(|finding| match finding {
            Finding::Trouble(why) => Finding::Trouble(text::clip(&text::one_line(&why), 1000)),
            other => other,
        });
        let visit = self.world.seen.visits.entry(machine.clone()).or_default();
        let is_news = visit.finding != finding;
        (visit.underway, visit.ended_at, visit.finding) = (false, now.up, finding);
        visit.failures = if visit.trouble().is_some() { visit.failures + 1 } else { 0 };
        if let Some(message) = visit.trouble().filter(|_| is_news).map(|why| format!("machine {machine}: {why}")) {
            self.world.record(now, EventKind::Machine, None, None, &message);
        }
        self.review_machines();
    }

    pub fn visited(&mut self, access: &Access, result: JobResult, now: Now) {
        let machine = access.machine();
        let trouble = |error: SshError| Some(Finding::Trouble(error.to_string()));
        let finding = match result {
            JobResult::Inspected(Err(error)) => trouble(error),
            JobResult::Inspected(Ok(inspection)) => {
                let mut record = self.world.machines.get(&machine).cloned().unwrap_or_default();
                (record.host_keys, record.jump) = (inspection.host_keys.clone(), access.jump.clone());
                self.world.machines.insert(machine.clone(), record);
                self.heed_namesake(&machine, inspection.marker.as_ref());
                self.restore_claim(access, &inspection, now);
                self.interpret(&machine, inspection)
            }
            JobResult::Installed(id, result) => {
                let Some(node) = self.world.nodes.get(&id).cloned() else { return self.note(&machine, None, now) };
                match result {
                    Ok(()) => {
                        let again = node.claim.as_ref().is_some_and(|claim| claim.installed);
                        self.update_node(&id, |node| node.claim.iter_mut().for_each(|claim| claim.installed = true));
                        self.world.seen.lost_at.insert(id, now.up);
                        self.world.record(
                            now,
                            EventKind::Machine,
                            None,
                            Some(&node.name),
                            if again { "agent installed again" } else { "agent installed" },
                        );
                        None
                    }
                    // Nothing was left on the machine, so the claim can go and the next machine be tried.
                    Err(error @ (SshError::Taken(_) | SshError::CannotRun(_)))
                        if node.key.is_none() && node.hosting.is_none() =>
                    {
                        self.world.record(
                            now,
                            EventKind::Membership,
                            None,
                            Some(&node.name),
                            &format!("the claim on {machine} is given up"),
                        );
                        self.forget(&id);
                        trouble(error)
                    }
                    Err(error) => trouble(error),
                }
            }
            // If it has become somebody else's, nothing of ours is left to take off it.
            JobResult::Released(Ok(()) | Err(SshError::Taken(_))) => {
                let mut name = None;
                self.world.machines.update(&machine, |record| name = record.cleanup.take().map(|cleanup| cleanup.name));
                self.world.record(
                    now,
                    EventKind::Membership,
                    None,
                    name.as_ref(),
                    &format!("machine {machine} released"),
                );
                None
            }
            JobResult::Released(Err(error)) => trouble(error),
        };
        self.note(&machine, finding, now);
    }

    fn interpret(&self, machine: &MachineId, inspection: Inspection) -> Option<Finding> {
        let Inspection { marker, has_identity, agent, arch, hostname, .. } = inspection;
        let claimant = self
            .world
            .nodes
            .values()
            .find(|node| node.claim.as_ref().is_some_and(|claim| claim.access.machine() == *machine));
        let trouble = |why: String| Some(Finding::Trouble(why));
        match (marker, claimant) {
            (Some(marker), _) if marker.ca != self.ca => {
                let is_namesake = self.world.seen.omens.namesake_fleet_on.as_ref() == Some(machine);
                let hint = if is_namesake {
                    format!(", which has this one's name; {}", recovery::WRONG_DIRECTORY)
                } else {
                    String::new()
                };
                trouble(format!("it belongs to another fleet, {}{hint}", marker.fleet))
            }
            (Some(marker), claimant) if claimant.is_none_or(|node| node.id != marker.node) => {
                match self.world.nodes.get(&marker.node) {
                    Some(other) => trouble(format!("it is node {} already, under another address", other.name)),
                    None => {
                        trouble(format!("its marker names node {}, which this coordinator does not know", marker.node))
                    }
                }
            }
            (_, Some(node)) if self.world.seen.presence.contains_key(&node.id) => None,
            (None, Some(node)) if self.world.is_unheard(&node.id) => trouble(
                "it has no marker, so it was released or wiped; once its node is removed, an apply may claim it anew"
                    .into(),
            ),
            (_, Some(_)) => match agent {
                AgentState::Running if has_identity => {
                    trouble("its agent runs but does not connect; `muster-agent status` there says why".into())
                }
                AgentState::Running | AgentState::Missing | AgentState::Dead => Some(Finding::NeedsAgent),
            },
            (_, None) if has_identity => {
                trouble("its agent has joined a fleet; `muster-agent uninstall` there frees it".into())
            }
            (_, None) if self.world.seen.omens.namesake_fleet_on.is_some() && self.world.is_newborn() => {
                recovery::mistaken_start(&self.world).map(Finding::Trouble)
            }
            (_, None) => self.first_agent(&arch).map_or_else(trouble, |_| Some(Finding::Free { arch, hostname })),
        }
    }
}
