//! One node's packages, services, sysctls and firewall.

use std::collections::BTreeMap;
use std::net::IpAddr;

use muster_shared::desired::Resource;
use muster_shared::names::Name;

use super::change::Difference;
use crate::fleet::{Fleet, Selector};

/// The node that is being rendered.
pub struct Site<'a> {
    pub fleet: &'a Fleet,
    pub pool: &'a Name,
    pub is_selected: &'a dyn Fn(&Selector) -> bool,
    /// All addresses of a pool's nodes, sorted. The node is rendered again when they change.
    pub addresses_of: &'a dyn Fn(&Name) -> Vec<IpAddr>,
    /// Where the coordinator logs in, if it does.
    pub ssh_port: Option<u16>,
}

pub fn render(_site: &Site<'_>) -> Vec<Resource> {
    Vec::new()
}

/// For the plan: each property by name. Empty for other kinds.
pub fn attributes(_resource: &Resource) -> BTreeMap<String, String> {
    BTreeMap::new()
}

/// For the plan: what to show a diff of.
pub fn text(_resource: &Resource) -> Option<&str> {
    None
}

/// Whether this change may stop a service for a moment.
pub fn restarts(_difference: &Difference<'_>) -> bool {
    false
}
