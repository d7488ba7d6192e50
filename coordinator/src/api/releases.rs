//! Routes for the agent binaries that the coordinator has.

use anyhow::Context;
use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use muster_shared::stamp::Stamp;
use tokio::task::block_in_place;

use super::blobs::CANNOT_STORE;
use super::views::ReleaseView;
use super::{Answer, Caller, Failure, Role, Route, Shared, preflight};
use crate::world::{AgentBinary, World};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/releases", Role::Read, "list_releases", "Lists the agent binaries", list),
        Route::post("/v1/releases", Role::Admin, "add_release", "Registers an agent binary", add),
    ]
}

async fn list(State(daemon): Shared) -> Answer<Vec<ReleaseView>> {
    let releases = daemon
        .engine
        .read(|engine, _| engine.world.releases.values().map(|release| view(&engine.world, release)).collect());
    let mut releases: Vec<ReleaseView> = releases.await?;
    releases.sort_by_key(|release| release.added_at);
    Ok(Json(releases))
}

async fn add(State(daemon): Shared, Caller { author, .. }: Caller, binary: Bytes) -> Answer<ReleaseView> {
    let stamp = Stamp::of_agent(&binary).map_err(Failure::bad_request)?;
    let blob = block_in_place(|| daemon.blobs.put(&binary)).context(CANNOT_STORE)?;
    preflight::replicate(&daemon, vec![blob]).await?;
    let added = daemon.engine.change(move |engine, now| {
        engine.add_release(stamp, blob, &author, now);
        let release = engine.world.releases.values().find(|release| release.blob == blob);
        release.map(|release| view(&engine.world, release))
    });
    Ok(Json(added.await?.context("the release was let go of at once")?))
}

fn view(world: &World, AgentBinary { stamp, blob, added_at, failed }: &AgentBinary) -> ReleaseView {
    ReleaseView {
        commit: stamp.commit.clone(),
        version: stamp.version.clone(),
        arch: stamp.arch.clone(),
        hash: blob.hash,
        size_bytes: blob.size,
        added_at: *added_at,
        wanted: world.goal().is_some_and(|(goal, _)| goal.agent.binaries.get(&stamp.arch) == Some(blob)),
        nodes: world
            .nodes
            .values()
            .filter(|node| node.build.as_ref().is_some_and(|build| build.binary == blob.hash))
            .count(),
        failure: failed.clone(),
    }
}
