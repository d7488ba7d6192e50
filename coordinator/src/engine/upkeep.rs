//! Carries out planned work on nodes, and takes the commands that ask for it.

use std::collections::HashMap;
use std::time::Duration;

use muster_shared::names::NodeId;

use super::{Effect, Engine, Refusal};
use crate::plan::claims::{Availability, Survey};
use crate::plan::recovery;
use crate::plan::upkeep::{self, Step, drain};
use crate::world::{Author, Drain, DrainCause, EventKind, Node, Now, Reboot, RebootStep, Replacement, Upkeep};

impl Engine {
    /// Says whether it took a step.
    pub(super) fn tend_upkeep(&mut self, now: Now) -> bool {
        let (firsts, mut waits, mut next) = (upkeep::firsts(&self.world), HashMap::new(), None);
        for node in self.world.seen.in_upkeep.keys().filter_map(|id| self.world.nodes.get(id)) {
            match upkeep::decide(&self.world, node, &firsts, now) {
                None => {}
                Some(Step::Wait(why)) => drop(waits.insert(node.id.clone(), why)),
                Some(step) => {
                    next = Some((node.id.clone(), step));
                    break;
                }
            }
        }
        self.world.seen.upkeep_waits = waits;
        next.map(|(id, step)| self.take_step(&id, step, now)).is_some()
    }

    /// When to look again, for the sake of its timeouts.
    pub(super) fn upkeep_due(&self, now: Now) -> Option<Duration> {
        (!self.world.seen.upkeep_waits.is_empty()).then_some(now.up + Duration::from_secs(1))
    }

    fn take_step(&mut self, id: &NodeId, step: Step, now: Now) {
        let set_step = |step| {
            move |upkeep: &mut Upkeep| {
                upkeep.reboot.as_mut().into_iter().zip([step]).for_each(|(reboot, step)| reboot.step = step)
            }
        };
        match step {
            Step::Wait(_) => {}
            Step::Undrain => self.set_upkeep(id, None, "is no longer drained", now, |upkeep| upkeep.drain = None),
            Step::BeginReboot => {
                self.drain_for(id, DrainCause::Reboot, None, now);
                self.set_upkeep(id, None, "", now, set_step(RebootStep::Draining));
            }
            Step::OrderReboot { boot_id, excused } => {
                self.set_upkeep(id, None, "reboots", now, set_step(RebootStep::Rebooting { boot_id, excused }));
            }
            Step::TellToReboot(boot_id) => {
                if let Some(presence) = self.world.seen.presence.get_mut(id) {
                    presence.told_to_reboot = true;
                    self.effects.push(Effect::Reboot { session: presence.session, boot_id });
                }
            }
            Step::Rebooted => {
                self.world.seen.presence.get_mut(id).into_iter().for_each(|presence| presence.told_to_reboot = false);
                self.set_upkeep(id, None, "is back from its reboot", now, |upkeep| upkeep.reboot = None);
            }
            Step::FailReboot(why) => {
                let Some(Node { name, pool, .. }) = self.world.nodes.get(id).cloned() else { return };
                self.set_upkeep(id, None, &format!("its reboot failed: {why}"), now, set_step(RebootStep::Failed(why)));
                let queued = self
                    .world
                    .nodes
                    .values()
                    .filter(|other| other.pool == pool && other.upkeep.reboot_step() == Some(&RebootStep::Queued));
                for other in queued.map(|other| other.id.clone()).collect::<Vec<_>>() {
                    let why = format!("it was left alone, because the reboot of {name} failed");
                    self.set_upkeep(&other, None, "", now, set_step(RebootStep::Failed(why)));
                }
            }
            Step::Leave => {
                self.update_node(id, |node| node.leaving = true);
                self.review_machines();
            }
        }
    }

