//! Routes that show the fleet as a whole.

use axum::Json;
use axum::extract::State;

use super::views::{CoordinatorView, MemberView, PoolView, StatusView};
use super::{Answer, Role, Route, Shared, show};
use crate::cluster::Member;
use crate::world::World;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/status", Role::Read, "get_status", "Gives the fleet at a glance, and its problems", status),
        Route::get("/v1/pools", Role::Read, "list_pools", "Lists the pools, with their machines", pools),
    ]
}

pub(super) async fn status(State(daemon): Shared) -> Answer<StatusView> {
    let coordinator = CoordinatorView {
        commit: daemon.stamp.commit.clone(),
        version: daemon.stamp.version.clone(),
        addresses: daemon.addresses.clone(),
    };
    let members = daemon.cluster.as_ref().map_or_else(Vec::new, |cluster| cluster.members());
    let status = daemon.engine.read(|engine, _| StatusView {
        coordinators: coordinators(&engine.world, members),
        ..show::status(engine, coordinator)
    });
    let mut status = status.await?;
    status.problems.extend(daemon.cluster.iter().flat_map(|cluster| cluster.problems()));
    Ok(Json(status))
}

async fn pools(State(daemon): Shared) -> Answer<Vec<PoolView>> {
    Ok(Json(daemon.engine.read(|engine, _| show::pools(&engine.world)).await?))
}

/// `members` has the leader first.
fn coordinators(world: &World, members: Vec<Member>) -> Vec<MemberView> {
    let view = |(place, Member { name, commit, version, addresses, .. })| {
        let (leader, links) = (place == 0, world.seen.presence.values());
        let nodes = links.filter(|link| link.coordinator.as_ref().map_or(leader, |other| **other == *name)).count();
        MemberView { name, leader, commit, version, addresses, nodes }
    };
    let mut views: Vec<_> = members.into_iter().enumerate().map(view).collect();
    views.sort_by(|a, b| a.name.cmp(&b.name));
    views
}
