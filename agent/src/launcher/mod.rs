//! The service's main process: it starts the agent, judges a trial, counts crashes and falls back.
//!
//! Self-upgrade never replaces it, so a rollback never depends on the new binary. It has one thread and no runtime.

pub(crate) mod child;
pub mod contract;
mod shelf;
mod slots;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use muster_shared::blob::Hash;
use muster_shared::logging::Format;
use muster_shared::text::one_line;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use sd_notify::NotifyState;

use self::child::Child;
use self::contract::{Blame, Request, SILENCE, Slot, Standing};
use self::shelf::Shelf;
pub(crate) use self::shelf::bequeath;
pub(crate) use self::slots::Slots;
use self::slots::{End, STEADY};
use crate::layout::Layout;
use crate::lock::Lock;
use crate::membership::{self, Application, Departure, Identity};
use crate::record::Record;

/// The unit's `RestartPreventExitStatus`.
const DO_NOT_RESTART: u8 = 78;
const STOP_GRACE: Duration = Duration::from_secs(5);
/// For a candidate whose time is up. The old agent is due back.
const SHORT_GRACE: Duration = Duration::from_millis(200);
const LONGEST_TRIAL: Duration = Duration::from_secs(86_400);
/// A launcher that wakes this much too late was frozen with its child, as a virtual machine is for a snapshot.
const FROZEN: Duration = Duration::from_secs(1);

enum Parting {
    Stopped,
    Switched,
    GaveUp(String),
    Ended(End),
}

struct Launcher {
    layout: Layout,
    shelf: Shelf,
    slots: Slots,
    signals: SignalFd,
    stopping: bool,
    ready: bool,
    /// It spans a candidate's starts, and begins anew with the launcher.
    trial_deadline: Option<Instant>,
    /// The last run ended in a fallback.
    has_just_fallen_back: bool,
}

/// Plain standard error: under systemd that is the journal, and a logging stack would double this process.
fn log(message: &str) {
    Format::wanted().log(tracing::Level::WARN, module_path!(), &format!("launcher: {message}"));
}

fn notify(state: NotifyState) {
    // Outside systemd nobody listens.
    let _ = sd_notify::notify(&[state]);
}

pub(crate) fn run(layout: Layout) -> Result<ExitCode> {
    let _ = nix::sys::prctl::set_name(c"muster-agent");
    let mask = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGCHLD]);
    mask.thread_block()?;
    let signals = SignalFd::with_flags(&mask, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    layout.prepare()?;
    let _alone = Lock::launcher(&layout)?;

    let reason = if [Identity::FILE, Application::FILE, Departure::FILE].iter().any(|name| layout.state(name).exists())
    {
        let (shelf, slots) = Shelf::open(&layout)?;
        let launcher = Launcher {
            layout,
            shelf,
            slots,
            signals,
            stopping: false,
            ready: false,
            trial_deadline: None,
            has_just_fallen_back: false,
        };
        match launcher.supervise() {
            Some(reason) => reason,
            None => return Ok(ExitCode::SUCCESS),
        }
    } else {
        membership::why_idle(&layout)
    };
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        bail!(reason);
    }
    log(&one_line(&reason));
    Ok(ExitCode::from(DO_NOT_RESTART))
}

impl Launcher {
    /// Runs agents until the service is stopped, or one gives up with a reason.
    fn supervise(mut self) -> Option<String> {
        while !self.stopping {
            let known = self.slots.fallback.clone();
            let (binary, path) = self.choose();
            let mut pause = Duration::ZERO;
            match self.watch(binary, &path) {
                Parting::Stopped => self.slots.stopped(),
                Parting::Switched => {}
                Parting::GaveUp(reason) => return Some(reason),
                Parting::Ended(end) => {
                    log(&format!("agent {binary:.12} {end}"));
                    pause = self.slots.ended(end);
                }
            }
            self.has_just_fallen_back = self.slots.fallback != known;
            if let Some(fallback) = self.slots.fallback.as_ref().filter(|_| self.has_just_fallen_back) {
                log(&format!("giving up agent {:.12}: {}", fallback.slot.binary, fallback.cause));
            }
            self.save();
            self.announce_ready();
            let until = Instant::now() + pause;
            while !self.stopping && Instant::now() < until {
                self.wait(None, until);
            }
        }
        None
    }

    fn choose(&mut self) -> (Hash, PathBuf) {
        loop {
            let binary = self.slots.start().unwrap_or(self.shelf.own);
            match self.shelf.find(binary) {
                Ok(path) => {
                    self.save();
                    let timeout = self.slots.trial_timeout();
                    self.trial_deadline =
                        timeout.map(|timeout| self.trial_deadline.unwrap_or(Instant::now() + timeout));
                    return (binary, path);
                }
                Err(error) => self.slots.fall_back(Blame::Machine, format!("{error:#}")),
            }
        }
    }