    /// `message` goes on record, unless it is empty or nothing changes.
    pub(super) fn set_upkeep(
        &mut self,
        id: &NodeId,
        author: Option<&Author>,
        message: &str,
        now: Now,
        change: impl FnOnce(&mut Upkeep),
    ) {
        let Some(Node { name, upkeep: before, .. }) = self.world.nodes.get(id).cloned() else { return };
        let mut after = before.clone();
        change(&mut after);
        if after != before {
            self.update_node(id, |node| node.upkeep = after);
            self.world.seen.in_upkeep.entry(id.clone()).and_modify(|since| *since = now.up);
            if !message.is_empty() {
                self.world.record(now, EventKind::Maintenance, author, Some(&name), message);
            }
        }
    }

    /// An operator's drain outlasts Muster's own, and only leaving outranks it.
    pub(super) fn drain_for(&mut self, id: &NodeId, cause: DrainCause, author: Option<&Author>, now: Now) {
        let Some(node) = self.world.nodes.get(id) else { return };
        let outranks = |old| {
            matches!(
                (old, cause),
                (DrainCause::Leaving, _) | (DrainCause::Operator, DrainCause::Rollout | DrainCause::Reboot)
            )
        };
        let is_idle =
            matches!(cause, DrainCause::Rollout | DrainCause::Reboot) && !drain::has_traffic(&self.world, node);
        if is_idle || node.upkeep.drain_cause().is_some_and(|old| old == cause || outranks(old)) {
            return;
        }
        let routes = drain::routes_to(&self.world, node).into_iter();
        let served = routes.filter(|route| route.status(&self.world).is_some_and(|backend| backend.up));
        let drain = Drain {
            cause,
            since: now.wall,
            served: served.map(|route| (route.vip.clone(), route.name.clone())).collect(),
        };
        let message = match cause {
            DrainCause::Operator => "is drained",
            DrainCause::Rollout => "is drained for a restart",
            DrainCause::Reboot => "is drained for its reboot",
            DrainCause::Leaving => "is drained before it leaves",
        };
        self.set_upkeep(id, author, message, now, |upkeep| upkeep.drain = Some(drain));
    }

    fn staying(&self, typed: &str) -> Result<&Node, Refusal> {
        match self.node_named(typed)? {
            node if node.leaving => Err(Refusal::Conflict(format!("{} is leaving its pool", node.name))),
            node => Ok(node),
        }
    }

    pub fn drain(&mut self, typed: &str, author: &Author, now: Now) -> Result<NodeId, Refusal> {
        let id = self.staying(typed)?.id.clone();
        if let Some(why) = recovery::undrainable(&self.world, self.staying(typed)?) {
            return Err(Refusal::Conflict(why));
        }
        self.drain_for(&id, DrainCause::Operator, Some(author), now);
        Ok(id)
    }

    pub fn undrain(&mut self, typed: &str, author: &Author, now: Now) -> Result<NodeId, Refusal> {
        let node = self.staying(typed)?;
        let id = node.id.clone();
        let still_needed = if node.upkeep.is_rebooting() {
            Some(DrainCause::Reboot)
        } else {
            (self.world.is_boarding(&id) || self.world.is_in_wave(&id)).then_some(DrainCause::Rollout)
        };
        self.set_upkeep(&id, Some(author), "is undrained", now, |upkeep| {
            upkeep.drain = upkeep.drain.take().zip(still_needed).map(|(drain, cause)| Drain { cause, ..drain });
        });
        Ok(id)
    }

    /// Queues the reboot of all of these nodes, or of none.
    pub fn reboot(&mut self, ids: &[NodeId], author: &Author, now: Now) -> Result<(), Refusal> {
        for node in
            ids.iter().filter_map(|id| self.world.nodes.get(id)).filter(|node| node.upkeep.reboot_step().is_none())
        {
            let undrainable = recovery::undrainable(&self.world, node);
            let why = match (self.world.seen.presence.get(&node.id), &node.facts) {
                _ if self.world.control.frozen_by.is_some() => "the fleet is frozen",
                _ if !node.approved => "it is not approved",
                _ if node.leaving => "it is leaving its pool",
                _ if let Some(why) = &undrainable => why.as_str(),
                (Some(_), Some(facts)) if facts.confined => "its agent is confined, and touches no system service",
                (Some(presence), Some(_)) if presence.is_paused() => "it is paused on the node",
                (Some(_), Some(_)) => continue,
                _ => "it is not online",
            };
            return Err(Refusal::Conflict(format!("cannot reboot {}: {why}; no node was rebooted", node.name)));
        }
        for id in ids {
            self.set_upkeep(id, Some(author), "is to be rebooted", now, |upkeep| {
                if upkeep.reboot_step().is_none() {
                    upkeep.reboot = Some(Reboot { author: author.clone(), step: RebootStep::Queued });
                }
            });
        }
        Ok(())
    }

