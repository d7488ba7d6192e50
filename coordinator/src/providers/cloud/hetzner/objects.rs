//! What Hetzner's replies hold.

use std::net::IpAddr;

use serde::Deserialize;

use crate::fleet::cloud::Cloud;
use crate::providers::cloud::marker::{Labels, Marker};
use crate::providers::cloud::{self, Address, ProviderId, ServerState};

#[derive(Deserialize)]
pub struct Server {
    id: u64,
    pub name: String,
    status: String,
    labels: Labels,
    location: Option<Location>,
    public_net: Option<PublicNet>,
    private_net: Option<Vec<PrivateNet>>,
}

#[derive(Deserialize)]
struct Location {
    name: String,
    network_zone: Option<String>,
}

#[derive(Deserialize)]
struct PublicNet {
    ipv4: Option<Ipv4>,
}

#[derive(Deserialize)]
struct Ipv4 {
    ip: Option<String>,
}

#[derive(Deserialize)]
struct PrivateNet {
    network: i64,
    ip: Option<String>,
}

#[derive(Deserialize)]
pub struct Action {
    pub id: i64,
    pub command: String,
    pub status: String,
    pub error: Option<ActionError>,
}

#[derive(Deserialize)]
pub struct ActionError {
    pub code: String,
    pub message: String,
}

#[derive(Deserialize)]
pub struct FloatingIp {
    id: i64,
    name: Option<String>,
    /// A prefix, for IPv6.
    ip: String,
    server: Option<i64>,
    labels: Labels,
}

#[derive(Deserialize)]
pub struct Group {
    pub id: i64,
    pub name: String,
    pub servers: Vec<i64>,
    pub labels: Labels,
}

impl Server {
    pub fn ours(self, marker: &Marker) -> Option<cloud::Server> {
        let private = self.private_net.into_iter().flatten().next();
        Some(cloud::Server {
            id: ProviderId::new(Cloud::Hetzner, self.id)?,
            node: marker.node(&self.labels)?,
            name: self.name,
            state: match self.status.as_str() {
                "running" => ServerState::Running,
                "off" => ServerState::Off,
                "deleting" => ServerState::Deleting,
                other => ServerState::busy(other),
            },
            zone: self.location.as_ref().map(|location| location.name.clone()),
            region: self.location.and_then(|location| location.network_zone),
            public: self.public_net.and_then(|net| net.ipv4?.ip?.parse().ok()),
            network: private.as_ref().map(|net| net.network),
            private: private.and_then(|net| net.ip?.parse().ok()),
            host_key: None,
        })
    }
}

impl FloatingIp {
    pub fn address(self, marker: &Marker) -> Option<Address> {
        let address = match self.ip.split('/').next()?.parse().ok()? {
            IpAddr::V6(prefix) => IpAddr::V6((prefix.to_bits() | 1).into()),
            v4 => v4,
        };
        let (id, made_for) = (self.id.to_string(), marker.vip(&self.labels));
        let ip = cloud::FloatingIp { id, address, name: self.name, made_for, assigned: self.server.is_some() };
        Some(Address { ip, billing_item: None })
    }
}
