//! Watches Muster's own HAProxy, and does for it what it cannot do across a reload.

pub mod files;
pub(crate) mod socket;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use muster_shared::desired::Track;
use muster_shared::report::BackendStatus;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use self::socket::{Server, Stats};
use super::{Numbered, tracks};
use crate::host::process::Process;
use crate::layout::Layout;
use crate::news::publish;

const INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_WHILE_CHECKING: Duration = Duration::from_millis(25);
/// For this many seconds after a start or a reload, one passing check is enough, and first checks are waited for.
const YOUTH: u64 = 5;
/// Questions in a row without an answer, after which the node gives its VIPs up, and after which HAProxy is killed.
const STALLED: u32 = 2;
const HOPELESS: u32 = 6;

#[derive(Clone, PartialEq)]
pub struct Aim {
    pub draining: Vec<SocketAddr>,
    pub enforces: bool,
}

#[derive(Clone, Default, PartialEq)]
pub struct Answer {
    /// `None` while the balancer does not answer.
    pub backends: Option<Vec<BackendStatus>>,
    /// keepalived holds that against the node. A worker that hangs up during a reload is no such case.
    pub is_down: bool,
}

/// What the worker that takes new connections says of itself.
pub struct Glance {
    /// Of the config that it runs.
    pub digest: String,
    /// Each backend has been checked, or has had its time.
    pub is_settled: bool,
    stats: Stats,
}

/// Also lets in the backends whose first check has passed, and saves what a reload must know.
pub fn glance(layout: &Layout) -> io::Result<Glance> {
    let mut stats = socket::stats()?;
    let is_young = stats.uptime < YOUTH;
    for server in stats.servers.iter_mut().filter(|server| is_young && server.is_rising()) {
        socket::let_in(server)?;
    }
    files::save_states(layout, stats.servers.iter().filter(|server| server.is_sound()).map(Server::id).collect());
    let is_settled = !is_young || stats.servers.iter().all(|server| server.is_checked);
    if is_settled {
        tracks::set(layout, Track::Unbalanced, false);
    }
    Ok(Glance { digest: stats.digest.clone(), is_settled, stats })
}

pub(super) async fn watch(
    layout: Layout,
    mut aims: watch::Receiver<Numbered<Aim>>,
    answers: watch::Sender<Numbered<Answer>>,
) {
    let mut watcher = Watcher { layout, silences: 0, swept: None, verdicts: BTreeMap::new() };
    loop {
        let (request, aim) = aims.borrow_and_update().clone();
        let Ok((found, back)) = spawn_blocking(move || (watcher.look(&aim), watcher)).await else { return };
        watcher = back;
        let is_settled = found.as_ref().is_none_or(|(is_settled, _)| *is_settled);
        if is_settled {
            let is_set = |track| tracks::is_set(&watcher.layout, track);
            let is_down = found.is_none() && [Track::Unbalanced, Track::Stalled].into_iter().any(is_set);
            publish(&answers, (request, Answer { backends: found.map(|(_, backends)| backends), is_down }));
        }
        tokio::select! {
            changed = aims.changed() => if changed.is_err() { return },
            () = sleep(if is_settled { INTERVAL } else { INTERVAL_WHILE_CHECKING }) => {}
        }
    }
}

struct Watcher {
    layout: Layout,
    silences: u32,
    /// The worker and the servers that were down when connections in older workers were last closed.
    swept: Option<(u32, Vec<String>)>,
    /// Of the servers that were not sound at the last look, by [`Server::id`].
    verdicts: BTreeMap<String, String>,
}

impl Watcher {
    fn look(&mut self, aim: &Aim) -> Option<(bool, Vec<BackendStatus>)> {
        let glance = glance(&self.layout);
        let is_silent = glance.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.silences = if is_silent { self.silences + 1 } else { 0 };
        if !is_silent || self.silences >= STALLED {
            tracks::set(&self.layout, Track::Stalled, is_silent);
        }
        if self.silences >= HOPELESS && aim.enforces {
            tracing::warn!("the balancer does not answer, and is killed so that it starts again");
            let _ = Process::new("systemctl", ["kill", "--signal=KILL", files::UNIT], Duration::from_secs(30)).run();
            self.silences = STALLED;
        }
        let Glance { mut stats, is_settled, .. } = glance.ok()?;
        self.sweep(&stats);
        self.keep_verdicts(&mut stats.servers);

        // Old workers are asked only while somebody waits for the answer.
        let lingering = (!aim.draining.is_empty()).then(|| socket::lingering(stats.pid).ok()).flatten();
        // The master is deaf for a moment after a reload, and a missing count must not pass for a verdict.
        let is_settled = is_settled && (lingering.is_some() || aim.draining.is_empty() || stats.uptime >= YOUTH);
        let status = |server: Server| {
            let (vip, service) = server.listener.split_once(':')?;
            let older = lingering.as_ref().filter(|_| aim.draining.contains(&server.address));
            let older = older.map(|all| all.iter().filter(|session| session.server == server.id()).count() as u32);
            Some(BackendStatus {
                vip: vip.parse().ok()?,
                service: service.parse().ok()?,
                address: server.address,
                up: server.is_up(),
                connections: older.map(|older| older + server.connections),
                message: (!server.is_up()).then_some(server.verdict),
            })
        };
        Some((is_settled, stats.servers.into_iter().filter_map(status).collect()))
    }

    fn keep_verdicts(&mut self, servers: &mut [Server]) {
        let earlier = std::mem::take(&mut self.verdicts);
        for server in servers.iter_mut().filter(|server| !server.is_sound()) {
            let id = server.id();
            if let Some(verdict) = earlier.get(&id) {
                server.recall(verdict);
            }
            self.verdicts.insert(id, server.verdict.clone());
        }
    }

    /// A worker that has been replaced checks nothing any more, so it does not close connections by itself.
    fn sweep(&mut self, stats: &Stats) {
        let down = stats.servers.iter().filter(|server| server.is_checked && !server.is_up());
        let down = (stats.pid, down.map(Server::id).collect::<Vec<_>>());
        if self.swept.as_ref() == Some(&down) {
            return;
        }
        let closing = files::closing_listeners(&self.layout);
        let closes =
            |id: &String| id.split_once('/').is_some_and(|(listener, _)| closing.iter().any(|it| it == listener));
        let doomed: Vec<_> = down.1.iter().filter(|id| closes(id)).collect();
        let close = || {
            let sessions = socket::lingering(stats.pid)?;
            sessions.iter().filter(|session| doomed.contains(&&session.server)).try_for_each(socket::close)
        };
        if doomed.is_empty() || close().is_ok() {
            self.swept = Some(down);
        }
    }
}
