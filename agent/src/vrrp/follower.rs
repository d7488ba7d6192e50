//! Follows the state of keepalived's instances, whoever wrote its config.
//!
//! Where there are generated ones, the FIFO tells of each transition. Elsewhere keepalived is asked when there is a
//! sign of one: a virtual address came or went, or it logged something.

use std::collections::{BTreeMap, BTreeSet};
use std::future::pending;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use muster_shared::desired::{KEEPALIVED_CONFIG, VipSpec};
use muster_shared::report::{self, CheckStatus, VrrpState, VrrpStatus};
use nix::sys::inotify::AddWatchFlags;
use tokio::sync::{Notify, watch};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep_until};

use super::addresses::{self, Misplaced};
use super::duty::Duty;
use super::fifo::{Event, Fifo};
use super::instance::Instance;
use super::journal::Journal;
use super::look::{Look, look};
use super::{Numbered, tracks};
use crate::facts::addresses::Changes;
use crate::host::events::Notifier;
use crate::layout::Layout;
use crate::news::publish;

/// Between two looks while a state is unknown or an address is misplaced. The first lets a transition finish.
const PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(600));

#[derive(Clone, PartialEq)]
pub struct Aim {
    pub is_managed: bool,
    pub is_drained: bool,
    /// Without it, hooks, checks and cloud addresses still follow an instance that already runs.
    pub enforces: bool,
    pub vips: Vec<VipSpec>,
}

struct Follower {
    layout: Layout,
    aim: Aim,
    instances: Vec<Instance>,
    duties: BTreeMap<String, Duty>,
    news: Arc<Notify>,
    fifo: Option<Fifo>,
    /// What the FIFO has said since the last look began, which is at least as new as what that finds.
    heard: BTreeMap<String, VrrpState>,
    look_at: Option<Instant>,
    pause: Duration,
    /// What the last look found, and those of them that the one before had found too.
    suspected: Vec<Misplaced>,
    confirmed: Vec<Misplaced>,
    repairs: BTreeMap<String, u32>,
}

pub async fn run(
    layout: Layout,
    mut aims: watch::Receiver<Numbered<Aim>>,
    mut checks: watch::Receiver<Vec<CheckStatus>>,
    answers: watch::Sender<Numbered<Vec<VrrpStatus>>>,
) {
    let is_live = !layout.is_confined();
    let mut changes = is_live.then(Changes::new).and_then(Result::ok);
    let Some(aim) = wait_for_keepalived(&mut aims, &mut changes, &answers).await else { return };
    let (instances, duties, news, fifo, heard, look_at, suspected, confirmed, repairs) = Default::default();
    let pause = PAUSES.0;
    let mut follower =
        Follower { layout, aim, instances, duties, news, fifo, heard, look_at, pause, suspected, confirmed, repairs };
    let (mut looks, mut journal, mut doubt_at) = (JoinSet::new(), None, None);
    let (mut asked, mut answered, mut held) = (0, 0, addresses::held());
    loop {
        let (request, aim) = aims.borrow_and_update().clone();
        follower.take(aim, &checks.borrow_and_update());
        if request > asked {
            (asked, follower.look_at, follower.pause) = (request, Some(Instant::now()), PAUSES.0);
        }
        if looks.is_empty() && follower.look_at.take_if(|at| *at <= Instant::now()).is_some() {
            follower.heard.clear();
            let (layout, aim, suspected) = (follower.layout.clone(), follower.aim.clone(), follower.suspected.clone());
            looks.spawn(async move { (request, spawn_blocking(move || look(&layout, &aim, &suspected)).await) });
        }
        journal = (is_live && !follower.hears_transitions()).then(|| journal.take().unwrap_or_else(Journal::new));
        publish(&answers, (answered, follower.statuses()));

        let look_at = follower.look_at.filter(|_| looks.is_empty());
        tokio::select! {
            changed = aims.changed() => if changed.is_err() { return },
            Ok(()) = checks.changed() => {}
            () = follower.news.notified() => {}
            () = or_never(look_at.map(sleep_until)) => {}
            () = Fifo::wait(follower.fifo.as_ref()) => follower.listen(),
            () = or_never(journal.as_mut().map(Journal::transition)) => follower.look_in(Duration::ZERO),
            Some(Ok((request, found))) = looks.join_next() => {
                follower.learn(found.unwrap_or_default());
                answered = request;
            }
            () = or_never(changes.as_mut().map(Changes::next)) => {
                let before = std::mem::replace(&mut held, addresses::held());
                if held.symmetric_difference(&before).any(|ip| follower.instances.iter().any(|it| it.has(*ip))) {
                    // keepalived moves the address first, and then says why.
                    let wait = if follower.hears_transitions() { PAUSES.0 } else { Duration::ZERO };
                    doubt_at = doubt_at.or(Some(Instant::now() + wait));
                }
            }
            () = or_never(doubt_at.map(sleep_until)) => {
                doubt_at = None;
                follower.doubt(&held);
            }
        }
    }
}

async fn or_never(future: Option<impl Future<Output = ()>>) {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}

