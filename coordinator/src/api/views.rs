//! What the API answers, and so what `--json` prints. Fields are only ever added.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::names::{Arch, Commit, Endpoint, Hostname, Name, NodeId};
use muster_shared::report::{CheckStatus, Facts, ResourceStatus, Sample, VrrpStatus};
use muster_shared::transport::Transport;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::plan::standing::Stage;
use crate::providers::cloud::ProviderId;
use crate::world::{Author, Condition, Event, Lifecycle, Moment, RolloutState, WaveRecord};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorView {
    pub error: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StatusView {
    /// The leader, where several share the fleet.
    pub coordinator: CoordinatorView,
    /// Those that are up, where several share the fleet.
    #[serde(default)]
    pub coordinators: Vec<MemberView>,
    pub fleet: Option<Name>,
    /// The commit that agents should run.
    pub agent_commit: Option<Commit>,
    pub frozen_by: Option<Author>,
    pub rollout: Option<RolloutView>,
    pub nodes: Counts,
    /// The first nodes that are not both converged and healthy, the worst first.
    pub attention: Vec<NodeView>,
    /// What is wrong with pools, machines and VIPs.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CoordinatorView {
    pub commit: Commit,
    pub version: String,
    pub addresses: Vec<Endpoint>,
}

/// One of the coordinators that share a fleet.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MemberView {
    pub name: String,
    pub leader: bool,
    pub commit: Commit,
    pub version: String,
    pub addresses: Vec<Endpoint>,
    /// Those whose link it has.
    pub nodes: usize,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "NodeCounts")]
pub struct Counts {
    pub total: usize,
    pub online: usize,
    pub healthy: usize,
    pub converged: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeView {
    pub id: NodeId,
    pub name: Hostname,
    pub pool: Name,
    pub online: bool,
    pub healthy: bool,
    pub converged: bool,
    pub drained: bool,
    /// Null if it joined with a token.
    pub lifecycle: Option<Lifecycle>,
    pub state: Stage,
    pub commit: Option<Commit>,
    pub arch: Option<Arch>,
    pub address: Option<IpAddr>,
    pub transport: Option<Transport>,
    pub revision: Option<u64>,
    /// Why it is not converged.
    pub reason: Option<String>,
    /// Why it is online and not healthy.
    pub health_reason: Option<String>,
    /// What needs an operator although the node may work: a clone, or a wrong clock.
    pub warnings: Vec<String>,
    pub twin: Option<crate::world::Twin>,
    /// Seconds by which its clock is ahead of the coordinator's, while it is online.
    pub clock_offset_seconds: Option<i64>,
    #[schemars(with = "Option<Moment>")]
    pub certificate_expires_at: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeDetail {
    #[serde(flatten)]
    pub node: NodeView,
    pub index: u32,
    pub zone: Option<Name>,
    /// Of a cloud's machine, as are `region` and `conditions`.
    #[schemars(with = "Option<String>")]
    pub provider_id: Option<ProviderId>,
    pub region: Option<String>,
    pub conditions: Vec<Condition>,
    /// Its machine in a static pool.
    pub machine: Option<String>,
    #[schemars(with = "Moment")]
    pub created_at: Timestamp,
    pub version: Option<String>,
    /// Where its link comes from.
    pub remote: Option<String>,
    /// Which one has its link, where several share the fleet.
    pub coordinator: Option<String>,
    #[schemars(with = "Option<Moment>")]
    pub paused_until: Option<Timestamp>,
    pub facts: Option<Facts>,
    pub sample: Option<Sample>,
    pub resources: Vec<ResourceStatus>,
    pub checks: Vec<CheckStatus>,
    pub vrrp: Vec<VrrpStatus>,
    /// Its latest.
    pub events: Vec<Event>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PoolView {
    pub name: Name,
    pub provider: Option<Name>,
    pub size: Option<usize>,
    pub enforce: bool,
    pub nodes: Counts,
    pub machines: Vec<MachineView>,
    /// Why it cannot reach its size.
    pub reason: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MachineView {
    /// In a cloud pool, the provider ID, or nothing before there is one.
    pub address: String,
    pub state: MachineState,
    pub lifecycle: Option<Lifecycle>,
    pub zone: Option<Name>,
    pub node: Option<Hostname>,
    pub reason: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MachineState {
    Claimed,
    Releasing,
    /// Not claimed by this fleet. Whether it is free is found out when it is needed.
    Unclaimed,
    Unavailable,
    /// A server that carries this fleet's marker, and that the coordinator has no record of.
    Leftover,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RolloutView {
    pub revision: u64,
    pub state: RolloutState,
    pub summary: String,
    pub author: Author,
    pub agent_commit: Commit,
    #[schemars(with = "Moment")]
    pub created_at: Timestamp,
    #[schemars(with = "Option<Moment>")]
    pub ended_at: Option<Timestamp>,
    /// Why it was stopped.
    pub reason: Option<String>,
    /// The nodes on which taking it back failed too, each with the reason.
    pub unrecovered: Vec<String>,
    /// It is done only because no node was there to take it.
    pub untried: bool,
    /// How many waves have begun.
    pub waves: u32,
    /// The latest 30 of them, oldest first.
    pub recent_waves: Vec<WaveRecord>,
    /// How many nodes are on this revision.
    pub nodes: usize,
    /// The nodes that are changing now. This, `returning` and `waiting_for` are set for the latest revision only.
    pub in_flight: Vec<Hostname>,
    /// How many nodes have yet to leave this revision, after it was stopped.
    pub returning: usize,
    pub waiting_for: Option<String>,
}

/// What `apply` waits on.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    pub version: u64,
    pub rollout: RolloutView,
    pub nodes: Counts,
    /// What machines are being claimed or released.
    pub machine_work: Vec<String>,
    /// Pools that cannot reach their size, and machines that cannot be released.
    pub machine_failures: Vec<String>,
    /// How many nodes are in each state.
    #[schemars(with = "BTreeMap<String, usize>")]
    pub states: BTreeMap<Stage, usize>,
    /// Nodes that are not both converged and healthy: a few of each state, or all if asked.
    pub attention: Vec<NodeView>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "JoinTokenView")]
pub struct TokenView {
    pub id: String,
    pub pool: Name,
    pub author: Author,
    #[schemars(with = "Moment")]
    pub expires_at: Timestamp,
    pub uses_left: u32,
    pub name: Option<Hostname>,
    pub needs_approval: bool,
    /// Whoever joins with it becomes the existing node of that name.
    pub replace: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "NewJoinToken")]
pub struct NewToken {
    pub id: String,
    pub token: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReleaseView {
    pub commit: Commit,
    pub version: String,
    pub arch: Arch,
    pub hash: Hash,
    pub size_bytes: u64,
    #[schemars(with = "Moment")]
    pub added_at: Timestamp,
    pub wanted: bool,
    /// How many nodes run it.
    pub nodes: usize,
    /// Where and why it failed its trial.
    pub failure: Option<String>,
}
