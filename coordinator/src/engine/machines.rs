//! Carries out the decisions about static pools.

mod findings;

use std::collections::BTreeMap;
use std::time::Duration;

use muster_shared::blob::Blob;
use muster_shared::names::{Arch, NodeId};
use muster_shared::token::Secret;

pub use self::findings::JobResult;
use super::{Effect, Engine, Refusal};
use crate::fleet::{Access, MachineId};
use crate::plan::claims::{self, Step};
use crate::providers::ssh::{HostKeys, Marker};
use crate::store::vault::Sealed;
use crate::world::{Author, DrainCause, EventKind, Finding, Node, Now};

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
                            self.note_finding(&machine.access.machine(), None, now);
                            self.replace_node(&node.id.clone(), Some(node));
                        }
                        Err(why) => self.note_finding(&machine.access.machine(), Some(Finding::Trouble(why)), now),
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

    /// The binaries that machines start with. They stay there as launchers, so proved ones are preferred.
    pub(super) fn first_agents(&self) -> BTreeMap<Arch, Blob> {
        let numbers = [self.world.control.pools_from, self.world.control.stable];
        let revisions = numbers.iter().filter_map(|number| self.world.revisions.get(number));
        revisions.flat_map(|revision| revision.agent.binaries.clone()).collect()
    }

    fn first_agent(&self, arch: &Arch) -> Result<Blob, String> {
        self.first_agents().remove(arch).ok_or_else(|| {
            format!("there is no agent binary of the wanted commit for {arch}; `muster release add` registers one")
        })
    }

    fn marker(&self, node: &NodeId) -> Option<Marker> {
        Some(Marker { fleet: self.world.fleet()?.name.clone(), ca: self.ca, node: node.clone() })
    }

    fn install(&mut self, id: &NodeId, now: Now) {
        let Some(Node { claim: Some(claim), pool, .. }) = self.world.nodes.get(id).cloned() else { return };
        self.revoke_tokens_of(id);
        let errand = self.first_agent(&claim.arch).and_then(|agent| {
            let marker = self.marker(id).ok_or("no fleet has been applied")?;
            Ok(Errand::Install { marker, agent, secret: self.issue_for_machine(id, pool, INSTALL_TOKEN_LIFE, now)? })
        });
        match errand {
            Ok(errand) => self.visit(claim.access, errand),
            Err(why) => self.note_finding(&claim.access.machine(), Some(Finding::Trouble(why)), now),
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
}