/// Sleeps, and reports no instance, on a node that has no keepalived config.
async fn wait_for_keepalived(
    aims: &mut watch::Receiver<Numbered<Aim>>,
    changes: &mut Option<Changes>,
    answers: &watch::Sender<Numbered<Vec<VrrpStatus>>>,
) -> Option<Aim> {
    let config = Path::new(KEEPALIVED_CONFIG);
    let directory = config.parent()?;
    let notifier = directory.exists().then(Notifier::new).and_then(Result::ok);
    let appears = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO;
    notifier.iter().for_each(|notifier| _ = notifier.inotify.add_watch(directory, appears));
    loop {
        let (request, aim) = aims.borrow_and_update().clone();
        if aim.is_managed || config.exists() {
            return Some(aim);
        }
        publish(answers, (request, Vec::new()));
        tokio::select! {
            changed = aims.changed() => changed.ok()?,
            _ = Notifier::events(notifier.as_ref()) => {}
            () = or_never(changes.as_mut().map(Changes::next)) => {}
        }
    }
}

impl Follower {
    fn take(&mut self, aim: Aim, checks: &[CheckStatus]) {
        if !aim.vips.is_empty() && self.fifo.is_none() && !self.layout.is_confined() {
            if aim.enforces {
                tracks::prepare(&self.layout).unwrap_or_else(|error| tracing::warn!("{error:#}"));
            }
            self.fifo = Fifo::open(Path::new(tracks::FIFO));
            // What piled up while no agent listened is over. The next look tells what has come of it.
            Fifo::take(&mut self.fifo);
        }
        for spec in &aim.vips {
            let new = || Duty::new(&self.layout, spec, &self.news);
            self.duties.entry(spec.name.to_string()).or_insert_with(new).aim(spec, checks);
        }
        // A duty outlives its VIP until keepalived has let go and on_backup has run.
        let is_needed = |name: &str| {
            aim.vips.iter().any(|spec| spec.name.as_str() == name)
                || self.instances.iter().any(|instance| instance.is_generated && instance.name == name)
        };
        let done = self.duties.extract_if(.., |name, duty| !is_needed(name) && duty.is_idle());
        done.for_each(|(_, duty)| duty.remove_files());
        self.fifo.take_if(|_| self.duties.is_empty());
        self.aim = aim;
    }

    fn hears_transitions(&self) -> bool {
        self.fifo.is_some() && self.instances.iter().any(|instance| instance.is_generated)
    }

    fn look_in(&mut self, wait: Duration) {
        self.look_at = self.look_at.into_iter().chain([Instant::now() + wait]).min();
    }

    fn doubt(&mut self, held: &BTreeSet<IpAddr>) {
        if !self.suspected.is_empty() || !addresses::misplaced(&self.instances, held).is_empty() {
            self.pause = PAUSES.0;
            self.look_in(Duration::ZERO);
        }
    }

    fn listen(&mut self) {
        for event in Fifo::take(&mut self.fifo) {
            match event {
                Event::Closed => self.look_in(PAUSES.0),
                Event::MastersMet(name) => self.duties.get(&name).into_iter().for_each(Duty::masters_met),
                Event::Entered(name, state) => {
                    match self.instances.iter_mut().find(|instance| instance.name == name) {
                        Some(instance) => instance.state = state,
                        None => self.look_in(Duration::ZERO),
                    }
                    self.duties.get_mut(&name).into_iter().for_each(|duty| duty.set_master(state == VrrpState::Master));
                    self.heard.insert(name, state);
                }
            }
        }
    }

    fn learn(&mut self, Look { instances, misplaced, repaired }: Look) {
        self.listen();
        self.instances = instances;
        for instance in &mut self.instances {
            instance.state = self.heard.get(&instance.name).copied().unwrap_or(instance.state);
        }
        for (name, duty) in &mut self.duties {
            match self.instances.iter().find(|instance| instance.is_generated && instance.name == *name) {
                Some(instance) if instance.state == VrrpState::Unknown => {}
                Some(instance) => duty.set_master(instance.state == VrrpState::Master),
                None if self.heard.contains_key(name) => {}
                None => duty.set_absent(),
            }
        }
        repaired.into_iter().for_each(|name| *self.repairs.entry(name).or_default() += 1);
        self.confirmed = misplaced.iter().filter(|found| self.suspected.contains(found)).cloned().collect();
        self.suspected = misplaced;
        let is_unsure = self.instances.iter().any(|instance| instance.state == VrrpState::Unknown);
        if !self.layout.is_confined() && (is_unsure || !self.suspected.is_empty()) {
            self.look_in(self.pause);
            self.pause = (self.pause * 2).min(PAUSES.1);
        } else {
            self.pause = PAUSES.0;
        }
    }

    fn statuses(&self) -> Vec<VrrpStatus> {
        let status = |instance: &Instance| {
            let misplaced = self.confirmed.iter().filter(|found| found.instance == instance.name);
            let duty = self.duties.get(&instance.name).into_iter().flat_map(Duty::problems);
            let problem = misplaced.map(Misplaced::problem).chain(duty).collect::<Vec<_>>().join("; ");
            let problem = (!problem.is_empty()).then(|| report::message(&problem));
            VrrpStatus { problem, repairs: self.repairs.get(&instance.name).copied().unwrap_or(0), ..instance.status() }
        };
        let by_name: BTreeMap<_, _> = self.instances.iter().map(|instance| (&instance.name, instance)).collect();
        by_name.into_values().map(status).collect()
    }
}