    /// Calls off those that have not been ordered yet.
    pub fn cancel_reboots(&mut self, ids: &[NodeId], author: &Author, now: Now) {
        for id in ids {
            self.set_upkeep(id, Some(author), "is not to be rebooted after all", now, |upkeep| {
                let waiting = upkeep
                    .reboot
                    .as_mut()
                    .filter(|reboot| matches!(reboot.step, RebootStep::Queued | RebootStep::Draining));
                waiting
                    .into_iter()
                    .for_each(|reboot| reboot.step = RebootStep::Failed(format!("{author} called it off")));
            });
        }
    }

    /// A successor that has come already leaves again.
    pub fn cancel_replacement(&mut self, typed: &str, author: &Author, now: Now) -> Result<NodeId, Refusal> {
        let Node { id, name, pool, upkeep, .. } = self.staying(typed)?.clone();
        let Some(replacement) = upkeep.replacement.filter(|replacement| replacement.by_name) else {
            return Err(Refusal::Conflict(format!("nobody has asked for {name} to be replaced")));
        };
        self.set_upkeep(&id, Some(author), "is not to be replaced after all", now, |upkeep| upkeep.replacement = None);
        let mut counted: Vec<_> = self.world.nodes.values().filter(|node| node.pool == pool && node.counts()).collect();
        counted.sort_by_key(|node| node.serial);
        let size = self.world.fleet().and_then(|fleet| fleet.pools.get(&pool)?.size()).unwrap_or(usize::MAX);
        let successors = counted.into_iter().skip(size).filter(|node| node.serial > replacement.after_serial);
        for successor in successors.map(|node| node.id.clone()).collect::<Vec<_>>() {
            self.update_node(&successor, |node| node.leaving = true);
        }
        self.review_machines();
        Ok(id)
    }

    pub fn replace(&mut self, typed: &str, author: &Author, now: Now) -> Result<NodeId, Refusal> {
        let node = self.node_named(typed)?;
        let (id, refuse) =
            (node.id.clone(), |why: String| Err(Refusal::Conflict(format!("cannot replace {}: {why}", node.name))));
        if node.upkeep.replacement.is_some() {
            return Ok(id);
        }
        let survey = Survey::new(&self.world);
        let is_spare = |machine: &crate::fleet::Machine| {
            matches!(
                survey.availability(&machine.access.machine()),
                Availability::Unseen | Availability::Free { .. } | Availability::Releasing
            )
        };
        let other =
            self.world.nodes.values().find(|other| other.pool == node.pool && other.upkeep.replacement.is_some());
        match (self.world.fleet().and_then(|fleet| fleet.pools.get(&node.pool)), other) {
            (pool, _) if node.leaving || pool.is_none() => return refuse("it is leaving its pool".to_owned()),
            (_, Some(other)) => return refuse(format!("{} of the same pool is being replaced", other.name)),
            (Some(pool), _) if pool.size().is_none() => {
                return refuse(
                    "its pool has no provider; join another machine, then `muster node drain` and `remove` this one"
                        .to_owned(),
                );
            }
            (Some(pool), _) if pool.rack.as_ref().is_some_and(|rack| !rack.machines.iter().any(is_spare)) => {
                return refuse(format!("pool {} has no spare machine; add one to its `machines`", node.pool));
            }
            _ => {}
        }
        let replacement = Replacement { after_serial: self.world.control.last_serial, by_name: true };
        self.set_upkeep(&id, Some(author), "is to be replaced", now, |upkeep| upkeep.replacement = Some(replacement));
        self.review_machines();
        Ok(id)
    }
}
