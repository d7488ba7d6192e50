//! The calls to the clouds, and what came of them. None of it is stored.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_shared::names::{Name, NodeId};

use crate::fleet::SecretRef;
use crate::fleet::cloud::{Account, Cloud};
use crate::providers::cloud::{CloudError, FloatingIp, ProviderId, Server};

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

/// What has been seen of the clouds since the start.
#[derive(Default)]
pub struct Clouds {
    pub watches: BTreeMap<AccountKey, Watch>,
    pub servers: BTreeMap<NodeId, ServerProgress>,
    /// For servers that should not be: a second one for one intent.
    pub duplicates: BTreeMap<ProviderId, Calls>,
    pub floating: BTreeMap<Name, Calls>,
    /// When each pool last gave up a node whose server was deleted by somebody else.
    pub vanished_at: BTreeMap<Name, Duration>,
}

impl Clouds {
    /// Why the last listing of this account failed.
    pub fn listing_error(&self, account: &Account) -> Option<&CloudError> {
        self.watches.get(&account.key())?.calls.error.as_ref()
    }
}

/// The listings of one account.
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

/// How far a server has come in its present step.
#[derive(Default)]
pub struct ServerProgress {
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
