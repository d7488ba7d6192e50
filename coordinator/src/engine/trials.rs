//! A change of pools or exports that reloads a service goes to one node first, and stops there if it fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_shared::desired::ResourceKey;
use muster_shared::names::NodeId;
use muster_shared::report::CheckState;

use super::Engine;
use crate::plan::live::{self, Service};
use crate::plan::render::{Rendered, pool_in};
use crate::plan::standing::{self, ProblemKind};
use crate::world::{EventKind, FirstNode, Hold, Node, Now, OpenTrials};

/// How long the first node may take to give a verdict.
const PATIENCE: Duration = Duration::from_secs(90);

type States = BTreeMap<NodeId, Arc<Rendered>>;

/// The changes that concern one service.
#[derive(Default)]
pub(super) struct Trial {
    /// What each node that is kept waiting should have by now.
    waiting: States,
    /// What those should have had when the first node began. That is all that it can prove.
    batch: States,
    /// What nodes get at their next render.
    proved: States,
    first: Option<First>,
    /// A node went silent over it already. One more may be bad luck, but not two.
    lost_one: bool,
    has_failed: bool,
    pub due: Option<Duration>,
}

/// The node that tries the change.
struct First {
    node: NodeId,
    since: Duration,
    keys: BTreeSet<ResourceKey>,
    /// The checks and VRRP instances that failed before.
    excused: BTreeSet<String>,
    well_since: Option<Duration>,
    failure: Option<String>,
}

/// The revision that a node was last rendered from.
#[derive(Default)]
pub(super) struct Arrival {
    revision: u64,
    /// What the wave that brought it there has disturbed, and is watching.
    services: BTreeSet<Service>,
}

enum Verdict {
    Passed,
    Failed(String),
    Silent,
    /// The node was removed or paused.
    Void,
    Wait(Duration),
}

impl Engine {
    pub(super) fn resume_trials(&mut self) {
        for (service, FirstNode { node, excused, failed: has_failed }) in &self.world.trials.first_nodes {
            let (node, excused, (keys, since, well_since)) = (node.clone(), excused.clone(), Default::default());
            let failure = has_failed.then(|| "it had failed before the coordinator started".to_owned());
            let first = Some(First { node, since, keys, excused, well_since, failure });
            self.live.trials.insert(service.clone(), Trial { first, has_failed: *has_failed, ..Trial::default() });
        }
        if self.world.trials.awaits_first_node || !self.live.trials.is_empty() {
            self.live.unrendered = self.world.nodes.keys().cloned().collect();
        }
    }

    pub(super) fn forget_in_trials(&mut self, id: &NodeId) {
        for trial in self.live.trials.values_mut() {
            [&mut trial.waiting, &mut trial.batch, &mut trial.proved]
                .into_iter()
                .for_each(|states| drop(states.remove(id)));
        }
        self.world.seen.holds.values_mut().for_each(|hold| _ = hold.nodes.remove(id));
    }

