//! What must be so before a node gives up a generated VIP that the fleet goes on having.

use muster_shared::report::VrrpState;

use super::Definition;
use super::selection::{holds, reported};
use crate::plan::wait::Wait;
use crate::world::{Node, Phase, Revision, World};

/// Why the node must go on holding a VIP that `revision` has for other nodes: none of those runs it yet.
pub fn missing_heir(world: &World, node: &Node, revision: &Revision) -> Option<Wait> {
    world.rosters.iter().find_map(|(name, roster)| {
        let in_force = Definition::in_force(world, name, roster).filter(|vip| holds(world, *vip, &node.id))?;
        let next =
            Definition::of(revision, name, &world.seen.floating).filter(|next| node.leaving || !next.is_for(node))?;
        revision.fleet.pools.get(&next.vip.pool).filter(|pool| pool.size() != Some(0))?;
        let mut heirs = roster
            .peers
            .iter()
            .filter_map(|peer| world.nodes.get(&peer.node))
            .filter(|heir| !heir.leaving && next.is_for(heir));
        let runs = |heir: &Node| {
            reported(world, in_force, &heir.id)
                .is_some_and(|vrrp| matches!(vrrp.state, VrrpState::Backup | VrrpState::Master))
        };
        (!heirs.any(runs)).then(|| Wait::NoBackup { node: node.name.clone(), vip: name.to_string() })
    })
}

/// Why a node must not be moved to its goal yet.
pub fn hindrance(world: &World, node: &Node) -> Option<Wait> {
    let goal = world.revisions.get(&world.goal_of(node)).filter(|_| !node.virtual_addresses.is_empty())?;
    // The goal may end its hand-written config, so the generated one has to be ready to follow on.
    let mut coming = goal.fleet.vips.keys().filter_map(|name| Definition::of(goal, name, &world.seen.floating));
    let unready = coming.find(|vip| {
        let peer = world.rosters.get(vip.name).and_then(|roster| roster.peer(&node.id));
        let is_new = Definition::on(world, node.revision, vip.name, node).is_none();
        is_new && vip.is_for(node) && vip.runs_on(node) && peer.is_none_or(|peer| peer.phase != Phase::Active)
    });
    let activity = |vip: Definition<'_>| {
        world
            .seen
            .peer_waits
            .get(&node.id)
            .cloned()
            .unwrap_or_else(|| format!("it runs the address of VIP {}, and is not among its peers", vip.name))
    };
    unready
        .map(|vip| Wait::Node { node: node.name.clone(), activity: activity(vip) })
        .or_else(|| missing_heir(world, node, goal))
}
