//! What the API says of the coordinators that share a fleet.

use muster_shared::names::{Commit, Endpoint};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cluster::Member;
use crate::world::World;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MemberView {
    pub name: String,
    pub leader: bool,
    pub commit: Commit,
    pub version: String,
    pub addresses: Vec<Endpoint>,
    /// Those whose link it has.
    pub nodes: usize,
}

/// `members` has the leader first.
pub fn list(world: &World, members: Vec<Member>) -> Vec<MemberView> {
    let view = |(place, Member { name, commit, version, addresses, .. })| {
        let (leader, links) = (place == 0, world.seen.presence.values());
        let nodes = links.filter(|link| link.coordinator.as_ref().map_or(leader, |other| **other == *name)).count();
        MemberView { name, leader, commit, version, addresses, nodes }
    };
    let mut views: Vec<_> = members.into_iter().enumerate().map(view).collect();
    views.sort_by(|a, b| a.name.cmp(&b.name));
    views
}
