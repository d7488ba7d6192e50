//! `[vips.NAME]`: an address that one node of a pool holds, and the services behind it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use muster_shared::desired::Command;
use muster_shared::names::{Hostname, Name};
use serde::{Deserialize, Serialize};

use super::{SecretRef, Selector};

/// The most nodes that are peers of one VIP.
pub const MAX_PEERS: usize = 5;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Vip {
    pub pool: Name,
    pub kind: VipKind,
    /// They move together, and the first decides the family of the adverts. Empty if the cloud gives the address.
    pub addresses: Vec<IpNet>,
    pub interface: Option<String>,
    pub router_id: Option<u8>,
    pub advert_interval: Duration,
    pub vrrp_version: u8,
    pub auth_pass: Option<Password>,
    pub multicast: bool,
    pub prefer: Option<Hostname>,
    pub track: BTreeSet<Name>,
    pub on_master: Option<Command>,
    pub on_backup: Option<Command>,
    pub services: BTreeMap<Name, Service>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VipKind {
    /// It moves by ARP or neighbour discovery alone.
    Lan,
    /// A cloud's floating IP: Muster's own, or the one that `adopt` names.
    Floating { adopt: Option<String> },
    /// An alias IP in a private network at Hetzner.
    Alias,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Password {
    Text(String),
    Secret(SecretRef),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub port: u16,
    pub backends: Selector,
    pub backend_port: u16,
    pub check: BackendCheck,
    /// Empty: anybody.
    pub allow: Vec<IpNet>,
    /// The version of the PROXY protocol that backends are spoken to in.
    pub proxy_protocol: Option<u8>,
    pub idle_timeout: Duration,
    pub drain_timeout: Duration,
    /// `on_down = "close"`: the connections to a backend that fails its check are closed.
    pub closes_on_down: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BackendCheck {
    /// `None`: the backend's own.
    pub port: Option<u16>,
    /// `None`: a connection is enough. It holds only characters that a URL can.
    pub path: Option<String>,
    /// `None`: 200 to 399.
    pub status: Option<u16>,
    /// The name for the Host header and for SNI, and the one that a verified certificate must have.
    pub host: Option<String>,
    pub tls: bool,
    /// Check the certificate: against this file on the peers, or else against the system's authorities.
    pub verify: Option<Verify>,
    pub interval: Duration,
    pub timeout: Duration,
    pub rise: u32,
    pub fall: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verify {
    System,
    CaFile(muster_shared::names::NodePath),
}

impl Vip {
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(IpNet::addr)
    }
}

/// Whether it is a name that the kernel allows, and one that is a single word in any config.
pub fn is_interface_name(name: &str) -> bool {
    (1..=15).contains(&name.len()) && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b))
}

pub fn check_password(text: &str) -> Result<(), &'static str> {
    match !text.is_empty() && text.bytes().all(|b| b.is_ascii_graphic() && !b"\"#!\\{}$".contains(&b)) {
        true => Ok(()),
        false => Err("a VRRP password is ASCII, with no space and none of \" # ! \\ { } $"),
    }
}
