//! What is counted as it happens. It begins at zero with each leader.

use std::time::Duration;

use muster_shared::names::Name;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::Labels;
use crate::engine::{CloudAnswer, JobResult};
use crate::fleet::Access;
use crate::fleet::cloud::Account;
use crate::world::{Lifecycle, World};

pub struct Tally {
    pub repairs: Counter,
    pub failovers: Counter,
    provider_calls: Family<Labels, Counter>,
    provider_seconds: Family<Labels, Histogram>,
    notices: Family<Labels, Counter>,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            repairs: Counter::default(),
            failovers: Counter::default(),
            provider_calls: Family::default(),
            provider_seconds: Family::new_with_constructor(|| Histogram::new([0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0])),
            notices: Family::default(),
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

impl Tally {
    fn provider_call(&self, provider: &str, call: &str, succeeded: bool, took: Duration) {
        let labels = vec![("provider", provider.to_owned()), ("call", call.to_owned())];
        // Prometheus sees no increase in a counter that first appears with 1.
        for (outcome, is_it) in [("ok", succeeded), ("failed", !succeeded)] {
            let labels = [&labels[..], &[("outcome", outcome.to_owned())]].concat();
            self.provider_calls.get_or_create(&labels).inc_by(is_it.into());
        }
        self.provider_seconds.get_or_create(&labels).observe(took.as_secs_f64());
    }

    pub fn expect_webhook(&self, webhook: &Name) {
        for outcome in ["delivered", "failed", "dropped"] {
            self.notices_of(webhook, outcome);
        }
    }

    pub fn notice(&self, webhook: &Name, outcome: &str) {
        self.notices_of(webhook, outcome).inc();
    }

    fn notices_of(&self, webhook: &Name, outcome: &str) -> Counter {
        self.notices.get_or_create_owned(&vec![("webhook", webhook.to_string()), ("outcome", outcome.to_owned())])
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("drift_repairs", "Changes made on nodes that agents have put back", self.repairs.clone());
        registry.register("vip_failovers", "Moves of a VIP that nobody planned", self.failovers.clone());
        registry.register("provider_calls", "Operations at clouds and over SSH", self.provider_calls.clone());
        registry.register("provider_call_duration_seconds", "How long those took", self.provider_seconds.clone());
        registry.register("webhook_notices", "Notices delivered, failed once, or given up", self.notices.clone());
    }
}
