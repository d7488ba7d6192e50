//! Thin clients for the clouds. The lifecycle of a machine is the planner's, and the same for all of them.

mod client;
mod cloudscale;
mod hetzner;
mod http;
mod ibm;
mod id;
mod marker;
mod pace;
mod reply;

use std::net::IpAddr;
use std::time::Duration;

use muster_shared::names::{Hostname, Name, NodeId};
use muster_shared::text;
use serde::{Deserialize, Serialize};

pub use crate::fleet::cloud::{Account, Cloud, CloudPool, Shape};
pub use client::Client;
pub use id::ProviderId;

const MAX_PAGES: usize = 1000;

type Result<T, E = CloudError> = std::result::Result<T, E>;

/// A server that carries this fleet's marker.
#[derive(Debug, Clone, PartialEq)]
pub struct Server {
    pub id: ProviderId,
    /// The intent that it was created for.
    pub node: NodeId,
    pub name: String,
    pub state: ServerState,
    pub zone: Option<String>,
    pub region: Option<String>,
    pub public: Option<IpAddr>,
    pub private: Option<IpAddr>,
    /// The ID of the private network that `private` is in, where an alias IP needs it.
    pub network: Option<i64>,
    /// Its SSH host key, where the cloud reads that from the guest.
    pub host_key: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ServerState {
    /// Any state on the way from one of the others to another, and any that is not known: in the cloud's word.
    Busy(String),
    Running,
    Off,
    Deleting,
    /// Making it failed after the cloud had accepted the order.
    Failed(String),
}

#[derive(Clone)]
pub struct Order {
    pub node: NodeId,
    pub name: Hostname,
    pub pool: Name,
    pub zone: Name,
    pub shape: Shape,
    /// Keep it off the hardware of the pool's other machines, in a group of Muster's own unless `shape` names one.
    pub apart: bool,
    /// It holds a join token.
    pub user_data: Option<String>,
}

/// A floating IP.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FloatingIp {
    /// What the cloud's calls name it by; at IBM Cloud, the ID of the subnet to route.
    pub id: String,
    pub address: IpAddr,
    /// What `adopt` may call it, beside its address.
    pub name: Option<String>,
    /// The VIP that Muster created it for. `None`: it is not Muster's.
    pub made_for: Option<Name>,
    pub assigned: bool,
}

impl FloatingIp {
    /// Whether `adopt` means this one by that text.
    pub fn answers_to(&self, wanted: &str) -> bool {
        wanted.parse() == Ok(self.address) || self.name.as_deref() == Some(wanted)
    }
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum CloudError {
    /// Nothing was done, and asking again will not help: credentials, quota, or a name that the cloud does not have.
    #[error("{0}")]
    Permanent(String),
    /// Nothing was done.
    #[error("{why}")]
    Passing { why: String, retry_after: Option<Duration> },
    /// It may have been done: a timeout, a 5xx or a broken reply to a call that changes something.
    #[error("{0}")]
    Unknown(String),
}

/// What is at a provider ID.
enum Found {
    Ours(Box<Server>),
    Foreign,
    Gone,
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    ShutDown,
    PowerOff,
    Delete,
}

/// An anti-affinity group of Muster's own.
struct Group {
    id: String,
    name: String,
    members: usize,
}

/// Anyone's floating IP.
struct Address {
    ip: FloatingIp,
    /// What IBM Cloud cancels it by.
    billing_item: Option<i64>,
}

impl From<Option<Server>> for Found {
    fn from(ours: Option<Server>) -> Self {
        ours.map(Box::new).map_or(Self::Foreign, Self::Ours)
    }
}

impl ServerState {
    fn busy(word: &str) -> Self {
        Self::Busy(text::clip(&text::one_line(word), 60))
    }
}

impl CloudError {
    fn passing(why: String) -> Self {
        Self::Passing { why, retry_after: None }
    }

    /// Whatever became of a step before it, the order itself was not sent.
    fn before_the_order(self) -> Self {
        match self {
            Self::Unknown(why) => Self::passing(why),
            other => other,
        }
    }
}

/// `lpg` for `lpg1`, and `dal` for `dal13`.
fn region_of(zone: &str) -> String {
    zone.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned()
}