    /// A full disk must not keep an agent from running, so the launcher goes on from memory and saves when it can.
    fn save(&mut self) {
        if let Err(error) = self.shelf.save(&self.slots) {
            log(&format!("{error:#}"));
        }
    }

    fn announce_ready(&mut self) {
        if !std::mem::replace(&mut self.ready, true) {
            notify(NotifyState::Ready);
        }
    }

    fn standing(&self, binary: Hash, refusal: Option<String>) -> Standing {
        let (available, fallback) = (self.shelf.available(&self.slots), self.slots.fallback.clone());
        let (on_trial, has_just_fallen_back) = (self.trial_deadline.is_some(), self.has_just_fallen_back);
        Standing { binary, on_trial, available, fallback, has_just_fallen_back, refusal }
    }

    fn watch(&mut self, binary: Hash, path: &Path) -> Parting {
        let mut child = match Child::spawn(&self.layout, path) {
            Ok(child) => child,
            Err(error) => return Parting::Ended(End::Unstartable(Blame::Machine, error.to_string())),
        };
        child.tell(&self.standing(binary, None));
        let started = Instant::now();
        let (mut silent_at, mut has_spoken) = (started + SILENCE, false);
        loop {
            // Short sleeps during a trial, so that a freeze shows wherever it falls.
            let until = self.trial_deadline.map_or(silent_at, |deadline| deadline.min(Instant::now() + FROZEN));
            self.wait(Some(&child), until);
            let lost = until.elapsed();
            if lost >= FROZEN {
                silent_at = Instant::now() + SILENCE;
                self.trial_deadline = self.trial_deadline.map(|deadline| deadline + lost);
            }
            // In this order, so that a child's last words are read before its end is judged.
            let exited = child.has_exited();
            for request in child.requests() {
                (silent_at, has_spoken) = (Instant::now() + SILENCE, true);
                if let Some(parting) = self.answer(&mut child, binary, request, started) {
                    self.see_off(child, STOP_GRACE);
                    return parting;
                }
            }
            let now = Instant::now();
            if self.stopping {
                notify(NotifyState::Stopping);
                child.ask_to_stop();
                self.see_off(child, STOP_GRACE);
                return Parting::Stopped;
            } else if exited {
                return Parting::Ended(child.end());
            } else if now >= silent_at {
                return Parting::Ended(End::Hung);
            } else if self.trial_deadline.is_some_and(|deadline| now >= deadline) {
                child.ask_to_stop();
                self.see_off(child, SHORT_GRACE);
                return Parting::Ended(if has_spoken { End::Unconfirmed } else { End::Hung });
            }
        }
    }

    fn answer(&mut self, child: &mut Child, binary: Hash, request: Request, started: Instant) -> Option<Parting> {
        match request {
            Request::Alive => {
                self.announce_ready();
                notify(NotifyState::Watchdog);
                if started.elapsed() >= STEADY {
                    self.slots.ran_steadily();
                }
                let _ = self.shelf.save(&self.slots);
            }
            Request::Keep => {
                self.slots.keep();
                self.trial_deadline = None;
                self.save();
                child.tell(&self.standing(binary, None));
            }
            Request::Try { slot, timeout_ms } => {
                let refusal = self.begin_trial(slot, Duration::from_millis(timeout_ms)).err();
                child.tell(&self.standing(binary, refusal.as_ref().map(|error| format!("{error:#}"))));
                return refusal.is_none().then_some(Parting::Switched);
            }
            // A candidate has no say in whether the service goes on.
            Request::GiveUp(reason) => return self.trial_deadline.is_none().then_some(Parting::GaveUp(reason)),
        }
        None
    }

    fn begin_trial(&mut self, slot: Slot, timeout: Duration) -> Result<()> {
        ensure!(self.trial_deadline.is_none(), "another trial is under way");
        self.shelf.take_in(slot.binary)?;
        let mut slots = self.slots.clone();
        slots.begin_trial(slot, timeout.min(LONGEST_TRIAL));
        self.shelf.save(&slots)?;
        self.slots = slots;
        Ok(())
    }

    /// Gives a child time to exit, and then kills it.
    fn see_off(&mut self, mut child: Child, grace: Duration) {
        let until = Instant::now() + grace;
        while !child.has_exited() && Instant::now() < until {
            self.wait(None, until);
        }
    }

    /// Sleeps until a signal comes, the child speaks or the time is up.
    fn wait(&mut self, child: Option<&Child>, until: Instant) {
        let sources = [Some(self.signals.as_fd()), child.and_then(Child::socket)];
        let mut sources: Vec<_> = sources.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let left = until.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
        let _ = poll(&mut sources, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX));
        while let Ok(Some(signal)) = self.signals.read_signal() {
            self.stopping |= signal.ssi_signo != Signal::SIGCHLD as u32;
        }
    }
}
