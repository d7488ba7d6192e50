//! What must wait while the records may be older than the fleet.

mod remarks;

pub use self::remarks::{WRONG_DIRECTORY, mistaken_start, plan_notes, problems, standing, warnings};
use super::upkeep::drain;
use super::wait::Wait;
use crate::world::{Node, World};

/// Why no wave may begin.
pub fn wait(world: &World) -> Option<Wait> {
    if world.recovery.standstill.is_some() {
        return Some(Wait::Restored);
    }
    // A node may have a floating IP that was made since the backup, and must not be given a state that lacks it.
    let (vip, _) = world.floating_ips.iter().find(|(_, record)| record.source.is_some() && record.ip.is_none())?;
    let (id, _) = world.withheld.iter().find(|(_, withheld)| world.is_taken_on(withheld))?;
    let activity = format!("it is ahead, and waits for the floating IP of VIP {vip}");
    Some(Wait::Node { node: world.nodes.get(id)?.name.clone(), activity }).filter(|_| world.transit.wave.is_none())
}

/// Why traffic cannot be kept from a node: it, or a balancer before it, is sent no state.
pub fn undrainable(world: &World, node: &Node) -> Option<String> {
    let is_deaf = |other: &Node| world.withheld.contains_key(&other.id) && world.seen.presence.contains_key(&other.id);
    let balancers = if world.withheld.is_empty() { Vec::new() } else { drain::routes_to(world, node) };
    let balancers = balancers.into_iter().map(|route| route.balancer).filter(|balancer| !balancer.leaving);
    let deaf = Some(node).filter(|node| !node.leaving).into_iter().chain(balancers).find(|other| is_deaf(other))?;
    Some(format!("{} is ahead of the backup, and hears of no drain until an apply has taken it on", deaf.name))
}

/// Why a node must not begin to leave yet. The last balancer that was ahead may still be sending to it, by a state that
/// no record shows.
pub fn keeps_from_leaving(world: &World, node: &Node) -> Option<String> {
    let wave = world.transit.wave.as_ref().filter(|_| world.recovery.since.is_some() && node.upkeep.drain.is_none());
    let is_changing = |other: &&Node| {
        let presence = world.seen.presence.get(&other.id);
        !other.virtual_addresses.is_empty() && presence.is_some_and(|presence| presence.verdict().is_none())
    };
    let changing = || wave?.members.keys().filter_map(|id| world.nodes.get(id)).find(is_changing);
    undrainable(world, node).or_else(|| changing().map(|other| format!("{} is taking its new state", other.name)))
}
