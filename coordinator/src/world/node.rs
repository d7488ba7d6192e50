//! A node's record. It exists from the moment a machine is claimed or joins.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::identity::PublicKey;
use muster_shared::names::{Arch, Commit, Hostname, Name, NodeId};
use muster_shared::report::{Address, Facts};
use muster_shared::wire::Credential;
use serde::{Deserialize, Serialize};

use super::{Hosting, Upkeep};
use crate::fleet::{Access, Fleet, Pattern, Selector};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub name: Hostname,
    pub naming: Naming,
    /// What the machine was called before Muster came.
    pub own_name: String,
    pub pool: Name,
    /// What its pool is called in revisions from before a rename.
    pub former_pools: Vec<Name>,
    pub index: u32,
    pub serial: u64,
    /// `None` until it has joined.
    pub key: Option<PublicKey>,
    /// The CA and the certificate that its agent last said it has stored.
    pub credential: Option<Credential>,
    /// Set while another machine keeps showing its key.
    pub twin: Option<Twin>,
    pub approved: bool,
    /// `enforce = false` holds from the apply on, whichever revision the node is on. Only a wave lifts it.
    pub reports_only: bool,
    /// The revision that its desired state is rendered from; 0 before its first.
    pub revision: u64,
    /// Where it goes back to: the last revision before that one which went out whole and held on this node.
    pub fallback: u64,
    pub claim: Option<Claim>,
    pub hosting: Option<Hosting>,
    /// The fleet file no longer has room for it. It goes as soon as that is safe.
    pub leaving: bool,
    pub upkeep: Upkeep,
    pub created_at: Timestamp,
    /// Set while it is known to be offline.
    pub absence: Option<Absence>,
    /// The rest is what it last reported.
    pub build: Option<Build>,
    pub facts: Option<Facts>,
    pub addresses: Addresses,
    /// The virtual addresses of its VRRP instances, so that its peers are known while it is offline.
    pub virtual_addresses: BTreeSet<IpAddr>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Naming {
    /// Its join token said so.
    Fixed,
    /// It is named anew only if its pool's pattern, or the lack of one, changes.
    Pool(Option<Pattern>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub access: Access,
    pub zone: Option<Name>,
    pub arch: Arch,
    /// Until this is set, the claim is only an intent, and the installation is repeated.
    pub installed: bool,
}

/// Where the two machines with one key called from, when they were found out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Twin {
    pub incumbent: IpAddr,
    pub refused: IpAddr,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Absence {
    pub since: Timestamp,
    #[serde(rename = "reason")]
    pub why: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub commit: Commit,
    pub version: String,
    pub arch: Arch,
    pub binary: Hash,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Addresses {
    pub private: Option<IpAddr>,
    pub public: Option<IpAddr>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tombstone {
    /// The node that the key was removed as.
    pub node: NodeId,
    pub keep_files: bool,
}

impl Node {
    /// A record of which no more is known. It has not joined, and is not approved.
    pub fn new(id: NodeId, name: Hostname, pool: Name, created_at: Timestamp) -> Self {
        Self {
            id,
            name,
            naming: Naming::Fixed,
            own_name: String::new(),
            pool,
            former_pools: Vec::new(),
            index: 0,
            serial: 0,
            key: None,
            credential: None,
            twin: None,
            approved: false,
            reports_only: false,
            revision: 0,
            fallback: 0,
            claim: None,
            hosting: None,
            leaving: false,
            upkeep: Upkeep::default(),
            created_at,
            absence: None,
            build: None,
            facts: None,
            addresses: Addresses::default(),
            virtual_addresses: BTreeSet::new(),
        }
    }

    /// Whether it gets a desired state: it is approved, and has said what it is.
    pub fn is_managed(&self) -> bool {
        self.approved && self.build.is_some() && self.facts.is_some()
    }

    pub fn zone(&self) -> Option<&Name> {
        self.hosting.as_ref().map(|hosting| &hosting.zone).or_else(|| self.claim.as_ref()?.zone.as_ref())
    }

    /// Whether a selector of this fleet selects it.
    pub fn is_selected(&self, fleet: &Fleet, select: &Selector) -> bool {
        let Some((name, pool)) = self.pool_names().find_map(|name| fleet.pools.get_key_value(name)) else {
            return false;
        };
        let has_tag = || {
            let machine = self.claim.as_ref().map(|claim| claim.access.machine());
            fleet.tags_of(pool, machine.as_ref(), &self.name).any(|tag| select.tags.contains(tag))
        };
        select.covers(name, pool) || select.nodes.contains(&self.name) || (!select.tags.is_empty() && has_tag())
    }

    /// Whether it takes one of its pool's places.
    pub fn counts(&self) -> bool {
        !self.leaving && self.upkeep.replacement.is_none()
    }

    /// Its pool's present name, then the former ones.
    pub fn pool_names(&self) -> impl Iterator<Item = &Name> {
        std::iter::once(&self.pool).chain(self.former_pools.iter().rev())
    }
}

/// Interfaces of containers and virtual machines. Their addresses are the same on many nodes, and reach no peer.
pub fn is_local_interface(name: &str) -> bool {
    let prefixes = ["docker", "br-", "veth", "virbr", "cni", "flannel", "cali", "lxcbr", "podman"];
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

impl Addresses {
    /// The one that peers should use.
    pub fn main(&self) -> Option<IpAddr> {
        self.private.or(self.public)
    }

    /// Chooses among a node's addresses: those that are `preferred`, in that order, then IPv4 before IPv6.
    pub fn choose(facts: &Facts, preferred: &[IpAddr]) -> Self {
        let usable = facts.addresses.iter().filter(|a| !is_local_interface(&a.interface) || preferred.contains(&a.ip));
        let mut addresses: Vec<_> = usable.map(|address| address.ip).collect();
        addresses.sort_by_key(|ip| (preferred.iter().position(|p| p == ip).unwrap_or(usize::MAX), ip.is_ipv6()));
        Self::first_of_each(&addresses)
    }

    /// The address that a node's link comes from. Which family that has is chance, so IPv4 beside it goes first.
    pub fn of_link(facts: &Facts, remote: IpAddr) -> impl Iterator<Item = IpAddr> {
        let own = facts.addresses.iter().find(|own| own.ip == remote && remote.is_ipv6());
        let is_beside =
            move |other: &&Address| other.ip.is_ipv4() && own.is_some_and(|own| own.interface == other.interface);
        facts.addresses.iter().filter(is_beside).map(|other| other.ip).chain([remote])
    }

    pub fn first_of_each(addresses: &[IpAddr]) -> Self {
        let first = |private| addresses.iter().copied().find(|ip| is_private(ip) == private);
        Self { private: first(true), public: first(false) }
    }
}

fn is_private(ip: &IpAddr) -> bool {
    match ip {
        // 100.64.0.0/10 is the shared address space of RFC 6598.
        IpAddr::V4(v4) => v4.is_private() || v4.is_loopback() || matches!(v4.octets(), [100, 64..128, ..]),
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_loopback(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_address_is_one_that_peers_can_reach_and_it_stays_put() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let listed = [
            ("docker0", "172.17.0.1"),
            ("eth0", "2001:db8::7"),
            ("eth0", "192.0.2.7"),
            ("eth1", "10.0.0.2"),
            ("eth1", "10.0.0.7"),
        ];
        let addresses =
            listed.map(|(interface, text)| Address { interface: interface.into(), ip: ip(text), prefix: 24 });
        let facts = Facts { addresses: addresses.into(), ..Facts::default() };

        let chosen = Addresses::choose(&facts, &[]);
        assert_eq!((chosen.private, chosen.public), (Some(ip("10.0.0.2")), Some(ip("192.0.2.7"))));
        assert_eq!(Addresses::choose(&facts, &[ip("10.9.9.9"), ip("10.0.0.7")]).main(), Some(ip("10.0.0.7")));
        let of_link = |remote| Addresses::of_link(&facts, ip(remote)).collect::<Vec<_>>();
        assert_eq!(Addresses::choose(&facts, &of_link("2001:db8::7")).public, Some(ip("192.0.2.7")));
        assert_eq!(of_link("10.0.0.7"), [ip("10.0.0.7")]);
    }
}
