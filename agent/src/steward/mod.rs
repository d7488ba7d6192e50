//! Decides what the reconciler enforces, and what the node's status says.
//!
//! It weighs the stored desired state, its trial, a pause and a dismissal, and works the same with no coordinator.

mod custody;
mod judge;
mod mandate;
pub mod probe;
mod publish;
mod trial;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use muster_shared::blob::Hash;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use self::custody::Custody;
pub use self::mandate::Mandate;
use self::probe::Question;
use self::trial::Stage;
use crate::blobs::Blobs;
use crate::exports::Exports;
use crate::layout::Layout;
use crate::link::{Event, LinkState, Reports};
use crate::membership::{Departure, Identity};
use crate::pause;
use crate::reconcile::{Mode, Outcome, Target};
use crate::record::Record;
use crate::survey::Survey;
use crate::tasks::Tasks;
use crate::upgrade::Wish;

/// A pause goes on while the machine is suspended, and timers do not.
const CLOCK_CHECK: Duration = Duration::from_secs(30);
const DEPARTURE_RETRY: Duration = Duration::from_secs(3);

/// The steward's ends of the channels to the other parts.
pub struct Wiring {
    pub events: mpsc::Receiver<Event>,
    pub link: watch::Receiver<LinkState>,
    pub wake_link: Arc<Notify>,
    pub targets: watch::Sender<Option<Target>>,
    pub outcomes: watch::Receiver<Outcome>,
    pub questions: watch::Sender<Option<Question>>,
    pub answers: mpsc::Receiver<Question>,
    pub reports: watch::Sender<Reports>,
    pub wishes: watch::Sender<Wish>,
    pub survey: Survey,
}

pub struct Steward {
    layout: Layout,
    blobs: Blobs,
    wiring: Wiring,
    custody: Custody,
    exports: Exports,
    tasks: Tasks,
    paused_until: Option<u64>,
    departure: Option<Departure>,
    departed: Option<oneshot::Sender<()>>,
    /// Why the reconciler cannot run.
    breakdown: Option<String>,
    /// Of the last target.
    serial: u64,
    retries: u64,
    /// The blobs that the last collection left.
    retained: Option<BTreeSet<Hash>>,
}

impl Steward {
    /// Sets the first target and the first status, so that both stand before the link is up.
    pub fn new(layout: Layout, blobs: Blobs, wiring: Wiring) -> Self {
        let custody = Custody::open(layout.clone(), blobs.clone());
        let (paused_until, departure) = (pause::until(&layout), Departure::read(&layout).ok().flatten());
        let mut steward = Self {
            exports: Exports::new(&layout),
            tasks: Tasks::new(&layout),
            layout,
            blobs,
            wiring,
            custody,
            paused_until,
            departure,
            departed: None,
            breakdown: None,
            serial: 0,
            retries: 0,
            retained: None,
        };
        if departure.is_some() {
            steward.custody.abandon();
        }
        steward.aim(false);
        steward.gather();
        steward.publish();
        steward
    }

    /// Why the stored state cannot be read.
    pub fn failure(&self) -> Option<&str> {
        self.custody.failure.as_deref()
    }

    pub async fn run(mut self) -> Result<Infallible> {
        let mut answer = None;
        loop {
            let timers =
                [self.watch_pause(), self.judge(answer.take()), self.depart(), self.gather(), self.custody.retry_at];
            self.publish();
            self.collect();
            let timer = timers.into_iter().flatten().min();
            tokio::select! {
                biased;
                changed = self.wiring.outcomes.changed() => { changed?; self.breakdown = None; }
                answered = self.wiring.answers.recv() => answer = answered,
                event = self.wiring.events.recv() => self.handle(event.context("the link has ended")?).await,
                changed = self.wiring.link.changed() => changed?,
                () = self.exports.changed() => {}
                () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {
                    if self.custody.retry_at.is_some_and(|at| at <= Instant::now()) && self.custody.catch_up().await {
                        self.aim(false);
                    }
                }
            }
        }
    }

