//! Static pools: which machines to look at, claim, install and release.

use std::collections::HashMap;
use std::time::Duration;

use muster_shared::names::{Arch, Name, NodeId};

use super::upkeep::leaving::{self, Leave};
use crate::fleet::{Access, Machine, MachineId, Rack};
use crate::world::{Finding, Node, Now, START_GRACE, Visit, World};

/// How long a claimed machine's agent may be away before somebody goes to look.
const LOOK_AFTER: Duration = Duration::from_secs(15);
const MOST_REINSTALLS: usize = 3;

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Inspect(Access),
    Claim { pool: Name, machine: Machine, arch: Arch, hostname: String },
    Install(NodeId),
    Drain(NodeId),
    Dismiss(NodeId),
    Clean(MachineId),
}

#[derive(Debug, Default)]
pub struct Steps {
    pub now: Vec<Step>,
    /// Why each leaving node that stays for now does.
    pub kept: HashMap<NodeId, String>,
    /// When to decide again, if nothing happens before.
    pub wake: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Availability<'a> {
    Claimed(&'a Node),
    /// It will be free in a moment.
    Releasing,
    /// Nobody has looked yet, so it may or may not be free.
    Unseen,
    Free {
        arch: &'a Arch,
        hostname: &'a str,
    },
    Unavailable(String),
}

/// Says how each machine stands.
pub struct Survey<'a> {
    world: &'a World,
    claims: HashMap<MachineId, &'a Node>,
}

impl<'a> Survey<'a> {
    pub fn new(world: &'a World) -> Self {
        let claims =
            world.nodes.values().filter_map(|node| Some((node.claim.as_ref()?.access.machine(), node))).collect();
        Self { world, claims }
    }

    pub fn availability(&self, machine: &MachineId) -> Availability<'a> {
        let (record, visit) = (self.world.machines.get(machine), self.world.seen.visits.get(machine));
        let cleanup = record.and_then(|record| record.cleanup.as_ref());
        match (self.claims.get(machine), cleanup, visit.and_then(|visit| visit.finding.as_ref())) {
            (Some(node), ..) if node.leaving && node.upkeep.replacement.is_none() => Availability::Releasing,
            (Some(node), ..) => Availability::Claimed(node),
            (_, Some(cleanup), Some(Finding::Trouble(why))) => {
                Availability::Unavailable(format!("cannot release it from {}: {why}", cleanup.name))
            }
            _ if record.is_some_and(|record| record.set_aside) => Availability::Unavailable(
                "its node was removed by name; the next `muster apply` may claim it again".to_owned(),
            ),
            (_, Some(_), _) => Availability::Releasing,
            (.., Some(Finding::Trouble(why))) => Availability::Unavailable(why.clone()),
            (.., Some(Finding::Free { arch, hostname })) => Availability::Free { arch, hostname },
            _ => Availability::Unseen,
        }
    }

    /// How many more machines the pool needs.
    pub fn lack(&self, rack: &Rack) -> usize {
        let claimed = |machine: &&Machine| matches!(self.availability(&machine.access.machine()), Availability::Claimed(node) if node.counts());
        rack.size.saturating_sub(rack.machines.iter().filter(claimed).count() + self.without_claim(rack))
    }

    /// How many of the pool's nodes were claimed after a backup, on machines that SSH has not found again yet.
    fn without_claim(&self, rack: &Rack) -> usize {
        let Some(fleet) = self.world.fleet().filter(|_| self.world.recovery.since.is_some()) else { return 0 };
        let pools = fleet.racks().filter(|(_, other)| std::ptr::eq(*other, rack));
        let nodes = pools.flat_map(|(pool, _)| self.world.nodes_in(fleet, pool));
        nodes.filter(|node| node.claim.is_none() && node.counts()).count()
    }

    /// The first machines that are free or may turn out to be, as many as the pool lacks.
    fn next_in_line(&self, rack: &'a Rack) -> Vec<(&'a Machine, Availability<'a>)> {
        let all = rack.machines.iter().map(|machine| (machine, self.availability(&machine.access.machine())));
        let open = all.filter(|(_, state)| !matches!(state, Availability::Claimed(_) | Availability::Unavailable(_)));
        open.take(self.lack(rack)).collect()
    }

    /// Why the pool cannot reach its size, once every machine has been tried.
    pub fn shortage(&self, pool: &Name, rack: &'a Rack) -> Option<String> {
        let lack = self.lack(rack);
        if lack == 0 || !self.next_in_line(rack).is_empty() {
            return None;
        }
        let mut message = format!("no machines left in pool {pool}: it has {} of {}", rack.size - lack, rack.size);
        for machine in rack.machines.iter().map(|machine| machine.access.machine()) {
            match self.availability(&machine) {
                Availability::Unavailable(why) => message += &format!("\n  {machine}: {why}"),
                Availability::Claimed(node) if rack.machines.len() <= 20 => {
                    message += &format!("\n  {machine}: already claimed, as {}", node.name);
                }
                _ => {}
            }
        }
        Some(message)
    }
}

/// When many agents are away at once, the fault is more likely ours or the network's than theirs.
pub fn much_is_disconnected(world: &World) -> bool {
    let away = world.seen.by_key.len().saturating_sub(world.seen.presence.len());
    away > 1 && away * 3 > world.seen.by_key.len()
}

