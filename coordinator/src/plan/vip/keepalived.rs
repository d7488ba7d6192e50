//! The text of one node's generated VRRP instances.

use std::net::IpAddr;

use ipnet::IpNet;
use muster_shared::desired::VipSpec;
use muster_shared::names::Name;

use crate::fleet::vip::Vip;

/// One VIP on one of its peers.
pub struct Instance<'a> {
    pub name: &'a Name,
    pub vip: &'a Vip,
    /// Those of `vip`, or the one that its cloud gave. Never empty.
    pub addresses: Vec<IpNet>,
    pub router_id: u8,
    pub auth_pass: Option<String>,
    /// Where the adverts go.
    pub interface: String,
    /// Where the addresses go, which differs for a floating IP whose peers talk over a private network.
    pub address_interface: String,
    pub source: IpAddr,
    /// The other peers, sorted. There may be none.
    pub peers: Vec<IpAddr>,
    /// Its place in line, from 0 to 4. No two peers have the same for long.
    pub rank: usize,
    /// It takes the VIP from a healthy holder.
    pub is_preferred: bool,
    /// A peer still runs a hand-written config, whose priority means nothing to us, so nobody may preempt.
    pub is_taking_over: bool,
}

pub fn config(_instances: &[Instance<'_>]) -> String {
    String::new()
}

/// What the agent needs to know beside the config.
pub fn spec(instance: &Instance<'_>) -> VipSpec {
    VipSpec {
        name: instance.name.clone(),
        addresses: instance.addresses.iter().map(IpNet::addr).collect(),
        interface: instance.address_interface.clone(),
        track: instance.vip.track.iter().cloned().collect(),
        balanced: !instance.vip.services.is_empty(),
        holder_bonus: 0,
        on_master: instance.vip.on_master.clone(),
        on_backup: instance.vip.on_backup.clone(),
        floating: None,
    }
}