    async fn handle(&mut self, event: Event) {
        match event {
            Event::Desired(node, desired) => {
                self.departure = None;
                if self.custody.receive(node, desired).await {
                    self.aim(false);
                }
            }
            Event::Retry => {
                self.retries += 1;
                self.custody.catch_up().await;
                if let Some(trial) = self.custody.mandate.as_mut().and_then(|mandate| mandate.trial.as_mut()) {
                    trial.retry();
                    self.custody.save_trial();
                }
                self.aim(true);
            }
            Event::Dismissed(departure, done) => {
                self.custody.abandon();
                // It may hold a cloud token, which must not wait for the end of a pause. `depart` tries again.
                let _ = self.layout.forget(Mandate::FILE);
                (self.departure, self.departed) = (Some(departure), Some(done));
                self.aim(true);
            }
            Event::OwnExports => self.exports.reload(),
            Event::ExportsRefused(reason) => self.exports.note_refusal(&reason),
            Event::Task(number, task, answers) => self.tasks.start(number, task, answers),
            Event::Reboot(leave) => self.tasks.reboot(&leave, &self.wiring.reports.borrow().facts.boot_id),
            Event::Breakdown(cause) => self.breakdown = Some(cause),
            Event::Reload(done) => {
                self.set_pause(pause::until(&self.layout));
                self.publish();
                let _ = done.send(());
            }
        }
    }

    /// Gives the reconciler a new target.
    fn aim(&mut self, retry: bool) {
        let (resources, mode) = match (self.departure, &self.custody.mandate) {
            (Some(departure), _) => (Arc::default(), if departure.keep_files { Mode::LetGo } else { Mode::Enforce }),
            (None, Some(mandate)) => {
                (mandate.in_force(), if mandate.header.enforce { Mode::Enforce } else { Mode::Observe })
            }
            // No desired state is not an empty one.
            (None, None) => return,
        };
        let mode = if mode == Mode::Enforce && self.paused_until.is_some() { Mode::Observe } else { mode };
        let is_undone =
            self.custody.mandate.as_ref().and_then(Mandate::stage).is_some_and(|stage| stage != Stage::Trying);
        let mode = if mode == Mode::Enforce && is_undone { Mode::Rescue } else { mode };
        let unconfirmed = self.custody.mandate.as_ref().map(|mandate| mandate.unconfirmed.clone()).unwrap_or_default();
        self.exports.aim(&resources, retry);
        self.serial += 1;
        // A state that is replaced before its verdict has left contents, and they may be secrets.
        self.retained = None;
        self.wiring.targets.send_replace(Some(Target { serial: self.serial, resources, unconfirmed, mode, retry }));
    }

    fn gather(&mut self) -> Option<Instant> {
        let outcome = self.wiring.outcomes.borrow();
        if outcome.serial == self.serial && outcome.applied {
            self.exports.note_applied(outcome.changed);
        }
        self.exports.advance(Instant::now())
    }

    fn set_pause(&mut self, until: Option<u64>) {
        if std::mem::replace(&mut self.paused_until, until).is_some() != until.is_some() {
            tracing::info!("{}", if until.is_some() { "paused" } else { "no longer paused" });
            self.aim(false);
        }
    }

    fn watch_pause(&mut self) -> Option<Instant> {
        if self.paused_until.is_some() {
            pause::clear_away(&self.layout);
            self.set_pause(pause::until(&self.layout));
        }
        self.paused_until.map(|until| Instant::now() + pause::left(until).min(CLOCK_CHECK))
    }

    /// Forgets the fleet once a dismissal has been carried out, and says when to try again if that fails.
    fn depart(&mut self) -> Option<Instant> {
        let departure = self.departure.filter(|_| self.departed.is_some())?;
        let has_verdict = {
            let outcome = self.wiring.outcomes.borrow();
            outcome.serial == self.serial && outcome.busy.is_none()
        };
        if !has_verdict || (self.paused_until.is_some() && !departure.keep_files) {
            return None;
        }
        // Power fails in between: the departure is not marked complete, so all of this is done again.
        let forgotten =
            [Mandate::FILE, Identity::FILE].into_iter().try_for_each(|name| self.layout.forget(name).map(drop));
        if let Err(error) = forgotten.and_then(|()| Ok(Departure { complete: true, ..departure }.write(&self.layout)?))
        {
            tracing::error!("{error:#}");
            return Some(Instant::now() + DEPARTURE_RETRY);
        }
        let _ = self.departed.take()?.send(());
        None
    }

    fn collect(&mut self) {
        let outcome = self.wiring.outcomes.borrow();
        // Only a verdict tells all that the reconciler needs.
        if self.serial == 0 || outcome.serial != self.serial || outcome.busy.is_some() {
            return;
        }
        let stored = self.custody.mandate.iter().flat_map(Mandate::contents);
        let keep: BTreeSet<Hash> = outcome.needs.iter().map(|blob| blob.hash).chain(stored).collect();
        if self.retained.as_ref() != Some(&keep) {
            if let Err(error) = self.blobs.retain(&keep) {
                tracing::warn!("cannot remove old contents: {error}");
            }
            self.retained = Some(keep);
        }
    }
}
