//! What a node says of itself. All of its text is untrusted wherever it lands.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::blob::Hash;
use crate::desired::{Generation, ResourceKey};
use crate::names::{Commit, Name};
use crate::text;

/// Agents cut each message to this many bytes.
pub const MAX_MESSAGE: usize = 2000;
/// Agents leave out further diffs once a status holds this many bytes of them.
pub const MAX_DIFFS: usize = 256 << 10;

/// Once a status holds this many bytes of messages, agents cut further ones to [`BRIEF_MESSAGE`], or thousands of files
/// that fail together would not fit into a frame.
pub const MAX_MESSAGES: usize = 1 << 20;
pub const BRIEF_MESSAGE: usize = 120;

/// Cuts text to [`MAX_MESSAGE`], the ellipsis included.
pub fn message(text: &str) -> String {
    text::clip(text, MAX_MESSAGE - '…'.len_utf8())
}

/// What seldom changes. Sent on connecting, and when it changes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Facts {
    /// The name that the machine has now, whoever set it.
    pub hostname: String,
    /// For people: "Debian GNU/Linux 12 (bookworm)".
    pub os: String,
    /// For templates: "debian", and "12".
    pub os_id: String,
    pub os_version: String,
    pub kernel: String,
    pub boot_id: String,
    pub cpus: u32,
    pub memory_bytes: u64,
    /// Sorted. Without loopback, link-local and temporary addresses, and without those that VRRP moves.
    pub addresses: Vec<Address>,
    /// The agent runs under `--root`, and touches no system service.
    pub confined: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Address {
    pub interface: String,
    pub ip: IpAddr,
    pub prefix: u8,
}

/// What always moves. Sent on connecting and then now and again; never stored.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Sample {
    pub uptime_seconds: u64,
    /// Over 1, 5 and 15 minutes.
    pub load: [f32; 3],
    pub memory_available_bytes: u64,
    pub disks: Vec<Disk>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Disk {
    pub mount: String,
    pub total_bytes: u64,
    pub available_bytes: u64,
}

/// How the node stands against its desired state. Sent on connecting, and when it changes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// The desired state that the rest describes. `None` before the first one.
    pub about: Option<Received>,
    /// What the agent is still doing about that state. While this is set, the rest is not its verdict.
    pub busy: Option<String>,
    /// Why the node as a whole does not hold that state: it could not store it, or undid it to regain its link.
    pub failure: Option<String>,
    /// Set by `muster-agent pause`: seconds since 1970 by the node's clock.
    pub paused_until: Option<u64>,
    /// Every resource but the checks, and any that is still being removed.
    pub resources: Vec<ResourceStatus>,
    pub checks: Vec<CheckStatus>,
    pub vrrp: Vec<VrrpStatus>,
    /// As Muster's HAProxy on this node sees them. Empty while it does not answer.
    pub backends: Vec<BackendStatus>,
}

impl Status {
    /// Every check passes, and no VRRP instance is in trouble.
    pub fn is_healthy(&self) -> bool {
        let is_well = |instance: &VrrpStatus| {
            !matches!(instance.state, VrrpState::Fault | VrrpState::Stopped) && instance.problem.is_none()
        };
        self.checks.iter().all(|check| check.state == CheckState::Passing) && self.vrrp.iter().all(is_well)
    }
}

/// Identifies a desired state that a node has received.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Received {
    pub generation: Generation,
    pub digest: Hash,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ResourceStatus {
    pub key: ResourceKey,
    pub state: ResourceState,
    /// Why it is not converged; or a remark, such as a reload that a confined agent left out.
    pub message: Option<String>,
    /// From what is there to what is wanted, when it [`ResourceState::Differs`].
    pub diff: Option<String>,
    /// How often a change made by someone else was put back since the agent started.
    pub repairs: u32,
}

impl ResourceStatus {
    pub fn new(key: &str, state: ResourceState, remark: Option<String>) -> Self {
        Self { key: key.to_owned(), state, message: remark.as_deref().map(message), diff: None, repairs: 0 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum ResourceState {
    Converged,
    /// Not tried yet, for instance because its content is on its way.
    Pending,
    /// The node only reports, and this is not as wanted.
    Differs,
    /// It could not be applied. What was there before is still there.
    Failed,
    /// It was applied, its trigger failed, and the last good version is back.
    Reverted,
    /// The coordinator could not render it, and the last version stays.
    Held,
    /// This agent does not know its kind.
    Unsupported,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct CheckStatus {
    pub name: Name,
    pub state: CheckState,
    /// What the probe said when the check began to fail.
    pub message: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum CheckState {
    /// No verdict yet.
    Unknown,
    Passing,
    Failing,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct VrrpStatus {
    pub instance: String,
    pub router_id: Option<u8>,
    /// The virtual addresses, sorted. Instances that have one in common are peers.
    pub addresses: Vec<IpAddr>,
    pub state: VrrpState,
    /// The config of this instance makes it give way when the node is drained.
    pub drainable: bool,
    /// What is amiss beyond its state, such as an address that is gone, a failed hook or a refused cloud token.
    pub problem: Option<String>,
    /// How often the agent has put an address of this instance right since it started.
    pub repairs: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackendStatus {
    pub vip: Name,
    pub service: Name,
    pub address: SocketAddr,
    /// Its check passes.
    pub up: bool,
    /// What its check said, while it fails.
    pub message: Option<String>,
    /// Counted only while it is among [`crate::desired::BalancerSpec::draining`].
    pub connections: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum VrrpState {
    /// keepalived has not said, or the agent is confined.
    Unknown,
    Master,
    Backup,
    Fault,
    /// keepalived is not running.
    Stopped,
}

/// Where self-upgrade stands. Sent on connecting, before the first [`Status`], and when it changes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upgrade {
    /// The running binary is a candidate that the launcher has not kept yet.
    pub on_trial: bool,
    /// What the agent is doing about a wanted release.
    pub busy: Option<String>,
    /// A fault outside the candidate, such as a full disk. The agent tries again by itself.
    pub obstacle: Option<String>,
    /// The last release that failed here. The agent does not try it again until it is asked anew.
    pub failed: Option<FailedRelease>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedRelease {
    pub commit: Commit,
    pub binary: Hash,
    /// [`crate::desired::Release::asked_in`] of the attempt.
    pub asked_in: u64,
    pub cause: String,
}

macro_rules! display_as_serialized {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

display_as_serialized!(ResourceState, CheckState, VrrpState);
