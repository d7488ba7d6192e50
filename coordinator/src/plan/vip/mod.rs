//! Generated VIPs: who their peers are, and what each is told.

mod dialect;
pub mod handover;
pub mod haproxy;
pub mod keepalived;
pub mod placement;
pub mod render;
pub mod roster;
pub mod selection;
pub mod state;

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use muster_shared::blob::Hash;
use muster_shared::names::Name;

use super::render::pool_in;
use crate::fleet::SecretRef;
use crate::fleet::vip::{Password, Vip};
use crate::providers::cloud::FloatingIp;
use crate::world::{Node, Revision, Roster, World};

/// The address that a cloud has given each floating VIP.
pub type FloatingIps = BTreeMap<Name, FloatingIp>;

/// A VIP as one revision has it.
#[derive(Clone, Copy)]
pub struct Definition<'a> {
    pub name: &'a Name,
    pub vip: &'a Vip,
    pub revision: &'a Revision,
    floating: Option<IpAddr>,
}

impl<'a> Definition<'a> {
    pub fn of(revision: &'a Revision, name: &Name, floating: &FloatingIps) -> Option<Self> {
        let (name, vip) = revision.fleet.vips.get_key_value(name)?;
        Some(Self { name, vip, revision, floating: floating.get(name).map(|floating| floating.address) })
    }

    /// If that revision makes the node one of the VIP's pool.
    pub fn on(world: &'a World, revision: u64, name: &Name, node: &Node) -> Option<Self> {
        Self::of(world.revisions.get(&revision)?, name, &world.seen.floating).filter(|found| found.is_for(node))
    }

    /// As its peers run it.
    pub fn in_force(world: &'a World, name: &Name, roster: &Roster) -> Option<Self> {
        Self::of(world.revisions.get(&roster.revision)?, name, &world.seen.floating)
    }

    /// Its own settings, but for those that are part of a dialect.
    pub fn speaking(&self, other: Definition<'_>) -> Vip {
        let Vip { pool, prefer, track, on_master, on_backup, services, .. } = self.vip.clone();
        Vip { pool, prefer, track, on_master, on_backup, services, ..other.vip.clone() }
    }

    pub fn is_for(&self, node: &Node) -> bool {
        pool_in(&self.revision.fleet, node.pool_names()).is_some_and(|(pool, _)| *pool == self.vip.pool)
    }

    /// Empty while the cloud has yet to give one.
    pub fn addresses(&self) -> Vec<IpNet> {
        match &self.vip.addresses[..] {
            [] => self.floating.map(IpNet::from).into_iter().collect(),
            given => given.to_vec(),
        }
    }

    /// Whether the node's keepalived has one of its addresses, by whatever config.
    pub fn runs_on(&self, node: &Node) -> bool {
        self.addresses().iter().any(|net| node.virtual_addresses.contains(&net.addr()))
    }

    pub fn router_id(&self, roster: &Roster) -> u8 {
        self.vip.router_id.unwrap_or(roster.router_id)
    }

    /// Peers ignore each other's adverts, or do not wait for them, unless this is the same for both.
    pub fn dialect(&self, roster: &Roster) -> Hash {
        let Vip { vrrp_version, multicast, interface, advert_interval, auth_pass, .. } = self.vip;

        let addresses: Vec<_> = self.addresses().iter().map(IpNet::addr).collect();
        let version_of_secret = match auth_pass {
            Some(Password::Secret(SecretRef::Named(name))) => {
                self.revision.pins.get(name).map(|version| version.number)
            }
            _ => None,
        };
        let all = (
            self.router_id(roster),
            vrrp_version,
            multicast,
            interface,
            advert_interval,
            auth_pass,
            version_of_secret,
            addresses,
        );
        Hash::of(&serde_json::to_vec(&all).unwrap_or_default())
    }
}
