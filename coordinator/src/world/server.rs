//! A cloud's machine, from the intent to create it until after it has been deleted.

mod calls;
mod floating;

use std::net::IpAddr;

use jiff::Timestamp;
use muster_shared::names::{Hostname, Name};
use serde::{Deserialize, Serialize};

pub use self::calls::{AccountKey, Calls, Clouds, ServerProgress};
pub use self::floating::{FloatingRecord, FloatingSource};
use crate::fleet::cloud::{Account, CloudPool, Shape};
use crate::providers::cloud::ProviderId;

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
    pub kept_apart: bool,
    /// A listing has had it.
    pub listed: bool,
    /// Muster decided to delete it, rather than found it gone.
    pub deleted_on_purpose: bool,
    /// Its node was removed by name.
    pub removed_by_name: bool,
    /// Its place in the pool stays empty until the next apply.
    pub holds_place: bool,
    pub conditions: Vec<Condition>,
    /// It was made after a backup, so its `shape` is a guess. The next apply has a better one.
    pub shape_guessed: bool,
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

impl ServerRecord {
    /// Whether the pool would now make another kind of machine. Keys and user data concern only new ones.
    pub fn is_outdated(&self, pool: &CloudPool) -> bool {
        let hardware = |shape: &Shape| Shape { ssh_keys: Vec::new(), ..shape.clone() };
        !self.account.is_same_cloud(&pool.account)
            || (!self.shape_guessed && hardware(&self.shape) != hardware(&pool.shape))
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
