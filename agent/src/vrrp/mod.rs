//! The agent's part in VIPs: it follows keepalived and the balancer, and writes the files that keepalived tracks.
//!
//! Neither program needs the agent to keep serving or to fail over.

mod addresses;
pub mod balancer;
pub mod config;
pub mod dump;
mod duty;
pub(crate) mod fifo;
mod follower;
pub mod instance;
mod journal;
mod look;
pub mod takeover;
pub mod tracks;

use std::collections::BTreeSet;
use std::time::Duration;

use muster_shared::desired::{Resource, VipSpec};
use muster_shared::report::{BackendStatus, CheckStatus, VrrpState, VrrpStatus};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::layout::Layout;
use crate::news::publish;
use crate::reconcile::Mode;

/// Lets somebody's restart of a service finish before it counts as stopped.
const RESTART_GRACE: Duration = Duration::from_secs(5);

/// A value, and the number of the request that it makes or answers.
type Numbered<T> = (u64, T);

/// A task that is given an aim and keeps an answer fresh.
struct Worker<Aim, Answer> {
    aims: watch::Sender<Numbered<Aim>>,
    answers: watch::Receiver<Numbered<Answer>>,
    last: Numbered<Answer>,
    task: JoinHandle<()>,
}

impl<Aim: PartialEq, Answer: Clone + Default> Worker<Aim, Answer> {
    fn start<F: Future<Output = ()> + Send + 'static>(
        aim: Aim,
        work: impl FnOnce(watch::Receiver<Numbered<Aim>>, watch::Sender<Numbered<Answer>>) -> F,
    ) -> Self {
        let ((aims, aimed), (answered, answers)) = (watch::channel((1, aim)), watch::channel(Default::default()));
        Self { aims, answers, last: Default::default(), task: tokio::spawn(work(aimed, answered)) }
    }

    fn aim(&self, aim: Aim) {
        if self.aims.borrow().1 != aim {
            self.aims.send_modify(|known| *known = (known.0 + 1, aim));
        }
    }

    fn ask_again(&self) {
        self.aims.send_modify(|(request, _)| *request += 1);
    }

    fn is_busy(&self) -> bool {
        self.aims.borrow().0 > self.last.0
    }

    /// Safe to cancel.
    async fn changed(worker: &mut Option<Self>) {
        if let Some(worker) = worker
            && worker.answers.changed().await.is_ok()
        {
            worker.last = worker.answers.borrow_and_update().clone();
        } else {
            std::future::pending().await
        }
    }
}

impl<Aim, Answer> Drop for Worker<Aim, Answer> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Vrrp {
    layout: Layout,
    checks: watch::Sender<Vec<CheckStatus>>,
    follower: Option<Worker<follower::Aim, Vec<VrrpStatus>>>,
    watcher: Option<Worker<balancer::Aim, balancer::Answer>>,
    /// The VIPs that need the balancer.
    balanced: BTreeSet<String>,
}

impl Vrrp {
    pub fn new(layout: &Layout) -> Self {
        let (checks, follower, watcher, balanced) = Default::default();
        Self { layout: layout.clone(), checks, follower, watcher, balanced }
    }

    pub fn aim(&mut self, resources: &[Resource], mode: Mode) {
        let has = |key: &str| resources.iter().any(|resource| resource.key() == key);
        let (enforces, is_live) = (matches!(mode, Mode::Enforce | Mode::Rescue), !self.layout.is_confined());
        let former = self.follower.as_ref().map(|follower| follower.aims.borrow().1.vips.clone()).unwrap_or_default();
        let vip = |resource: &Resource| -> Option<VipSpec> {
            match resource {
                Resource::Vip(spec) => Some(spec.clone()),
                Resource::Held { key, .. } => {
                    former.iter().find(|spec| key.strip_prefix("vip:") == Some(spec.name.as_str())).cloned()
                }
                _ => None,
            }
        };
        let aim = follower::Aim {
            is_managed: has(Resource::KEEPALIVED_KEY),
            is_drained: has(Resource::DRAIN_KEY),
            enforces,
            vips: resources.iter().filter_map(vip).collect(),
        };
        let (layout, checks) = (self.layout.clone(), self.checks.subscribe());
        match &self.follower {
            _ if mode == Mode::LetGo || !(aim.is_managed || is_live) => self.follower = None,
            Some(follower) => follower.aim(aim),
            None => self.follower = Some(Worker::start(aim, |aims, out| follower::run(layout, aims, checks, out))),
        }

        let spec = resources.iter().find_map(|resource| match resource {
            Resource::Balancer(spec) => Some(spec),
            _ => None,
        });
        spec.iter().for_each(|spec| self.balanced = balancer::files::vips(&spec.config));
        let draining = spec.map(|spec| spec.draining.clone());
        let (layout, aim) = (self.layout.clone(), balancer::Aim { draining: draining.unwrap_or_default(), enforces });
        match &self.watcher {
            _ if !(has(Resource::BALANCER_KEY) && is_live) => self.watcher = None,
            Some(watcher) => watcher.aim(aim),
            None => self.watcher = Some(Worker::start(aim, |aims, out| balancer::watch(layout, aims, out))),
        }
    }

    /// [`Self::busy`] holds until the states are from after this call.
    pub fn note_change(&mut self, key: &str) {
        match key {
            Resource::KEEPALIVED_KEY => self.follower.iter().for_each(Worker::ask_again),
            Resource::BALANCER_KEY => self.watcher.iter().for_each(Worker::ask_again),
            _ => {}
        }
    }

    pub fn note_checks(&mut self, checks: &[CheckStatus]) {
        publish(&self.checks, checks.to_vec());
    }

    pub fn backends(&self) -> Vec<BackendStatus> {
        self.watcher.as_ref().and_then(|watcher| watcher.last.1.backends.clone()).unwrap_or_default()
    }

    /// The resources that may need putting right, and how long to wait before looking.
    pub fn suspects(&self) -> Vec<(&'static str, Duration)> {
        let is_stopped = self.statuses().iter().any(|instance| instance.state == VrrpState::Stopped);
        let is_silent = self.watcher.as_ref().is_some_and(|watcher| watcher.last.1.backends.is_none());
        let keys = [is_stopped.then_some(Resource::KEEPALIVED_KEY), is_silent.then_some(Resource::BALANCER_KEY)];
        keys.into_iter().flatten().map(|key| (key, RESTART_GRACE)).collect()
    }

    pub fn busy(&self) -> Option<String> {
        let keepalived = self.follower.as_ref().is_some_and(Worker::is_busy).then_some("keepalived for its state");
        let balancer = self.watcher.as_ref().is_some_and(Worker::is_busy).then_some("the balancer for its backends");
        keepalived.or(balancer).map(|whom| format!("asking {whom}"))
    }

    pub fn statuses(&self) -> Vec<VrrpStatus> {
        let mut statuses = self.follower.as_ref().map(|follower| follower.last.1.clone()).unwrap_or_default();
        // Such a peer is a backup to keepalived, but none that a holder could be interrupted for.
        let is_down = self.watcher.as_ref().is_some_and(|watcher| watcher.last.1.is_down);
        for status in statuses.iter_mut().filter(|status| is_down && self.balanced.contains(&status.instance)) {
            status.problem.get_or_insert_with(|| "its balancer is down".to_owned());
        }
        statuses
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = Worker::changed(&mut self.follower) => {}
            () = Worker::changed(&mut self.watcher) => {}
        }
    }
}
