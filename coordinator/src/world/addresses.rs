//! Which of a node's addresses the others use.

use std::net::IpAddr;

use muster_shared::report::{Address, Facts};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Addresses {
    pub private: Option<IpAddr>,
    pub public: Option<IpAddr>,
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
