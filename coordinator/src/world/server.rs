//! A cloud's machine, from the intent to create it until after it has been deleted, and what the cloud has said.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use muster_shared::names::{Hostname, Name};
use serde::{Deserialize, Serialize};

use crate::fleet::SecretRef;
use crate::fleet::cloud::{Account, Cloud, CloudPool, Shape};
use crate::providers::cloud::{CloudError, FloatingIp, ProviderId, Server};

/// Kept under the ID of its node, which the server carries as its marker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ServerRecord {
    pub name: Hostname,
    pub pool: Name,
    pub account: Account,
    pub shape: Shape,
    pub zone: Name,
    pub region: Option<String>,
    pub id: Option<ProviderId>,
    pub lifecycle: Lifecycle,
    pub since: Timestamp,
    /// An order may have gone through although no server is known. Set before each is sent.
    pub may_exist: bool,
    /// It was ordered into an anti-affinity group.
    pub is_apart: bool,
    /// A listing has had it.
    pub was_listed: bool,
    /// Muster decided to delete it, rather than found it gone.
    pub is_condemned: bool,
    /// Its node was removed by name.
    pub is_doomed: bool,
    /// Its place in the pool stays empty until the next apply.
    pub holds_place: bool,
    pub conditions: Vec<Condition>,
    /// It was made after a backup, so its `shape` is a guess. The next apply has a better one.
    #[serde(default)]
    pub is_shape_guessed: bool,
}

/// Where a machine is in its life, whichever provider it has. A record is never `Draining`: its node is leaving.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Lifecycle {
    Requested,
    Provisioning,
    Joining,
    Ready,
    Draining,
    ShuttingDown,
    Deleting,
    Deleted,
    Failed,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Condition {
    pub kind: ConditionKind,
    pub status: bool,
    /// One word that programs can rely on.
    pub reason: String,
    pub message: String,
    /// When `status` last changed.
    #[serde(rename = "changed_at")]
    #[schemars(with = "super::Moment")]
    pub last_transition: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConditionKind {
    Created,
    Running,
    Ready,
}

/// What a node's own record has of its server: all that its desired state depends on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hosting {
    pub zone: Name,
    pub id: Option<ProviderId>,
    pub public: Option<IpAddr>,
    pub network: Option<i64>,
}

/// The address of a floating VIP.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FloatingRecord {
    /// `None` once the VIP is gone.
    pub source: Option<FloatingSource>,
    /// It may be from an earlier source, until `is_current`.
    pub ip: Option<FloatingIp>,
    pub is_current: bool,
    /// Muster created `ip` for this VIP, and so releases it.
    pub is_its_own: bool,
    /// The accounts that may have addresses which were made for this VIP and are not in use. Set before each create.
    pub unswept: Vec<Account>,
    /// Addresses with this VIP's label that are not Muster's to release: they were adopted, or there before.
    pub spared: std::collections::BTreeSet<IpAddr>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FloatingSource {
    pub account: Account,
    pub adopt: Option<String>,
    pub zone: Name,
}

/// Accounts that are equal in this see the same servers.
pub type AccountKey = (Cloud, String, SecretRef);

impl Account {
    pub fn key(&self) -> AccountKey {
        (self.cloud, self.endpoint.clone(), self.credentials.clone())
    }

    pub fn is_same_cloud(&self, other: &Self) -> bool {
        (self.cloud, &self.endpoint) == (other.cloud, &other.endpoint)
    }
}

impl FloatingSource {
    pub fn gives_same_address(&self, other: &Self) -> bool {
        self.account.is_same_cloud(&other.account) && self.adopt == other.adopt
    }
}

impl ServerRecord {
    /// Whether the pool would now make another kind of machine. Keys and user data concern only new ones.
    pub fn is_outdated(&self, pool: &CloudPool) -> bool {
        let hardware = |shape: &Shape| Shape { ssh_keys: Vec::new(), ..shape.clone() };
        !self.account.is_same_cloud(&pool.account)
            || (!self.is_shape_guessed && hardware(&self.shape) != hardware(&pool.shape))
    }