    /// `wanted`, without the changes that have yet to be proved. Any other change goes through.
    pub(super) fn hold_untried(&mut self, id: &NodeId, wanted: &Arc<Rendered>) -> Arc<Rendered> {
        let (trials, arrival) = (&mut self.live.trials, self.live.arrivals.entry(id.clone()).or_default());
        let (is_in_wave, revision) =
            (self.world.is_in_wave(id), self.world.nodes.get(id).map_or(0, |node| node.revision));
        let has_moved = std::mem::replace(&mut arrival.revision, revision) != revision;
        if has_moved || !is_in_wave {
            arrival.services.clear();
        }
        let mut base = self.outputs.get(id).cloned();
        if self.live.unrendered.remove(id) {
            let mut unknown = live::unknown_before(wanted, |service| {
                self.world.trials.awaits_first_node || trials.contains_key(service)
            });
            for (service, keys) in live::services(&unknown, wanted) {
                if let Some(first) =
                    trials.get_mut(&service).and_then(|trial| trial.first.as_mut()).filter(|first| first.node == *id)
                {
                    unknown = live::graft(&unknown, wanted, &keys);
                    first.keys = keys;
                }
            }
            base = Some(unknown.into());
        }
        let presence = self.world.seen.presence.get(id).filter(|presence| presence.expected.is_none());
        let has_it = presence
            .and_then(|presence| presence.held)
            .is_some_and(|held| !trials.is_empty() && held.digest == wanted.digest());
        let Some(mut base) = base.filter(|base| base.enforce && wanted.enforce && !has_it) else {
            self.forget_in_trials(id);
            return wanted.clone();
        };

        for (service, trial) in trials.iter_mut() {
            let Some(proved) = trial.proved.remove(id) else { continue };
            if let Some(keys) = live::services(&base, &proved).get(service) {
                base = live::graft(&base, &proved, keys).into();
                trial.first.iter_mut().filter(|first| first.node == *id).for_each(|first| first.keys.clone_from(keys));
            }
        }
        let mut untried = live::services(&base, wanted);
        if is_in_wave {
            // A wave is a trial of its own, but only of what it changes.
            untried.retain(|service, _| {
                let trial = trials.get_mut(service);
                let before = trial.as_ref().and_then(|trial| trial.waiting.get(id));
                let is_as_before = before.is_some_and(|before| !live::services(before, wanted).contains_key(service));
                if is_as_before || !(has_moved || arrival.services.contains(service)) {
                    return true;
                }
                if let Some(trial) = trial {
                    trial.first.take_if(|first| first.node == *id && !trial.waiting.contains_key(id));
                }
                arrival.services.insert(service.clone());
                false
            });
        }
        for (service, trial) in trials.iter_mut().filter(|(service, _)| !untried.contains_key(*service)) {
            trial.waiting.remove(id);
            trial.batch.remove(id);
            self.world.seen.holds.get_mut(service).map(|hold| hold.nodes.remove(id));
        }
        for service in untried.keys() {
            trials.entry(service.clone()).or_default().waiting.insert(id.clone(), wanted.clone());
            self.world.seen.holds.entry(service.clone()).or_default().nodes.insert(id.clone());
        }
        match untried.into_values().flatten().collect::<BTreeSet<_>>() {
            keys if keys.is_empty() => wanted.clone(),
            keys => live::graft(wanted, &base, &keys).into(),
        }
    }

    /// Says whether it has let a change through.
    pub(super) fn judge_trials(&mut self, now: Now) -> bool {
        let mut fleets = self.world.goal().map(|(goal, _)| &*goal.fleet).into_iter().chain(self.world.fleet());
        let awaits_first_node = self.live.has_unspread_changes() && fleets.any(live::has_services);
        let mut open = OpenTrials { awaits_first_node, ..OpenTrials::default() };
        for (service, mut trial) in std::mem::take(&mut self.live.trials) {
            let reason = self.step(&service, &mut trial, now);
            self.stale.extend(trial.proved.keys().filter(|id| self.outputs.contains_key(*id)).cloned());
            if trial.first.is_none() && trial.waiting.is_empty() {
                self.world.seen.holds.remove(&service);
                continue;
            }
            let hold: &mut Hold = self.world.seen.holds.entry(service.clone()).or_default();
            (hold.reason, hold.failed) = (reason, trial.first.as_ref().is_some_and(|first| first.failure.is_some()));
            match &trial.first {
                Some(First { node, excused, failure, .. }) if !trial.waiting.is_empty() => {
                    let first = FirstNode { node: node.clone(), excused: excused.clone(), failed: failure.is_some() };
                    open.first_nodes.insert(service.clone(), first);
                }
                _ => open.awaits_first_node |= trial.waiting.len() > 1,
            }
            self.live.trials.insert(service, trial);
        }
        // In the transaction before the first node is sent anything, so that a restart lets no untried change out.
        self.world.trials.update(|trials| *trials = open);
        !self.stale.is_empty()
    }

