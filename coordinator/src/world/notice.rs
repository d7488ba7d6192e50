//! What webhooks have yet to be told, and what must be remembered to tell them nothing twice.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use muster_shared::names::{Hostname, Name, NodeId};
use serde::{Deserialize, Serialize};

use super::Author;
use crate::fleet::webhook::Topic;

/// One request to one webhook. It is kept until it has been taken, or given up.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub id: String,
    pub webhook: Name,
    pub at: Timestamp,
    pub news: News,
    /// The receiver may have it already, and would take a changed one for a repeat.
    pub tried: bool,
}

/// Receivers get these fields as they stand, so they are only ever added to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum News {
    RolloutHalted {
        revision: u64,
        node: Hostname,
        reason: String,
    },
    /// `count` includes those that there was no room to list, as in the next two.
    VipFailover {
        count: usize,
        failovers: Vec<Failover>,
    },
    NodeLost {
        count: usize,
        nodes: Vec<Absentee>,
    },
    NodeBack {
        count: usize,
        nodes: Vec<Absentee>,
    },
    Test {
        author: Author,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failover {
    pub vip: String,
    pub address: IpAddr,
    pub from: Hostname,
    pub to: Hostname,
    pub at: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Absentee {
    pub id: NodeId,
    pub name: Hostname,
    pub pool: Name,
    pub offline_since: Timestamp,
}

/// A node that has been announced as lost.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Missed {
    pub since: Timestamp,
    /// The webhooks that have yet to hear that it is back.
    pub by: BTreeSet<Name>,
}

/// The last node that was known to hold a virtual address alone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub node: NodeId,
    /// Peers that may take it without anything having failed: they gave it up for planned work, or are its home.
    pub awaited: BTreeSet<NodeId>,
}

impl News {
    /// `None` for what is sent whatever a webhook has asked for.
    pub fn topic(&self) -> Option<Topic> {
        match self {
            Self::RolloutHalted { .. } => Some(Topic::RolloutHalted),
            Self::VipFailover { .. } => Some(Topic::VipFailover),
            Self::NodeLost { .. } => Some(Topic::NodeLost),
            Self::NodeBack { .. } => Some(Topic::NodeBack),
            Self::Test { .. } => None,
        }
    }
}
