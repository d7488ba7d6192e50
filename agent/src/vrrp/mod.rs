//! Follows the state of keepalived's VRRP instances, with no help from its config.
//!
//! keepalived is asked only when there is a sign of change: a virtual address came or went, or it logged a transition.

mod config;
mod dump;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use muster_shared::desired::Resource;
use muster_shared::report::{BackendStatus, CheckStatus, VrrpState, VrrpStatus};
use nix::sys::inotify::AddWatchFlags;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, sleep, sleep_until};

use crate::facts::{self, Changes};
use crate::host::events::Notifier;
use crate::host::systemd::{self, UnitState};
use crate::layout::Layout;
use crate::reconcile::Mode;
use crate::resources::KEEPALIVED_UNIT;

/// Lets somebody's restart of keepalived finish before it counts as stopped.
const RESTART_GRACE: Duration = Duration::from_secs(5);

/// Each look at the journal costs a process, so the pause between two grows while only others write to it.
const JOURNAL_PAUSES: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(4));
/// The same, for asking again after keepalived has left a state unknown.
const UNKNOWN_PAUSES: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(600));

/// The number of the last request that it answers, and the instances.
type Answer = (u64, Vec<VrrpStatus>);

struct Follower {
    requests: watch::Sender<u64>,
    answers: watch::Receiver<Answer>,
    task: JoinHandle<()>,
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Vrrp {
    layout: Layout,
    follower: Option<Follower>,
    last: Answer,
}

impl Vrrp {
    pub fn new(layout: &Layout) -> Self {
        Self { layout: layout.clone(), follower: None, last: Answer::default() }
    }

    pub fn aim(&mut self, resources: &[Resource], _mode: Mode) {
        if !resources.iter().any(|resource| resource.key() == Resource::KEEPALIVED_KEY) {
            (self.follower, self.last) = Default::default();
        } else if self.follower.is_none() {
            let ((requests, requested), (answered, answers)) = (watch::channel(1), watch::channel(Answer::default()));
            let task = tokio::spawn(follow(self.layout.clone(), requested, answered));
            self.follower = Some(Follower { requests, answers, task });
        }
    }

    /// [`Self::busy`] holds until the states are from after this call.
    pub fn note_change(&mut self, key: &str) {
        if key == Resource::KEEPALIVED_KEY {
            self.follower.iter().for_each(|follower| follower.requests.send_modify(|request| *request += 1));
        }
    }

    pub fn note_checks(&mut self, _checks: &[CheckStatus]) {}

    pub fn backends(&self) -> Vec<BackendStatus> {
        Vec::new()
    }

    /// The resources that may need putting right, and how long to wait before looking.
    pub fn suspects(&self) -> Vec<(&'static str, Duration)> {
        let is_stopped = self.statuses().iter().any(|instance| instance.state == VrrpState::Stopped);
        is_stopped.then_some((Resource::KEEPALIVED_KEY, RESTART_GRACE)).into_iter().collect()
    }

    pub fn busy(&self) -> Option<String> {
        (*self.follower.as_ref()?.requests.borrow() > self.last.0).then(|| "asking keepalived for its state".to_owned())
    }

    pub fn statuses(&self) -> &[VrrpStatus] {
        &self.last.1
    }

