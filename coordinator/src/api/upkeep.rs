//! Routes for planned work on nodes: drains, reboots and replacements.

use axum::Json;
use axum::extract::{Path, Query, State};
use jiff::Timestamp;
use muster_shared::names::{Hostname, Name, NodeId};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller, Failure, Role, Route, Shared};
use crate::engine::{Engine, Refusal};
use crate::plan::claims::Survey;
use crate::plan::cloud::size;
use crate::plan::standing;
use crate::plan::upkeep::drain;
use crate::world::{DrainCause, Moment, Node, Now, RebootStep, World};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "MaintenanceView")]
pub struct UpkeepView {
    pub id: NodeId,
    pub name: Hostname,
    /// Why it is drained, if it is.
    pub drained_for: Option<DrainCause>,
    #[schemars(with = "Option<Moment>")]
    pub drained_at: Option<Timestamp>,
    /// What the drain, or its end, waits for.
    pub draining: Option<String>,
    /// Traffic that the drain could not move away.
    pub drain_failures: Vec<String>,
    pub drain_notes: Vec<String>,
    /// What a reboot that is not over waits for.
    pub rebooting: Option<String>,
    /// Why its last reboot failed.
    pub reboot_failure: Option<String>,
    /// What a replacement that is not over waits for.
    pub replacing: Option<String>,
    /// Why its successor cannot come.
    pub replacement_failure: Option<String>,
}

/// It names either a node or a pool.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RebootRequest {
    pub node: Option<String>,
    pub pool: Option<Name>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReplaceQuery {
    /// Allow its machine to be deleted, if it is a cloud's.
    #[serde(default)]
    allow_destroy: bool,
}

/// The node that the work is on. Its name may pass to a successor, so the work is followed by this.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "NodeReference")]
pub struct Subject {
    pub id: NodeId,
}

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/nodes/{name}/maintenance", Role::Read, "get_maintenance", "Follows work on a node", upkeep),
        Route::post("/v1/nodes/{name}/drain", Role::Admin, "drain_node", "Moves traffic away from a node", drain),
        Route::post("/v1/nodes/{name}/undrain", Role::Admin, "undrain_node", "Ends a drain", undrain),
        Route::post("/v1/nodes/{name}/replace", Role::Admin, "replace_node", "Brings up a successor", replace),
        Route::post("/v1/nodes/{name}/cancel-replace", Role::Admin, "cancel_replace", "Keeps a node after all", keep),
        Route::post("/v1/reboot", Role::Admin, "reboot", "Reboots a node, or those of a pool in turn", reboot),
        Route::post("/v1/cancel-reboot", Role::Admin, "cancel_reboot", "Calls off reboots", cancel_reboots),
    ]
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
        drained_at: node.upkeep.drain.as_ref().map(|drain| drain.since),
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

async fn drain(State(daemon): Shared, Caller { author, .. }: Caller, Path(name): Path<String>) -> Answer<Subject> {
    Ok(Json(Subject { id: daemon.engine.change(move |engine, now| engine.drain(&name, &author, now)).await?? }))
}

async fn undrain(State(daemon): Shared, Caller { author, .. }: Caller, Path(name): Path<String>) -> Answer<Subject> {
    Ok(Json(Subject { id: daemon.engine.change(move |engine, now| engine.undrain(&name, &author, now)).await?? }))
}

async fn replace(
    State(daemon): Shared,
    Caller { author, .. }: Caller,
    Path(name): Path<String>,
    Query(query): Query<ReplaceQuery>,
) -> Answer<Subject> {
    let begun = daemon.engine.change(move |engine, now| {
        engine.check_destroy(&name, query.allow_destroy)?;
        engine.replace(&name, &author, now)
    });
    Ok(Json(Subject { id: begun.await?? }))
}

async fn keep(State(daemon): Shared, Caller { author, .. }: Caller, Path(name): Path<String>) -> Answer<Subject> {
    Ok(Json(Subject {
        id: daemon.engine.change(move |engine, now| engine.cancel_replacement(&name, &author, now)).await??,
    }))
}

fn chosen(engine: &Engine, request: &RebootRequest) -> Result<Vec<NodeId>, Failure> {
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
            let empty = || Refusal::NotFound(format!("no node is in pool {pool}; `muster pools` lists the pools"));
            Ok(ids.ok_or_else(empty)?)
        }
        _ => Err(Failure::bad_request("name either a node or a pool")),
    }
}

async fn reboot(
    State(daemon): Shared,
    Caller { author, .. }: Caller,
    Json(request): Json<RebootRequest>,
) -> Answer<Vec<Subject>> {
    let queued = daemon.engine.change(move |engine, now| {
        let ids = chosen(engine, &request)?;
        engine.reboot(&ids, &author, now)?;
        Ok::<_, Failure>(ids)
    });
    Ok(Json(queued.await??.into_iter().map(|id| Subject { id }).collect()))
}

async fn cancel_reboots(
    State(daemon): Shared,
    Caller { author, .. }: Caller,
    Json(request): Json<RebootRequest>,
) -> Answer<Vec<Subject>> {
    let cancelled = daemon
        .engine
        .change(move |engine, now| chosen(engine, &request).inspect(|ids| engine.cancel_reboots(ids, &author, now)));
    Ok(Json(cancelled.await??.into_iter().map(|id| Subject { id }).collect()))
}