    /// Whether there may be something to delete.
    pub fn is_real(&self) -> bool {
        self.id.is_some() || self.may_exist
    }

    pub fn is_being_removed(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::ShuttingDown | Lifecycle::Deleting)
    }

    pub fn enter(&mut self, lifecycle: Lifecycle, now: Timestamp) {
        if self.lifecycle != lifecycle {
            (self.lifecycle, self.since) = (lifecycle, now);
        }
    }

    pub fn note(&mut self, kind: ConditionKind, status: bool, reason: &str, message: &str, now: Timestamp) {
        let old = self.conditions.iter().position(|condition| condition.kind == kind);
        let unchanged = old.map(|at| &self.conditions[at]).filter(|old| old.status == status);
        let last_transition = unchanged.map_or(now, |old| old.last_transition);
        let condition =
            Condition { kind, status, reason: reason.to_owned(), message: message.to_owned(), last_transition };
        match old {
            Some(at) => self.conditions[at] = condition,
            None => self.conditions.push(condition),
        }
    }

    /// What the first condition that does not hold says.
    pub fn hindrance(&self) -> Option<&str> {
        self.conditions.iter().find(|condition| !condition.status).map(|condition| condition.message.as_str())
    }
}

impl std::fmt::Display for Lifecycle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl std::fmt::Display for ConditionKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// What has been seen of the clouds since the start.
#[derive(Default)]
pub struct Clouds {
    pub watches: BTreeMap<AccountKey, Watch>,
    pub servers: BTreeMap<muster_shared::names::NodeId, Dealings>,
    /// For servers that should not be: a second one for one intent.
    pub duplicates: BTreeMap<ProviderId, Calls>,
    pub floating: BTreeMap<Name, Calls>,
    /// When each pool last gave up a node whose server was deleted by somebody else.
    pub mourned_at: BTreeMap<Name, Duration>,
}

#[derive(Default)]
pub struct Watch {
    pub calls: Calls,
    /// The last whole listing, and when it was begun.
    pub servers: Vec<Server>,
    pub listed_at: Option<Duration>,
    pub addresses: Vec<FloatingIp>,
    pub addresses_listed_at: Option<Duration>,
    /// A server has been deleted, so a group of Muster's may be empty.
    pub is_untidy: bool,
}

#[derive(Default)]
pub struct Dealings {
    pub calls: Calls,
    pub step_began: Duration,
    /// Listings in a row, each begun after the last call, that did not have the server.
    pub misses: u32,
    /// The call that its present step needs has been accepted.
    pub is_asked: bool,
}

/// One kind of call to a cloud, made again and again.
#[derive(Debug, Default)]
pub struct Calls {
    pub underway: bool,
    pub ended_at: Option<Duration>,
    pub failures: u32,
    pub error: Option<CloudError>,
}

impl Calls {
    pub fn end(&mut self, error: Option<CloudError>, now: Duration) {
        let failures = if error.is_some() { self.failures + 1 } else { 0 };
        *self = Self { underway: false, ended_at: Some(now), failures, error };
    }

    /// When the next may be made: at once after a success, and else after `interval`, doubling up to 5 minutes.
    pub fn next_at(&self, interval: Duration) -> Duration {
        let asked_for = match &self.error {
            None => return Duration::ZERO,
            Some(CloudError::Passing { retry_after, .. }) => retry_after.unwrap_or_default(),
            Some(_) => Duration::ZERO,
        };
        let backoff = (interval * (1 << (self.failures.saturating_sub(1)).min(6))).min(Duration::from_secs(300));
        self.ended_at.unwrap_or_default() + backoff.max(interval).max(asked_for.min(Duration::from_secs(3600)))
    }
}