pub fn decide(world: &World, now: Now) -> Steps {
    let mut steps = Steps::default();
    for node in world.nodes.values().filter(|node| node.leaving) {
        let held = super::recovery::keeps_from_leaving(world, node).map(Leave::Later);
        match held.unwrap_or_else(|| leaving::decide(world, node, now)) {
            Leave::Drain => steps.now.push(Step::Drain(node.id.clone())),
            Leave::Now => steps.now.push(Step::Dismiss(node.id.clone())),
            Leave::Later(why) => {
                steps.wake_at(now.up + Duration::from_secs(1));
                steps.kept.insert(node.id.clone(), why);
            }
        }
    }
    for (machine, _) in world.machines.iter().filter(|(_, record)| record.cleanup.is_some()) {
        steps.when_due(world.seen.visits.get(machine), now, || Step::Clean(machine.clone()));
    }
    let is_searching = steps.find_claims(world, now);
    if !world.stands_still() {
        if !is_searching {
            steps.fill_pools(world, now);
        }
        steps.tend_agents(world, now);
    }
    steps
}

impl Steps {
    fn wake_at(&mut self, at: Duration) {
        self.wake = Some(self.wake.map_or(at, |wake| wake.min(at)));
    }

    /// Takes the step unless the machine is being visited, or gave trouble a moment ago.
    fn when_due(&mut self, visit: Option<&Visit>, now: Now, step: impl FnOnce() -> Step) -> bool {
        match visit {
            Some(visit) if visit.underway => return false,
            Some(visit) if visit.trouble().is_some() && now.up < visit.next_at() => {
                self.wake_at(visit.next_at());
                return false;
            }
            _ => self.now.push(step()),
        }
        true
    }

    /// Looks for the machines of nodes that were claimed after a backup. Says whether some have yet to be seen.
    fn find_claims(&mut self, world: &World, now: Now) -> bool {
        let Some(fleet) = world.fleet().filter(|_| world.recovery.since.is_some()) else { return false };
        let mut is_searching = false;
        for (_, rack) in fleet.racks().filter(|(pool, _)| world.nodes_in(fleet, pool).any(|node| node.claim.is_none()))
        {
            let survey = Survey::new(world);
            for machine in
                rack.machines.iter().filter(|m| survey.availability(&m.access.machine()) == Availability::Unseen)
            {
                let visit = world.seen.visits.get(&machine.access.machine());
                self.when_due(visit, now, || Step::Inspect(machine.access.clone()));
                is_searching = true;
            }
        }
        is_searching
    }

    fn fill_pools(&mut self, world: &World, now: Now) {
        let survey = Survey::new(world);
        for (pool, rack) in world.fleet().into_iter().flat_map(|fleet| fleet.racks()) {
            let line = survey.next_in_line(rack);
            let mut inspect = |machine: &Machine| {
                let visit = world.seen.visits.get(&machine.access.machine());
                self.when_due(visit, now, || Step::Inspect(machine.access.clone()));
            };
            line.iter().filter(|(_, state)| *state == Availability::Unseen).for_each(|(machine, _)| inspect(machine));
            if line.len() < survey.lack(rack) {
                // There are too few, so those that gave trouble get another chance from time to time.
                for machine in &rack.machines {
                    let id = machine.access.machine();
                    let excluded =
                        world.machines.get(&id).is_some_and(|record| record.set_aside || record.cleanup.is_some());
                    if !excluded && matches!(survey.availability(&id), Availability::Unavailable(_)) {
                        inspect(machine);
                    }
                }
            }
            // All at once, so that indexes follow the order of the file and not that of the answers.
            let claims = line.iter().map(|(machine, state)| match *state {
                Availability::Free { arch, hostname } => Some(Step::Claim {
                    pool: pool.clone(),
                    machine: (*machine).clone(),
                    arch: arch.clone(),
                    hostname: hostname.to_owned(),
                }),
                _ => None,
            });
            self.now.extend(claims.collect::<Option<Vec<_>>>().unwrap_or_default());
        }
    }

    fn tend_agents(&mut self, world: &World, now: Now) {
        let claimed =
            || world.nodes.values().filter(|node| !node.leaving).filter_map(|node| Some((node, node.claim.as_ref()?)));
        let visit = |access: &Access| world.seen.visits.get(&access.machine());
        let mut reinstalls = claimed()
            .filter(|(_, claim)| claim.installed && visit(&claim.access).is_some_and(|visit| visit.underway))
            .count();
        // The machine of a node that only a backup knows may have been released, so it is looked at first.
        for (node, claim) in claimed().filter(|(node, claim)| claim.installed || !world.is_unheard(&node.id)) {
            let visit = visit(&claim.access);
            if !claim.installed {
                self.when_due(visit, now, || Step::Install(node.id.clone()));
                continue;
            }
            // A node in a wave is the rollout's to judge: its silence may be an upgrade on trial.
            let expected_back =
                world.seen.presence.contains_key(&node.id) || world.is_in_wave(&node.id) || node.upkeep.is_rebooting();
            if expected_back || reinstalls >= MOST_REINSTALLS || much_is_disconnected(world) {
                continue;
            }
            let lost_at = world.seen.lost_at.get(&node.id).copied().unwrap_or(START_GRACE);
            let look_at = lost_at.max(visit.map_or(Duration::ZERO, |visit| visit.ended_at)) + LOOK_AFTER;
            if visit.is_some_and(|visit| visit.finding == Some(Finding::NeedsAgent)) {
                reinstalls += usize::from(self.when_due(visit, now, || Step::Install(node.id.clone())));
            } else if now.up < look_at {
                self.wake_at(look_at);
            } else {
                reinstalls += usize::from(self.when_due(visit, now, || Step::Inspect(claim.access.clone())));
            }
        }
    }
}
