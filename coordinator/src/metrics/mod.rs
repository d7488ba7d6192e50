//! What Prometheus is told. Nodes are counted and not listed, so the number of series follows the fleet file.

mod nodes;
mod tally;
mod vips;

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use muster_shared::names::Commit;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

pub use prometheus_text::CONTENT_TYPE;
pub use tally::{Tally, count_cloud_call, count_visit};

use crate::engine::Engine;
use crate::world::{RolloutState, World};

/// No commit or name can be spelt so.
const OTHER: &str = "(other)";

type Labels = Vec<(&'static str, String)>;

/// The answer to one scrape.
pub struct Sheet(Registry);

/// Values that were read off the world, in their order.
#[derive(Debug)]
struct Gauges(Vec<(Labels, i64)>);

impl EncodeMetric for Gauges {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.0.iter().try_for_each(|(labels, value)| match labels.is_empty() {
            true => encoder.encode_gauge(value),
            false => encoder.encode_family(labels)?.encode_gauge(value),
        })
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Gauge
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn label(name: &'static str, value: impl Display) -> (&'static str, String) {
    (name, value.to_string())
}

impl Default for Sheet {
    fn default() -> Self {
        Self(Registry::with_prefix("muster"))
    }
}

impl Sheet {
    /// What only the leader says, so that a sum over all coordinators counts nothing twice.
    pub fn of_fleet(engine: &Engine) -> Self {
        let (mut sheet, world) = (Self::default(), &engine.world);
        let fleet = world
            .fleet()
            .zip(world.goal())
            .map(|(fleet, (goal, _))| (vec![label("name", &fleet.name), label("agent_commit", &goal.agent.commit)], 1));
        sheet.gauges("fleet_info", "The fleet, and the commit that its agents should run", fleet);
        sheet.gauge("store_writable", "Whether changes can be stored", world.seen.store_trouble.is_none());
        sheet.gauge("frozen", "Whether the fleet is frozen", world.control.frozen_by.is_some());
        nodes::add(&mut sheet, world);
        vips::add(&mut sheet, world);
        sheet.add_rollout(world);
        sheet.add_providers(world);
        sheet.add_webhooks(engine);
        world.seen.tally.register(&mut sheet.0);
        sheet
    }

    /// What each coordinator says of itself.
    pub fn add_coordinator(&mut self, build: Option<(&str, &Commit)>, leads: bool) {
        let build = build.map(|(version, commit)| (vec![label("version", version), label("commit", commit)], 1));
        self.gauges("build_info", "This coordinator's build", build);
        self.gauge("leader", "Whether this coordinator leads, and so gives the fleet's series", leads);
    }

    fn add_rollout(&mut self, world: &World) {
        use RolloutState::{Aborted, Done, Halted, Paused, Running};

        let Some((revision, rollout)) = world.latest() else { return };
        let states = [Running, Paused, Done, Halted, Aborted];
        let states = states.map(|state| (vec![label("state", state)], rollout.state == state));
        self.gauges("rollout_state", "1 for the state of the latest rollout", states);
        self.gauge("rollout_revision", "The latest revision", revision.number);
        self.gauge("rollout_waves_begun", "The waves of the latest rollout that have begun", rollout.waves_begun);
        let pending = world.nodes.values().filter(|node| node.is_managed() && node.revision != world.goal_of(node));
        self.gauge("rollout_nodes_pending", "Nodes that have yet to be moved, forwards or back", pending.count());
        self.gauge("rollout_start_timestamp_seconds", "When the latest rollout began", revision.created_at.as_second());
        let end = rollout.ended_at.map(|end| (Labels::new(), end.as_second()));
        self.gauges("rollout_end_timestamp_seconds", "When the latest rollout ended", end);
    }

    fn add_providers(&mut self, world: &World) {
        let accounts = world.fleet().into_iter().flat_map(|fleet| fleet.cloud_pools()).map(|(_, pool)| &pool.account);
        let answers = accounts.filter_map(|account| {
            let calls = &world.seen.clouds.watches.get(&account.key())?.calls;
            calls.ended_at.map(|_| (&account.name, calls.error.is_none()))
        });
        let answers: BTreeMap<_, _> = answers.collect();
        let answers = answers.into_iter().map(|(name, is_up)| (vec![label("provider", name)], is_up));
        self.gauges("provider_up", "Whether a cloud answered the last listing of its servers", answers);
    }

    fn add_webhooks(&mut self, engine: &Engine) {
        let names = || engine.world.fleet().into_iter().flat_map(|fleet| fleet.webhooks.keys());
        let answers = names().filter_map(|name| Some((vec![label("webhook", name)], engine.webhook_is_up(name)?)));
        self.gauges("webhook_up", "Whether a webhook took the last request to it", answers);
        let queued = names().map(|name| (vec![label("webhook", name)], engine.queued_for(name).count()));
        self.gauges("webhook_notices_queued", "Notices that a webhook has yet to take", queued);
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl TryInto<i64>) {
        self.gauges(name, help, [(Labels::new(), value)]);
    }

    fn gauges<V: TryInto<i64>>(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, V)>) {
        let values = values.into_iter().map(|(labels, value)| (labels, value.try_into().unwrap_or(i64::MAX)));
        self.0.register(name, help, Gauges(values.collect()));
    }
}

impl Display for Sheet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        prometheus_text::encode(f, &self.0)
    }
}
