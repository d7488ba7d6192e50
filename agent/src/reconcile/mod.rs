//! Keeps the machine as a [`Target`] says, and tells how it stands in an [`Outcome`].
//!
//! [`group`] sorts the resources into groups, [`schedule`] says when each gets a [`pass`], in which [`order`], and
//! [`drift`] says which may need one. Passes block, so each has a thread while it runs; this loop only hands out work
//! and collects results.

mod action;
mod drift;
mod group;
mod ledger;
mod member;
mod order;
mod pass;
mod places;
mod schedule;
mod slot;
mod target;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use muster_shared::desired::Resource;

pub use target::{Mode, Outcome, Target};
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep_until;

pub use self::drift::Watcher;
use self::group::Group;
use self::ledger::Ledger;
use self::pass::Report;
use self::schedule::Schedule;
use crate::blobs::Blobs;
use crate::health::Checks;
use crate::host::directories::Directories;
use crate::host::files::Files;
use crate::host::lock;
use crate::host::nftables::Monitor;
use crate::layout::Layout;
use crate::resources::Machine;
use crate::resources::reserve::Reserve;
use crate::vrrp::Vrrp;

/// Finds what inotify cannot see: a write through another hard link, a mapping or another machine, and a new mount.
const SWEEP: Duration = Duration::from_secs(60);
const SWEEP_WITHOUT_INOTIFY: Duration = Duration::from_secs(2);
/// Lets an editor finish the several steps in which it saves a file.
const DEBOUNCE: Duration = Duration::from_millis(10);

/// The least time between two outcomes that only tell of progress.
const PROGRESS: Duration = Duration::from_millis(100);

/// What passes share.
struct Workbench {
    machine: Machine,
    ledger: Ledger,
    watcher: Watcher,
}

struct Reconciler {
    bench: Arc<Workbench>,
    target: Target,
    schedule: Schedule,
    passes: JoinSet<(Arc<Group>, Report)>,
    checks: Checks,
    vrrp: Vrrp,
    /// Only while the target has a firewall.
    firewall: Option<Monitor>,
    changed: bool,
    /// The machine has changed since the checks were last told to start afresh.
    unproven: bool,
}

/// Returns when the sender of `targets` is dropped. Fails only if the ledger is damaged or of a newer format.
pub async fn run(
    layout: Layout,
    blobs: Blobs,
    mut targets: watch::Receiver<Option<Target>>,
    outcomes: watch::Sender<Outcome>,
) -> Result<()> {
    let Ok(Some(first)) = targets.wait_for(Option::is_some).await.map(|target| target.clone()) else { return Ok(()) };
    let mut contents = blobs.changes();
    let mut reconciler = Reconciler::open(layout, blobs, first).await?;
    let mut swept = Instant::now();
    let mut next_progress = Instant::now() + PROGRESS;
    let mut has_news = true;
    loop {
        let now = Instant::now();
        let mut wake = swept + if reconciler.bench.watcher.is_blind() { SWEEP_WITHOUT_INOTIFY } else { SWEEP };
        if wake <= now {
            reconciler.schedule.sweep(now);
            (swept, wake) = (now, now + SWEEP_WITHOUT_INOTIFY);
        }
        wake = reconciler.start_passes(now).map_or(wake, |next| next.min(wake));
        if has_news && now < next_progress && reconciler.is_under_way() {
            wake = wake.min(next_progress);
        } else if std::mem::take(&mut has_news) {
            let outcome = reconciler.outcome();
            if *outcomes.borrow() != outcome {
                outcomes.send_replace(outcome);
            }
            next_progress = now + PROGRESS;
        }

        tokio::select! {
            changed = targets.changed() => {
                let Ok(target) = changed.map(|()| targets.borrow_and_update().clone()) else { return Ok(()) };
                target.into_iter().for_each(|target| reconciler.take(target));
                has_news = true;
            }
            Some(finished) = reconciler.passes.join_next() => {
                let (group, report) = finished?;
                reconciler.finish(&group, report);
                // Each turn of this loop goes through every group.
                while let Some(finished) = reconciler.passes.try_join_next() {
                    let (group, report) = finished?;
                    reconciler.finish(&group, report);
                }
                has_news = true;
            }
            keys = reconciler.bench.watcher.next() => {
                keys.iter().for_each(|key| reconciler.schedule.look_at(key, Instant::now() + DEBOUNCE));
            }
            () = Monitor::changed(reconciler.firewall.as_ref()) => {
                reconciler.schedule.look_at(Resource::FIREWALL_KEY, Instant::now() + DEBOUNCE);
            }
            Ok(()) = contents.changed() => reconciler.schedule.content_changed(Instant::now()),
            () = reconciler.checks.changed() => {
                reconciler.vrrp.note_checks(&reconciler.checks.statuses());
                (has_news, next_progress) = (true, now);
            }
            () = reconciler.vrrp.changed() => {
                for (key, after) in reconciler.vrrp.suspects() {
                    reconciler.schedule.look_at(key, Instant::now() + after);
                }
                (has_news, next_progress) = (true, now);
            }
            () = sleep_until(wake.into()) => {}
        }
    }
}

