//! The machine's IP addresses.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use muster_shared::report::Address;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{SockProtocol, SockaddrStorage};

use crate::host::events::Netlink;

/// `None` if the kernel cannot be asked.
pub(crate) fn all_addresses() -> Option<Vec<(Address, InterfaceFlags)>> {
    let ip = |address: SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
    };
    let convert = |found: nix::ifaddrs::InterfaceAddress| {
        let prefix = match ip(found.netmask?)? {
            IpAddr::V4(mask) => mask.to_bits().count_ones(),
            IpAddr::V6(mask) => mask.to_bits().count_ones(),
        };
        // An address with a label, such as eth0:1, lies on eth0.
        let interface = found.interface_name.split(':').next()?.to_owned();
        Some((Address { interface, ip: ip(found.address?)?, prefix: prefix as u8 }, found.flags))
    };
    Some(nix::ifaddrs::getifaddrs().ok()?.filter_map(convert).collect())
}

pub(super) fn own_addresses(vips: &[IpAddr], if_inet6: &str) -> Option<Vec<Address>> {
    let passing = passing_addresses(if_inet6);
    let counts = |(address, flags): &(Address, InterfaceFlags)| {
        let is_link_local = match address.ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
        let is_local = flags.contains(InterfaceFlags::IFF_LOOPBACK) || address.ip.is_loopback() || is_link_local;
        let moves = vips.contains(&address.ip) || passing.contains(&address.ip);
        flags.contains(InterfaceFlags::IFF_UP) && !is_local && !moves
    };
    let mut addresses: Vec<_> = all_addresses()?.into_iter().filter(counts).map(|(address, _)| address).collect();
    addresses.sort();
    Some(addresses)
}

/// The IPv6 addresses that are temporary, or that turned out to be somebody else's.
pub(crate) fn passing_addresses(if_inet6: &str) -> Vec<IpAddr> {
    const TEMPORARY_OR_DUPLICATE: u32 = 0x01 | 0x08;
    let passing = |line: &str| {
        let mut fields = line.split_whitespace();
        let ip = Ipv6Addr::from_bits(u128::from_str_radix(fields.next()?, 16).ok()?);
        (u32::from_str_radix(fields.nth(3)?, 16).ok()? & TEMPORARY_OR_DUPLICATE != 0).then_some(ip.into())
    };
    if_inet6.lines().filter_map(passing).collect()
}

/// Tells when the machine's addresses may have changed.
pub struct Changes(Netlink);

impl Changes {
    pub fn new() -> io::Result<Self> {
        // RTMGRP_LINK, RTMGRP_IPV4_IFADDR and RTMGRP_IPV6_IFADDR.
        Netlink::subscribe(SockProtocol::NetlinkRoute, 0x1 | 0x10 | 0x100).map(Self)
    }

    /// Safe to cancel.
    pub async fn next(&mut self) {
        self.0.wait_for(|_| true).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temporary_address_is_not_the_machines_own() {
        let table =
            "20010db8000000000000000000000001 02 40 00 80 eth0\n20010db8000000000000000000000002 02 40 00 01 eth0\n";
        assert_eq!(passing_addresses(table), ["2001:db8::2".parse::<IpAddr>().unwrap()]);
    }
}
