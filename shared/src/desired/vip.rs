//! What a node needs to hold virtual IPs and to balance connections.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Command, FloatingSpec, OnRemove};
use crate::blob::Blob;
use crate::names::Name;

/// Where keepalived's config goes.
pub const KEEPALIVED_CONFIG: &str = "/etc/keepalived/keepalived.conf";

/// One keepalived runs both a user's own config and the instances that Muster generates.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeepalivedSpec {
    /// The user's own config. With neither this nor `generated`, keepalived is stopped, and is not started again
    /// when the resource goes: the VIPs live on elsewhere, and their peers no longer list this node.
    pub content: Option<Blob>,
    pub generated: Option<String>,
    pub on_remove: OnRemove,
    pub sensitive: bool,
}

/// What the agent does for a generated VRRP instance, beside keepalived.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VipSpec {
    /// Also the name of the instance.
    pub name: Name,
    pub addresses: Vec<IpAddr>,
    pub interface: String,
    /// The checks whose failure gives the VIP up.
    pub track: Vec<Name>,
    /// It has services, so a failed balancer gives it up.
    pub balanced: bool,
    /// What holding the VIP adds to this peer's priority.
    pub holder_bonus: u8,
    pub on_master: Option<Command>,
    pub on_backup: Option<Command>,
    pub floating: Option<FloatingSpec>,
}

/// Muster's own HAProxy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BalancerSpec {
    pub config: String,
    /// The backends whose connections are counted and reported.
    pub draining: Vec<SocketAddr>,
}