    pub async fn changed(&mut self) {
        if let Some(follower) = &mut self.follower
            && follower.answers.changed().await.is_ok()
        {
            self.last = follower.answers.borrow_and_update().clone();
        } else {
            std::future::pending().await
        }
    }
}

async fn follow(layout: Layout, mut requests: watch::Receiver<u64>, answers: watch::Sender<Answer>) {
    let is_live = !layout.is_confined();
    let mut addresses = is_live.then(Changes::new).and_then(Result::ok);
    let mut journal = Journal::new(is_live);
    let mut unknown_pause = UNKNOWN_PAUSES.0;
    loop {
        let request = *requests.borrow_and_update();
        let (held_before, layout) = (held(), layout.clone());
        let instances = spawn_blocking(move || look(&layout)).await.unwrap_or_default();
        let is_unsure = is_live && instances.iter().any(|instance| instance.state == VrrpState::Unknown);
        unknown_pause = if is_unsure { (unknown_pause * 2).min(UNKNOWN_PAUSES.1) } else { UNKNOWN_PAUSES.0 };
        let virtual_addresses: Vec<_> = instances.iter().flat_map(|instance| instance.addresses.clone()).collect();
        answers.send_replace((request, instances));

        let moved = async {
            let Some(addresses) = &mut addresses else { return std::future::pending().await };
            while !held().symmetric_difference(&held_before).any(|address| virtual_addresses.contains(address)) {
                addresses.next().await;
            }
        };
        tokio::select! {
            asked = requests.changed() => if asked.is_err() { return },
            () = moved => {}
            () = journal.transition() => {}
            () = sleep(unknown_pause), if is_unsure => {}
        }
    }
}

fn look(layout: &Layout) -> Vec<VrrpStatus> {
    let service = (!layout.is_confined()).then(|| UnitState::of(KEEPALIVED_UNIT).ok()).flatten();
    let Some(service) = service else { return config::instances(layout, VrrpState::Unknown) };
    if service.is_stopped() || service.has_crashed() {
        return config::instances(layout, VrrpState::Stopped);
    }
    dump::ask(service.main_pid).unwrap_or_else(|| {
        let (mut instances, held) = (config::instances(layout, VrrpState::Unknown), held());
        for instance in &mut instances {
            if instance.addresses.iter().any(|address| held.contains(address)) {
                instance.state = VrrpState::Master;
            }
        }
        instances
    })
}

fn held() -> BTreeSet<IpAddr> {
    facts::all_addresses().into_iter().map(|(address, _)| address.ip).collect()
}

/// Tells of transitions that move no address, such as from BACKUP to FAULT.
struct Journal {
    notifier: Option<Notifier>,
    /// keepalived's last line about a state.
    last: Option<String>,
    /// The journal has been written since it was last read.
    is_unread: bool,
    pause: Duration,
    read_at: Instant,
}

impl Journal {
    fn new(is_live: bool) -> Self {
        let notifier = is_live.then(Notifier::new).and_then(Result::ok);
        let journal = Self { notifier, last: None, is_unread: false, pause: JOURNAL_PAUSES.0, read_at: Instant::now() };
        journal.watch_directories();
        journal
    }

    /// Safe to cancel.
    async fn transition(&mut self) {
        loop {
            if !self.is_unread {
                self.watch_directories();
                Notifier::events(self.notifier.as_ref()).await;
                self.is_unread = true;
            }
            sleep_until(self.read_at + self.pause).await;
            self.notifier.iter().for_each(|notifier| while notifier.inotify.read_events().is_ok() {});
            let last = spawn_blocking(last_transition).await.ok().flatten();
            let is_news = last != self.last;
            let is_calm = is_news || self.read_at.elapsed() > JOURNAL_PAUSES.1 * 2;
            self.pause = if is_calm { JOURNAL_PAUSES.0 } else { (self.pause * 2).min(JOURNAL_PAUSES.1) };
            (self.last, self.is_unread, self.read_at) = (last, false, Instant::now());
            if is_news {
                return;
            }
        }
    }

    /// Again each time, because journald moves from `/run` to `/var` during boot.
    fn watch_directories(&self) {
        let Some(notifier) = &self.notifier else { return };
        let machine = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
        for base in ["/run/log/journal", "/var/log/journal"] {
            for directory in [base, &format!("{base}/{}", machine.trim())] {
                let _ = notifier.inotify.add_watch(directory, AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CREATE);
            }
        }
    }
}

fn last_transition() -> Option<String> {
    let log = systemd::log(KEEPALIVED_UNIT, &["--lines=200", "--output=short-monotonic"]).ok()?.to_lowercase();
    let signs = [" state", "start", "stop", "reload", "exit", "died", "deactivated"];
    log.lines().rfind(|line| signs.iter().any(|sign| line.contains(sign))).map(str::to_owned)
}

/// From `192.0.2.1` or `192.0.2.1/24`.
fn address(word: &str) -> Option<IpAddr> {
    word.split('/').next()?.parse().ok()
}

fn tidy(mut instances: Vec<VrrpStatus>) -> Vec<VrrpStatus> {
    for instance in &mut instances {
        instance.addresses.sort();
        instance.addresses.dedup();
    }
    instances.sort_by(|one, other| one.instance.cmp(&other.instance));
    instances
}
