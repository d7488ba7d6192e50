//! Where to send word of what needs an operator.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::SecretRef;

/// A `[webhooks.NAME]`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Webhook {
    /// A secret even where the fleet file spells it out, since many receivers ask for nothing else.
    pub url: SecretRef,
    pub token: Option<SecretRef>,
    pub signing_key: Option<SecretRef>,
    pub events: BTreeSet<Topic>,
    /// How long a node is offline before it counts as lost.
    pub lost_after: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    RolloutHalted,
    VipFailover,
    NodeLost,
    NodeBack,
}

impl Topic {
    pub const ALL: [(&str, Self); 4] = [
        ("rollout_halted", Self::RolloutHalted),
        ("vip_failover", Self::VipFailover),
        ("node_lost", Self::NodeLost),
        ("node_back", Self::NodeBack),
    ];
}

impl Webhook {
    pub fn secrets(&self) -> impl Iterator<Item = &SecretRef> {
        [&self.url].into_iter().chain(&self.token).chain(&self.signing_key)
    }
}
