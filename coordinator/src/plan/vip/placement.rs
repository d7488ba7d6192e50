//! Which of a node's interfaces a VIP lives on.

use std::net::IpAddr;

use ipnet::IpNet;
use muster_shared::report::{Address, Facts};

use crate::fleet::vip::{Vip, VipKind, is_interface_name};
use crate::world::{Addresses, is_local_interface};

#[derive(Debug, PartialEq)]
pub struct Placement {
    /// Where the adverts go, and the address that they come from.
    pub interface: String,
    pub source: IpAddr,
    pub address_interface: String,
}

pub fn place(vip: &Vip, first: IpNet, facts: Option<&Facts>, own: Addresses) -> Result<Placement, String> {
    let facts = facts.ok_or("the node has not said what interfaces it has")?;
    // The names come from the node, and go into a config.
    let usable = || facts.addresses.iter().filter(|address| is_interface_name(&address.interface));
    let with = |ip: Option<IpAddr>| usable().find(|address| Some(address.ip) == ip);
    let is_neighbour = |address: &Address| {
        first.contains(&address.ip)
            || IpNet::new(address.ip, address.prefix).is_ok_and(|net| net.contains(&first.addr()))
    };
    let is_floating = matches!(vip.kind, VipKind::Floating { .. });
    let neighbours = usable().filter(|address| !is_floating && is_neighbour(address));
    let nearest = neighbours.max_by_key(|a| (!is_local_interface(&a.interface), Some(a.ip) == own.main(), a.prefix));
    let interface = vip.interface.as_ref().or(nearest.or(with(own.main())).map(|address| &address.interface));
    let interface = interface.ok_or("the node has no address that its peers could reach")?;

    let candidates = usable().filter(|a| a.interface == *interface && a.ip.is_ipv4() == first.addr().is_ipv4());
    let source = candidates.min_by_key(|a| (!is_neighbour(a), Some(a.ip) != own.main())).ok_or_else(|| {
        let family = if first.addr().is_ipv4() { "IPv4" } else { "IPv6" };
        format!("the node has no {family} address of its own on {interface}; `interface` names another")
    })?;
    let public = with(own.public).filter(|_| is_floating).map(|address| &address.interface);
    Ok(Placement {
        interface: interface.clone(),
        source: source.ip,
        address_interface: public.unwrap_or(interface).clone(),
    })
}
