//! Runs the node's checks, each on its own clock.

pub(crate) mod probe;
mod tls;
mod verdict;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_shared::desired::{CheckSpec, Resource, ResourceKey};
use muster_shared::report::{self, CheckStatus};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use self::verdict::Verdict;
use crate::host::lock;
use crate::layout::Layout;

const MIN_INTERVAL: Duration = Duration::from_millis(10);
/// A rollout waits for a fresh verdict, so until there is one a check runs at least this often.
const MAX_INTERVAL_IN_DOUBT: Duration = Duration::from_secs(10);
/// Probes keep their own time. This much later, one is stuck where it cannot: in resolving a name.
const OVERRUN: Duration = Duration::from_secs(1);

struct Check {
    spec: CheckSpec,
    verdict: Arc<Mutex<Verdict>>,
    doubts: watch::Sender<()>,
    task: JoinHandle<()>,
}

impl Drop for Check {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Checks {
    layout: Layout,
    checks: BTreeMap<ResourceKey, Check>,
    news: Arc<Notify>,
}

impl Checks {
    pub fn new(layout: &Layout) -> Self {
        Self { layout: layout.clone(), checks: BTreeMap::new(), news: Arc::default() }
    }

    /// Runs the checks among these resources, and says whether any is new. One that is as it was keeps its state.
    pub fn set(&mut self, resources: &[Resource]) -> bool {
        let mut before = std::mem::take(&mut self.checks);
        let mut any_new = false;
        for resource in resources {
            let check = match (resource, before.remove(&resource.key())) {
                (Resource::Check(spec), Some(check)) if check.spec == *spec => check,
                (Resource::Check(spec), _) => {
                    any_new = true;
                    self.start(spec)
                }
                (_, Some(held)) => held,
                (_, None) => continue,
            };
            self.checks.insert(resource.key(), check);
        }
        any_new
    }

    fn start(&self, spec: &CheckSpec) -> Check {
        let verdict = Arc::new(Mutex::new(Verdict::new(spec.rise, spec.fall)));
        let (doubts, doubted) = watch::channel(());
        let task = tokio::spawn(repeat(spec.clone(), self.layout.clone(), verdict.clone(), doubted, self.news.clone()));
        Check { spec: spec.clone(), verdict, doubts, task }
    }

    /// Runs every check now. [`Self::busy`] holds until each has a verdict from after this call.
    pub fn refresh(&mut self) {
        for check in self.checks.values() {
            lock(&check.verdict).doubt();
            check.doubts.send_replace(());
        }
    }

    pub fn busy(&self) -> Option<String> {
        let waiting = self.checks.values().find(|check| !lock(&check.verdict).is_fresh())?;
        Some(format!("waiting for the check {}", waiting.spec.name))
    }

    pub fn statuses(&self) -> Vec<CheckStatus> {
        let status = |check: &Check| {
            let Verdict { state, message, .. } = lock(&check.verdict).clone();
            CheckStatus { name: check.spec.name.clone(), state, message }
        };
        self.checks.values().map(status).collect()
    }

    /// Wakes when a state or [`Self::busy`] has changed.
    pub async fn changed(&self) {
        self.news.notified().await;
    }
}

async fn repeat(
    spec: CheckSpec,
    layout: Layout,
    verdict: Arc<Mutex<Verdict>>,
    mut doubts: watch::Receiver<()>,
    news: Arc<Notify>,
) {
    let mut stuck = None;
    loop {
        let began = Instant::now();
        doubts.mark_unchanged();
        // A probe that is stuck is waited for again, not joined by another.
        let mut probing = stuck
            .take_if(|probing: &mut JoinHandle<_>| !probing.is_finished())
            .unwrap_or_else(|| tokio::spawn(probe::run(spec.probe.clone(), spec.timeout, layout.clone())));
        let result = match timeout(spec.timeout.saturating_add(OVERRUN), &mut probing).await {
            Ok(Ok(result)) => result.map_err(|error| report::message(&format!("{error:#}"))),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => {
                stuck = Some(probing);
                Err(format!("no answer within {}", humantime::format_duration(spec.timeout)))
            }
        };
        if doubts.has_changed().unwrap_or(false) {
            // It began before the machine changed.
            continue;
        }
        let interval = {
            let mut verdict = lock(&verdict);
            let before = (verdict.state, verdict.is_fresh());
            verdict.record(result);
            if before != (verdict.state, verdict.is_fresh()) {
                news.notify_one();
            }
            if verdict.is_fresh() { spec.interval } else { spec.interval.min(MAX_INTERVAL_IN_DOUBT) }
        };
        tokio::select! {
            () = sleep(interval.saturating_sub(began.elapsed()).max(MIN_INTERVAL)) => {}
            Ok(()) = doubts.changed() => {}
        }
    }
}
