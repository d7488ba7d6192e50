//! What the API adds where several coordinators share the fleet.

use muster_shared::blob::Blob;
use muster_shared::names::{Commit, Endpoint};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Failure;
use crate::cluster::Member;
use crate::daemon::Daemon;
use crate::engine::{Proposal, Refusal};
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

/// So that the loss of one coordinator loses no blob of the fleet.
pub(super) async fn replicate(daemon: &Daemon, blobs: Vec<Blob>) -> Result<(), Failure> {
    let Some(cluster) = &daemon.cluster else { return Ok(()) };
    cluster.replicate(blobs).await.map_err(|error| Refusal::Conflict(format!("{error:#}")).into())
}

pub(super) async fn replicate_for(daemon: &Daemon, proposal: &Proposal) -> Result<(), Failure> {
    let (Some(_), Proposal::Fleet(fleet)) = (&daemon.cluster, proposal) else { return Ok(()) };
    let (files, commit) = (fleet.blobs().collect(), fleet.commit.clone());
    replicate(daemon, daemon.engine.read(move |engine, _| engine.new_blobs(files, commit.as_ref())).await?).await
}
