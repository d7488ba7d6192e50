//! How each VIP stands, generated or hand-written, by what its peers report.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use muster_shared::report::{VrrpState, VrrpStatus};
use muster_shared::text;

use super::Definition;
use crate::world::{Node, Roster, World};

pub struct VipState<'a> {
    /// Of the VIP, or of the hand-written instance.
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub generated: Option<(Definition<'a>, Option<&'a Roster>)>,
    /// With no status: it is away, or does not run the instance.
    pub peers: Vec<(&'a Node, Option<&'a VrrpStatus>)>,
}

fn instances<'a>(world: &'a World, node: &Node) -> Option<&'a [VrrpStatus]> {
    Some(&world.seen.presence.get(&node.id)?.status.as_ref()?.vrrp)
}

pub fn all(world: &World) -> Vec<VipState<'_>> {
    let mut vips: Vec<VipState<'_>> = Vec::new();
    let revisions = [world.goal().map(|(goal, _)| goal), world.revisions.get(&world.control.stable)];
    for revision in revisions.into_iter().flatten() {
        for definition in
            revision.fleet.vips.keys().filter_map(|name| Definition::of(revision, name, &world.seen.floating))
        {
            if vips.iter().all(|vip| vip.name != definition.name.as_str()) {
                let roster = world.rosters.get(definition.name);
                let peers =
                    roster.iter().flat_map(|roster| &roster.peers).filter_map(|peer| world.nodes.get(&peer.node));
                vips.push(VipState {
                    name: definition.name.to_string(),
                    addresses: roster
                        .and_then(|roster| Definition::in_force(world, definition.name, roster))
                        .unwrap_or(definition)
                        .addresses()
                        .iter()
                        .map(|net| net.addr())
                        .collect(),
                    generated: Some((definition, roster)),
                    peers: peers.map(|node| (node, None)).collect(),
                });
            }
        }
    }
    let mut by_address: BTreeMap<IpAddr, usize> = BTreeMap::new();
    for (at, vip) in vips.iter().enumerate().rev() {
        by_address.extend(vip.addresses.iter().map(|address| (*address, at)));
    }
    let with_vrrp: BTreeSet<_> = world.seen.by_vip.values().flatten().collect();
    let mut nodes: Vec<_> =
        with_vrrp.into_iter().filter_map(|id| world.nodes.get(id)).filter(|node| node.approved).collect();
    // Of a node that is away only its addresses are known, so the others give the names.
    nodes.sort_by_key(|node| (instances(world, node).is_none(), &node.pool, node.index));
    for node in nodes {
        let reported =
            instances(world, node).map(|all| all.iter().map(|vrrp| (vrrp.addresses.clone(), Some(vrrp))).collect());
        let known: Vec<_> =
            reported.unwrap_or_else(|| node.virtual_addresses.iter().map(|ip| (vec![*ip], None)).collect());
        for (addresses, vrrp) in known {
            let at = addresses.iter().find_map(|ip| by_address.get(ip).copied()).unwrap_or(vips.len());
            if at == vips.len() {
                by_address.extend(addresses.iter().map(|address| (*address, at)));
                let name = vrrp.map_or_else(|| text::some_of(&addresses), |vrrp| vrrp.instance.clone());
                vips.push(VipState { name, addresses, generated: None, peers: Vec::new() });
            }
            match vips[at].peers.iter_mut().find(|(peer, _)| peer.id == node.id) {
                Some((_, status)) => *status = status.or(vrrp),
                None => vips[at].peers.push((node, vrrp)),
            }
        }
    }
    vips.iter_mut().for_each(|vip| vip.peers.sort_by_key(|(node, _)| (&node.pool, node.index)));
    vips.sort_by(|a, b| a.name.cmp(&b.name));
    vips
}

impl<'a> VipState<'a> {
    pub fn masters(&self) -> Vec<&'a Node> {
        let masters = self.peers.iter().filter(|(_, vrrp)| vrrp.is_some_and(|vrrp| vrrp.state == VrrpState::Master));
        masters.map(|(node, _)| *node).collect()
    }

    /// A peer that is away, or has not said, may hold the VIP: then having no master is not known.
    pub fn problem(&self, world: &World) -> Option<String> {
        let may_hold = |(node, vrrp): &(&Node, Option<&VrrpStatus>)| match vrrp {
            Some(vrrp) => vrrp.state == VrrpState::Unknown,
            None => {
                instances(world, node).is_none() && self.addresses.iter().any(|ip| node.virtual_addresses.contains(ip))
            }
        };
        let of_peer =
            self.peers.iter().find_map(|(node, vrrp)| Some(format!("{}: {}", node.name, (*vrrp)?.problem.as_ref()?)));
        let masters: BTreeSet<_> = self.masters().iter().map(|node| &node.name).collect();
        match masters.len() {
            0 if self.addresses.is_empty() => Some("it has no address yet".to_owned()),
            0 if self.peers.is_empty() => Some("it has no peer".to_owned()),
            0 if !self.peers.iter().any(may_hold) => Some("no peer is master".to_owned()),
            0 | 1 => of_peer,
            _ => Some(format!(
                "{} are all master: they do not hear each other's adverts",
                text::some_of(&Vec::from_iter(masters))
            )),
        }
    }
}
