//! The config of Muster's own HAProxy on one node.

use std::net::IpAddr;

use muster_shared::names::{Name, NodeId};

use crate::fleet::vip::Service;

/// One service of one VIP.
pub struct Listener<'a> {
    pub vip: &'a Name,
    pub name: &'a Name,
    pub addresses: Vec<IpAddr>,
    pub service: &'a Service,
    /// In a stable order. There may be none.
    pub backends: Vec<Backend>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Backend {
    pub id: NodeId,
    pub name: muster_shared::names::Hostname,
    pub address: IpAddr,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Serving,
    /// Muster is draining it by itself. It gets new connections only while no other backend is up.
    LastResort,
    /// Somebody drained it. It gets no new connection, keeps those that it has, and is still checked.
    Out,
}

pub fn config(_listeners: &[Listener<'_>]) -> String {
    String::new()
}
