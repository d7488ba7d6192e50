//! What is counted as it happens. It begins at zero with each leader.

use std::time::Duration;

use muster_shared::names::Name;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::{Labels, label};
use crate::engine::{CloudAnswer, JobResult};
use crate::fleet::Access;
use crate::fleet::cloud::Account;
use crate::world::{Lifecycle, World};

pub struct Tally {
    pub repairs: Counter,
    pub failovers: Counter,
    provider_calls: Family<Labels, Counter>,
    provider_seconds: Family<Labels, Histogram>,
    webhook_requests: Family<Labels, Counter>,
    dropped_notices: Family<Labels, Counter>,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            repairs: Counter::default(),
            failovers: Counter::default(),
            provider_calls: Family::default(),
            provider_seconds: Family::new_with_constructor(|| Histogram::new([0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0])),
            webhook_requests: Family::default(),
            dropped_notices: Family::default(),
        }
    }
}

pub fn count_cloud_call(world: &World, account: &Account, answer: &CloudAnswer, took: Duration) {
    let (call, succeeded) = match answer {
        CloudAnswer::Listed(result) => ("list", result.is_ok()),
        CloudAnswer::Created { result, .. } => ("create", result.is_ok()),
        CloudAnswer::Stopped { lifecycle: Lifecycle::ShuttingDown, result, .. } => ("shut_down", result.is_ok()),
        CloudAnswer::Stopped { result, .. } | CloudAnswer::DuplicateDeleted(_, result) => ("delete", result.is_ok()),
        CloudAnswer::Acquired(.., result) => ("acquire_address", result.is_ok()),
        CloudAnswer::Swept(_, result) => ("release_address", result.is_ok()),
    };
    world.seen.tally.provider_call(account.name.as_str(), call, succeeded, took);
}

pub fn count_visit(world: &World, access: &Access, result: &JobResult, took: Duration) {
    let (call, succeeded) = match result {
        JobResult::Inspected(result) => ("inspect", result.is_ok()),
        JobResult::Installed(_, result) => ("install", result.is_ok()),
        JobResult::Released(result) => ("release", result.is_ok()),
    };
    // A cloud's machine is in no rack, nor is one that has left the fleet file.
    let (machine, mut racks) = (access.machine(), world.fleet().into_iter().flat_map(|fleet| fleet.racks()));
    let provider = racks.find_map(|(_, rack)| rack.machine(&machine).map(|_| rack.provider.as_str()));
    world.seen.tally.provider_call(provider.unwrap_or(super::OTHER), call, succeeded, took);
}

/// Both outcomes get their series at once, since Prometheus sees no increase in a counter that first appears with 1.
fn count_outcome(counters: &Family<Labels, Counter>, labels: &Labels, succeeded: Option<bool>) {
    for (outcome, is_success) in [("ok", true), ("failed", false)] {
        let labels = [&labels[..], &[label("outcome", outcome)]].concat();
        counters.get_or_create(&labels).inc_by((succeeded == Some(is_success)).into());
    }
}

impl Tally {
    fn provider_call(&self, provider: &str, call: &str, succeeded: bool, took: Duration) {
        let labels = vec![label("provider", provider), label("call", call)];
        count_outcome(&self.provider_calls, &labels, Some(succeeded));
        self.provider_seconds.get_or_create(&labels).observe(took.as_secs_f64());
    }

    /// Begins its counters at zero.
    pub fn expect_webhook(&self, webhook: &Name) {
        let labels = vec![label("webhook", webhook)];
        count_outcome(&self.webhook_requests, &labels, None);
        self.dropped_notices.get_or_create(&labels).inc_by(0);
    }

    pub fn webhook_request(&self, webhook: &Name, succeeded: bool) {
        count_outcome(&self.webhook_requests, &vec![label("webhook", webhook)], Some(succeeded));
    }

    pub fn notice_dropped(&self, webhook: &Name) {
        self.dropped_notices.get_or_create(&vec![label("webhook", webhook)]).inc();
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("drift_repairs", "Changes made on nodes that agents have put back", self.repairs.clone());
        registry.register("vip_failovers", "Moves of a VIP that nobody planned", self.failovers.clone());
        registry.register("provider_calls", "Operations at clouds and over SSH", self.provider_calls.clone());
        let durations = self.provider_seconds.clone();
        registry.register(
            "provider_call_duration_seconds",
            "How long operations at clouds and over SSH took",
            durations,
        );
        registry.register("webhook_requests", "Requests to a webhook, repeats included", self.webhook_requests.clone());
        registry.register("webhook_notices_dropped", "Notices that were given up", self.dropped_notices.clone());
    }
}
