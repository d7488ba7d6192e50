//! Routes for planned work on nodes: drains, reboots and replacements.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use jiff::Timestamp;
use muster_shared::names::{Hostname, Name, NodeId};
use serde::{Deserialize, Serialize};

use super::commands::Removal;
use super::{Answer, Caller, Shared};
use crate::daemon::Daemon;
use crate::engine::{Engine, Refusal};
use crate::plan::claims::Survey;
use crate::plan::cloud::size;
use crate::plan::standing;
use crate::plan::upkeep::drain;
use crate::world::{DrainCause, Node, Now, RebootStep, World};

#[derive(Debug, Serialize, Deserialize)]
pub struct UpkeepView {
    pub id: NodeId,
    pub name: Hostname,
    /// Why it is drained, if it is.
    pub drained_for: Option<DrainCause>,
    pub drained_since: Option<Timestamp>,
    /// What the drain, or its end, waits for.
    pub draining: Option<String>,
    /// Traffic that the drain could not move away.
    pub drain_failures: Vec<String>,
    pub drain_notes: Vec<String>,
    /// What a reboot that is not over waits for. Likewise the last field, for a replacement.
    pub rebooting: Option<String>,
    /// Why its last reboot failed.
    pub reboot_failure: Option<String>,
    pub replacing: Option<String>,
    /// Why its successor cannot come.
    pub replacement_failure: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RebootRequest {
    pub node: Option<String>,
    pub pool: Option<Name>,
}

pub fn routes() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/v1/nodes/{name}/upkeep", get(upkeep))
        .route("/v1/nodes/{name}/drain", post(drain).delete(undrain))
        .route("/v1/nodes/{name}/replacement", post(replace).delete(keep))
        .route("/v1/reboots", post(reboot).delete(cancel_reboots))
}

fn view(world: &World, node: &Node, now: Now) -> UpkeepView {
    let progress = node.upkeep.drain.as_ref().map(|_| drain::progress(world, node, now));
    let lingering = || drain::lingers_on(world, node).map(|other| format!("{} has not taken it in", other.name));
    let wait = || match world.seen.upkeep_waits.get(&node.id) {
        Some(wait) => wait.clone(),
        None => standing::standing(world, node).reason,
    };
    let no_successor = node.upkeep.replacement.as_ref().filter(|_| !node.leaving).and_then(|_| {
        let rack = world.fleet()?.pools.get(&node.pool)?.rack.as_ref();
        let of_cloud = size::failure(world, &node.pool).map(|(name, why)| format!("{name}: {why}"));
        of_cloud.or_else(|| Survey::new(world).shortage(&node.pool, rack?))
    });
    let is_coming_back = node.upkeep.drain_cause() == Some(DrainCause::Reboot);
    UpkeepView {
        id: node.id.clone(),
        name: node.name.clone(),
        drained_for: node.upkeep.drain_cause(),
        drained_since: node.upkeep.drain.as_ref().map(|drain| drain.since),
        draining: progress.as_ref().map_or_else(lingering, |progress| progress.waiting_for.clone()),
        drain_failures: progress.iter().flat_map(|progress| progress.failures.clone()).collect(),
        drain_notes: progress.iter().flat_map(|progress| progress.notes.clone()).collect(),
        rebooting: (node.upkeep.reboot_step().is_some() || is_coming_back).then(wait),
        reboot_failure: match node.upkeep.reboot.as_ref().map(|reboot| &reboot.step) {
            Some(RebootStep::Failed(why)) => Some(why.clone()),
            _ => None,
        },
        replacing: node.upkeep.replacement.as_ref().filter(|_| no_successor.is_none()).map(|_| wait()),
        replacement_failure: no_successor,
    }
}

/// `null` once the node has left, which is how a replacement ends.
async fn upkeep(State(daemon): Shared, Path(name): Path<String>) -> Answer<Option<UpkeepView>> {
    let read = move |engine: &Engine, now| Some(view(&engine.world, engine.world.find_node(&name)?, now));
    Ok(Json(daemon.engine.read(read).await?))
}

async fn drain(State(daemon): Shared, Caller(author): Caller, Path(name): Path<String>) -> Answer<NodeId> {
    Ok(Json(daemon.engine.change(move |engine, now| engine.drain(&name, &author, now)).await??))
}

async fn undrain(State(daemon): Shared, Caller(author): Caller, Path(name): Path<String>) -> Answer<NodeId> {
    Ok(Json(daemon.engine.change(move |engine, now| engine.undrain(&name, &author, now)).await??))
}

async fn replace(
    State(daemon): Shared,
    Caller(author): Caller,
    Path(name): Path<String>,
    Query(removal): Query<Removal>,
) -> Answer<NodeId> {
    let begun = daemon.engine.change(move |engine, now| {
        engine.check_destroy(&name, removal.allow_destroy)?;
        engine.replace(&name, &author, now)
    });
    Ok(Json(begun.await??))
}

async fn keep(State(daemon): Shared, Caller(author): Caller, Path(name): Path<String>) -> Answer<NodeId> {
    Ok(Json(daemon.engine.change(move |engine, now| engine.cancel_replacement(&name, &author, now)).await??))
}

fn chosen(engine: &Engine, request: &RebootRequest) -> Result<Vec<NodeId>, Refusal> {
    match (&request.node, &request.pool) {
        (Some(typed), None) => Ok(vec![engine.node_named(typed)?.id.clone()]),
        (None, Some(pool)) => {
            let mut nodes: Vec<_> = engine
                .world
                .nodes
                .values()
                .filter(|node| node.pool == *pool && node.approved && !node.leaving)
                .collect();
            nodes.sort_by_key(|node| node.index);
            let ids = Some(nodes.iter().map(|node| node.id.clone()).collect()).filter(|_| !nodes.is_empty());
            ids.ok_or_else(|| Refusal::NotFound(format!("no node is in pool {pool}; `muster pools` lists the pools")))
        }
        _ => Err(Refusal::Conflict("name either a node or a pool".to_owned())),
    }
}

async fn reboot(
    State(daemon): Shared,
    Caller(author): Caller,
    Json(request): Json<RebootRequest>,
) -> Answer<Vec<NodeId>> {
    let queued = daemon.engine.change(move |engine, now| {
        let ids = chosen(engine, &request)?;
        engine.reboot(&ids, &author, now).map(|()| ids)
    });
    Ok(Json(queued.await??))
}

async fn cancel_reboots(
    State(daemon): Shared,
    Caller(author): Caller,
    Json(request): Json<RebootRequest>,
) -> Answer<Vec<NodeId>> {
    let cancelled = daemon
        .engine
        .change(move |engine, now| chosen(engine, &request).inspect(|ids| engine.cancel_reboots(ids, &author, now)));
    Ok(Json(cancelled.await??))
}
