//! Which nodes become the peers of a VIP, in which order, and under which router ID.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::names::{Name, NodeId};
use muster_shared::report::{VrrpState, VrrpStatus};

use super::Definition;
use super::placement::place;
use crate::fleet::vip::{MAX_PEERS, VipKind};
use crate::world::{Node, Peer, Phase, Revision, Roster, World};

pub fn source(definition: Definition<'_>, node: &Node) -> Option<IpAddr> {
    if definition.vip.kind != VipKind::Lan {
        node.hosting.as_ref()?.id.as_ref()?;
    }
    let placement = place(definition.vip, *definition.addresses().first()?, node.facts.as_ref(), node.addresses);
    placement.ok().map(|placement| placement.source)
}

/// What the node last said of an instance that has one of the VIP's addresses.
pub fn reported<'a>(world: &'a World, definition: Definition<'_>, node: &NodeId) -> Option<&'a VrrpStatus> {
    let (status, addresses) = (world.seen.presence.get(node)?.status.as_ref()?, definition.addresses());
    status.vrrp.iter().find(|vrrp| addresses.iter().any(|net| vrrp.addresses.contains(&net.addr())))
}

pub fn holds(world: &World, definition: Definition<'_>, node: &NodeId) -> bool {
    reported(world, definition, node).is_some_and(|vrrp| vrrp.state == VrrpState::Master)
}

/// A roster with nobody on it. `others` are those of the other VIPs.
pub fn new_roster(
    world: &World,
    definition: Definition<'_>,
    others: &BTreeMap<Name, Roster>,
    pool: &[&Node],
    now: Timestamp,
) -> Roster {
    let running = pool.iter().find_map(|node| reported(world, definition, &node.id)?.router_id);
    let router_id = definition.vip.router_id.or(running).unwrap_or_else(|| {
        let statuses = world.seen.presence.values().filter_map(|presence| presence.status.as_ref());
        let mut used: BTreeSet<_> =
            statuses.flat_map(|status| &status.vrrp).filter_map(|vrrp| vrrp.router_id).collect();
        used.extend(others.values().map(|roster| roster.router_id));
        used.extend(definition.revision.fleet.vips.values().filter_map(|vip| vip.router_id));
        // Two fleets on one network then seldom pick the same, nor the 1 and 51 of so many examples.
        let start =
            usize::from(Hash::of(format!("{}/{}", definition.revision.fleet.name, definition.name).as_bytes()).0[0]);
        let all = (100..=255).chain(1..100).collect::<Vec<u8>>();
        all.iter().cycle().skip(start % 156).take(all.len()).copied().find(|id| !used.contains(id)).unwrap_or(255)
    });
    let (switcher, refused, peers, departed, holder, homing, taking_over) = Default::default();
    let revision = definition.revision.number;
    Roster { created_at: now, router_id, revision, switcher, refused, peers, departed, holder, homing, taking_over }
}

/// Lists nodes of `pool` while there is room. Says whether it listed any.
pub fn fill(world: &World, definition: Definition<'_>, roster: &mut Roster, pool: &[&Node]) -> bool {
    let before = roster.peers.len();
    while roster.peers.len() < MAX_PEERS {
        let in_zone = |node: &Node| {
            pool.iter().filter(|other| roster.peer(&other.id).is_some() && other.zone() == node.zone()).count()
        };
        let open = pool.iter().filter(|node| roster.peer(&node.id).is_none());
        let best = open.filter_map(|node| Some((node, source(definition, node)?))).min_by_key(|(node, _)| {
            let is_preferred = definition.vip.prefer.as_ref() == Some(&node.name);
            (!holds(world, definition, &node.id), !definition.runs_on(node), !is_preferred, in_zone(node), node.index)
        });
        let Some((node, address)) = best else { break };
        roster.peers.push(Peer {
            node: node.id.clone(),
            address,
            server: node.hosting.as_ref().and_then(|hosting| hosting.id.clone()),
            phase: Phase::Listed,
            lists: None,
        });
    }
    roster.peers.len() > before
}

/// Puts first the peer that is first for the fewest other VIPs. Says whether the VIP has company on its first peer's pool.
pub fn spread(world: &World, definition: Definition<'_>, roster: &mut Roster, others: &BTreeMap<Name, Roster>) -> bool {
    let fleet = &definition.revision.fleet;
    let neighbours = others.iter().filter(|(name, _)| *name != definition.name);
    let neighbours = neighbours.filter_map(|(name, other)| Some((fleet.vips.get(name)?, other)));
    let homes = neighbours.filter_map(|(vip, other)| {
        let is_preferred =
            |peer: &&Peer| world.nodes.get(&peer.node).is_some_and(|node| vip.prefer.as_ref() == Some(&node.name));
        Some(&other.peers.iter().find(is_preferred).or(other.peers.first())?.node)
    });
    let homes: Vec<_> = homes.collect();
    let load = |peer: &Peer| homes.iter().filter(|home| ***home == peer.node).count();
    let lightest = roster.peers.iter().enumerate().min_by_key(|(_, peer)| load(peer)).map_or(0, |(at, _)| at);
    roster.peers.rotate_left(lightest);
    fleet.vips.values().filter(|vip| vip.pool == definition.vip.pool).count() > 1
}

/// The rosters as they will be once `proposal` has gone out to `nodes`.
pub fn forecast(world: &World, proposal: &Revision, nodes: &[Node], now: Timestamp) -> BTreeMap<Name, Roster> {
    let mut rosters = (*world.rosters).clone();
    for name in proposal.fleet.vips.keys() {
        let Some(definition) = Definition::of(proposal, name, &world.seen.floating) else { continue };
        let pool: Vec<_> = nodes.iter().filter(|node| node.approved && definition.is_for(node)).collect();
        let mut roster =
            rosters.get(name).cloned().unwrap_or_else(|| new_roster(world, definition, &rosters, &pool, now));
        roster.peers.retain(|peer| pool.iter().any(|node| node.id == peer.node));
        if fill(world, definition, &mut roster, &pool) && !pool.iter().any(|node| definition.runs_on(node)) {
            spread(world, definition, &mut roster, &rosters);
        }
        for peer in &mut roster.peers {
            let moved = pool.iter().find(|node| node.id == peer.node).and_then(|node| source(definition, node));
            (peer.phase, peer.address) = (Phase::Active, moved.unwrap_or(peer.address));
        }
        (roster.revision, roster.switcher) = (proposal.number, None);
        rosters.insert(name.clone(), roster);
    }
    rosters
}

/// Names the node that has one of the VIP's addresses as its own.
pub fn own_address_among<'a>(mut nodes: impl Iterator<Item = &'a Node>, definition: Definition<'_>) -> Option<String> {
    let addresses = definition.vip.ips().collect::<Vec<_>>();
    nodes.find_map(|node| {
        let mut own = node.facts.iter().filter(|_| node.approved).flat_map(|facts| &facts.addresses);
        let own = own.find(|own| addresses.contains(&own.ip) && !node.virtual_addresses.contains(&own.ip))?;
        Some(format!("{} is the own address of {}", own.ip, node.name))
    })
}
