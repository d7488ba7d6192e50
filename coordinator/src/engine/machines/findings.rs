//! Takes in what SSH finds on a machine.

use muster_shared::names::NodeId;
use muster_shared::text;

use crate::engine::Engine;
use crate::fleet::{Access, MachineId};
use crate::plan::recovery;
use crate::providers::ssh::{AgentState, Inspection, SshError};
use crate::world::{EventKind, Finding, Now};

pub enum JobResult {
    Inspected(Result<Inspection, SshError>),
    Installed(NodeId, Result<(), SshError>),
    Released(Result<(), SshError>),
}

impl Engine {
    pub(super) fn note_finding(&mut self, machine: &MachineId, finding: Option<Finding>, now: Now) {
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
                self.suspect_lost_state(&machine, inspection.marker.as_ref());
                self.restore_claim(access, &inspection, now);
                self.interpret(&machine, inspection)
            }
            JobResult::Installed(id, result) => {
                let Some(node) = self.world.nodes.get(&id).cloned() else {
                    return self.note_finding(&machine, None, now);
                };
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
        self.note_finding(&machine, finding, now);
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