/// Fails if [`run`] would, for a record that cannot be read. No reconciler need be stopped for it.
pub fn check_records(layout: &Layout) -> Result<()> {
    Ledger::open(layout).and_then(|_| Directories::open(layout)).map(drop)
}

impl Reconciler {
    async fn open(layout: Layout, blobs: Blobs, first: Target) -> Result<Self> {
        let (checks, vrrp) = (Checks::new(&layout), Vrrp::new(&layout));
        let watcher = Watcher::new(&layout);
        let bench = spawn_blocking(move || -> Result<_> {
            let (ledger, files) = (Ledger::open(&layout)?, Files::open(&layout)?);
            Ok(Arc::new(Workbench {
                machine: Machine { reserve: Reserve::new(&layout), layout, blobs, files, wanted: Mutex::default() },
                ledger,
                watcher,
            }))
        });
        let (bench, target) = (bench.await??, first.clone());
        let (schedule, passes, firewall, changed, unproven) = Default::default();
        let mut reconciler = Self { bench, target, schedule, passes, checks, vrrp, firewall, changed, unproven };
        reconciler.take(first);
        Ok(reconciler)
    }

    fn take(&mut self, mut target: Target) {
        self.schedule.is_hurried = target.mode == Mode::Rescue;
        self.bench.machine.reserve.begin(target.mode == Mode::Rescue);
        if self.schedule.is_hurried {
            target.mode = Mode::Enforce;
        }
        let resources = if target.mode == Mode::LetGo { &[] } else { &*target.resources };
        self.unproven |= self.checks.set(resources);
        self.vrrp.aim(resources, target.mode);
        self.vrrp.note_checks(&self.checks.statuses());
        *lock(&self.bench.machine.wanted) = target.resources.clone();
        self.target = target;
        self.changed = false;
        self.regroup(self.target.retry);
    }

    fn regroup(&mut self, retry: bool) {
        let groups = self.bench.ledger.read(|ledger| group::groups(&self.target, ledger));
        self.schedule.regroup(groups, retry, Instant::now());
        self.bench.watcher.retain(|key| self.schedule.has_key(key));
        let has_firewall = self.schedule.has_key(Resource::FIREWALL_KEY) && !self.bench.machine.layout.is_confined();
        // Where the kernel will not tell of changes, the sweep finds them.
        self.firewall = has_firewall.then(|| self.firewall.take().or_else(|| Monitor::new().ok())).flatten();
    }

    fn start_passes(&mut self, now: Instant) -> Option<Instant> {
        let (due, wake) = self.schedule.start(now);
        for job in due {
            let bench = self.bench.clone();
            self.passes.spawn_blocking(move || {
                let report = pass::run(&bench.machine, &bench.ledger, &bench.watcher, &job);
                (job.group, report)
            });
        }
        wake
    }

    fn finish(&mut self, group: &Arc<Group>, report: Report) {
        self.changed |= report.changed;
        self.unproven |= report.changed;
        if report.changed || !report.repaired.is_empty() {
            group.keys().for_each(|key| self.vrrp.note_change(key));
        }
        if !self.schedule.finish(group, report, Instant::now()) {
            self.regroup(false);
        }
    }

    fn is_under_way(&self) -> bool {
        self.schedule.running().next().is_some() && self.schedule.busy().is_some()
    }

    fn outcome(&mut self) -> Outcome {
        let applying = self.schedule.busy();
        let applied = applying.is_none();
        if applied && std::mem::take(&mut self.unproven) {
            self.checks.refresh();
        }
        let mut needs = self.bench.ledger.needs();
        needs.extend(self.schedule.running().flat_map(|group| group.contents()));
        needs.extend(
            self.target.resources.iter().filter(|_| self.target.mode != Mode::LetGo).filter_map(Resource::content),
        );
        Outcome {
            serial: self.target.serial,
            busy: applying.or_else(|| self.checks.busy()).or_else(|| self.vrrp.busy()),
            applied,
            changed: self.changed,
            resources: self.schedule.statuses(),
            checks: self.checks.statuses(),
            vrrp: self.vrrp.statuses(),
            backends: self.vrrp.backends(),
            needs,
        }
    }
}