    /// Gives the reason why the waiting nodes wait.
    fn step(&mut self, service: &Service, trial: &mut Trial, now: Now) -> String {
        trial.due = None;
        let Some(mut first) = trial.first.take() else {
            if let Some(node) = self.choose_first(trial) {
                let problems =
                    self.world.seen.presence.get(&node.id).map(|presence| standing::problems(node, presence));
                begin(trial, &node.id, problems.into_iter().flatten().map(|problem| problem.key).collect(), now);
            }
            return format!("a change that will {service} waits for a node that can try it first");
        };
        let name = self.world.nodes.get(&first.node).map(|node| node.name.clone());
        let verdict = self.verdict(&mut first, now);
        let is_alone = trial.batch.is_empty() && trial.waiting.len() == 1;
        match verdict {
            Verdict::Passed => {
                (trial.proved, trial.has_failed, trial.lost_one) = (std::mem::take(&mut trial.batch), false, false);
                if trial.proved.is_empty() && !trial.waiting.is_empty() {
                    return self.step(service, trial, now);
                }
                return String::new();
            }
            Verdict::Silent | Verdict::Void if matches!(verdict, Verdict::Void) || !trial.lost_one => {
                trial.lost_one |= matches!(verdict, Verdict::Silent);
                return self.step(service, trial, now);
            }
            // What follows a failure may be its cure, and only a node that has suffered anyway should find out.
            Verdict::Failed(_) | Verdict::Wait(_)
                if trial.waiting.contains_key(&first.node) && (is_alone || first.failure.is_some()) =>
            {
                begin(trial, &first.node, first.excused, now);
                return String::new();
            }
            Verdict::Wait(until) => trial.due = Some(until),
            Verdict::Failed(_) | Verdict::Silent | Verdict::Void => {
                let why = if let Verdict::Failed(why) = verdict { why } else { "it gives no verdict".to_owned() };
                trial.has_failed = true;
                if first.failure.replace(why.clone()).is_none() {
                    let message = format!(
                        "a change of pools or exports that will {service} failed here, and goes no further: {why}"
                    );
                    self.world.record(now, EventKind::Export, None, name.as_ref(), &message);
                    trial.first = Some(first);
                    return self.step(service, trial, now);
                }
            }
        }
        let name = name.map(|name| name.to_string()).unwrap_or_default();
        match &trial.first.insert(first).failure {
            Some(why) => format!("a change that will {service} failed on {name}, and is kept from this node: {why}"),
            None => format!("{name} is first to try a change that will {service}"),
        }
    }

    fn choose_first(&self, trial: &Trial) -> Option<&Node> {
        let able =
            trial.waiting.keys().filter_map(|id| Some((self.world.nodes.get(id)?, self.world.seen.presence.get(id)?)));
        let able = able.filter(|(node, presence)| {
            // After a failure, a revision that is on its way may be the cure.
            presence.status.is_some()
                && presence.expected.is_some()
                && !presence.is_paused()
                && !(trial.has_failed && node.revision != self.world.goal_of(node))
        });
        let holdings = |node: &Node| standing::holdings(&self.world, node);
        let chosen = able.min_by_key(|(node, presence)| {
            (holdings(node), !standing::problems(node, presence).is_empty(), &node.pool, node.index)
        });
        chosen.map(|(node, _)| node)
    }

    fn verdict(&self, first: &mut First, now: Now) -> Verdict {
        let Some(node) = self.world.nodes.get(&first.node) else { return Verdict::Void };
        let presence = self.world.seen.presence.get(&node.id);
        if presence.is_some_and(|presence| presence.is_paused()) {
            return Verdict::Void;
        } else if self.queue.contains_key(&node.id) {
            first.since = now.up;
        }
        let answered = presence
            .filter(|presence| !self.queue.contains_key(&node.id) && standing::activity(node, presence).is_none());
        let deadline = first.since + PATIENCE;
        let Some((presence, status)) = answered.and_then(|presence| Some((presence, presence.status.as_ref()?))) else {
            return if now.up < deadline || first.failure.is_some() {
                Verdict::Wait(deadline)
            } else {
                Verdict::Silent
            };
        };
        let blamed = standing::problems(node, presence).into_iter().find(|problem| match problem.kind {
            ProblemKind::Failure => problem.key == standing::NODE || first.keys.contains(&problem.key),
            ProblemKind::Gap => false,
            _ => !first.excused.contains(&problem.key),
        });
        if let Some(problem) = blamed {
            first.well_since = None;
            return Verdict::Failed(problem.message);
        }
        first.since = now.up;
        let pool =
            self.world.revisions.get(&node.revision).and_then(|revision| pool_in(&revision.fleet, node.pool_names()));
        let is_watched =
            status.checks.iter().any(|check| check.state != CheckState::Failing) || !status.vrrp.is_empty();
        let soak = pool.filter(|_| is_watched).map_or(Duration::ZERO, |(_, pool)| pool.rollout.soak);
        match *first.well_since.get_or_insert(now.up) + soak {
            end if end > now.up => Verdict::Wait(end),
            _ => Verdict::Passed,
        }
    }
}

fn begin(trial: &mut Trial, node: &NodeId, excused: BTreeSet<String>, now: Now) {
    trial.batch = trial.waiting.clone();
    trial.proved.extend(trial.batch.remove_entry(node));
    let (node, keys) = (node.clone(), BTreeSet::new());
    trial.first = Some(First { node, since: now.up, keys, excused, well_since: None, failure: None });
}
