//! One node's packages, services, sysctls and firewall.

mod firewall;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;

use muster_shared::desired::{FirewallSpec, PackageState, Resource, ResourceKey};
use muster_shared::names::Name;
use muster_shared::{text, wire};

use super::change::Difference;
use crate::fleet::host::merge;
use crate::fleet::{Fleet, Selector};

/// Leaves room in a frame.
const MAX_RULESET: usize = wire::MAX_FRAME / 2;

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

pub fn render(site: &Site<'_>) -> Vec<Resource> {
    let mut merged: BTreeMap<ResourceKey, Resource> = BTreeMap::new();
    for (_, resource) in site.fleet.host.settings.iter().filter(|(select, _)| (site.is_selected)(select)) {
        let known = merged.entry(resource.key()).or_insert_with(|| resource.clone());
        if let Err(reason) = merge(known, resource) {
            *known = Resource::Held { key: resource.key(), reason };
        }
    }
    let firewall = firewall::ruleset(site).map(|ruleset| match ruleset.len() {
        ..=MAX_RULESET => Resource::Firewall(FirewallSpec { ruleset }),
        _ => Resource::Held {
            key: Resource::FIREWALL_KEY.to_owned(),
            reason: format!("its rules are larger than {}; name networks, not pools", text::bytes(MAX_RULESET as u64)),
        },
    });
    merged.into_values().chain(firewall).collect()
}

/// Whether this change may stop a service for a moment.
pub fn restarts((old, new): &Difference<'_>) -> bool {
    let packages = |resource: &Option<&Resource>| match resource {
        Some(Resource::Packages(spec)) => spec.packages.clone(),
        _ => BTreeMap::new(),
    };
    let running = |resource: &Option<&Resource>| match resource {
        Some(Resource::Service(spec)) => spec.running,
        _ => None,
    };
    let (before, after) = (packages(old), packages(new));
    let only_adds = before.iter().all(|(name, state)| after.get(name) == Some(state))
        && after.iter().all(|(name, state)| *state == PackageState::Present || before.contains_key(name));
    let may_stop = running(old) != running(new) && running(new) != Some(true);
    !matches!(new, Some(Resource::Held { .. })) && (!only_adds || may_stop)
}
