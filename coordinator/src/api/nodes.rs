//! Routes that show nodes, and that let them in or out.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::response::NoContent;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::views::{NodeDetail, NodeView};
use super::{Answer, Caller, Done, Role, Route, Shared, show};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RemovalQuery {
    /// Leave its files, hostname and keepalived as they are.
    #[serde(default)]
    keep_files: bool,
    /// Allow its machine to be deleted, if it is a cloud's.
    #[serde(default)]
    allow_destroy: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "NodeRemoval")]
pub struct Removal {
    /// Whether the node is out already. A cloud's is drained first.
    pub removed: bool,
}

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/nodes", Role::Read, "list_nodes", "Lists the nodes", list),
        Route::get("/v1/nodes/{name}", Role::Read, "get_node", "Gives all that is known of a node", detail),
        Route::delete("/v1/nodes/{name}", Role::Admin, "remove_node", "Shuts a node out", remove),
        Route::post("/v1/nodes/{name}/approve", Role::Admin, "approve_node", "Lets in a node that waits", approve),
        Route::delete("/v1/machines/{address}", Role::Admin, "forget_machine", "Gives up cleaning a machine", forget),
    ]
}

async fn list(State(daemon): Shared) -> Answer<Vec<NodeView>> {
    Ok(Json(daemon.engine.read(|engine, _| show::nodes(&engine.world)).await?))
}

async fn detail(State(daemon): Shared, Path(name): Path<String>) -> Answer<NodeDetail> {
    let detail = daemon
        .engine
        .read(move |engine, _| engine.node_named(&name).map(|node| show::node_detail(&engine.world, node)));
    let mut detail = detail.await??;
    let own = daemon.cluster.as_ref().filter(|_| detail.node.online).map(|cluster| cluster.me.name.clone());
    detail.coordinator = detail.coordinator.or(own);
    Ok(Json(detail))
}

async fn approve(State(daemon): Shared, Caller { author, .. }: Caller, Path(name): Path<String>) -> Done {
    daemon.engine.change(move |engine, now| engine.approve(&name, &author, now)).await??;
    Ok(NoContent)
}

async fn remove(
    State(daemon): Shared,
    Caller { author, .. }: Caller,
    Path(name): Path<String>,
    Query(query): Query<RemovalQuery>,
) -> Answer<Removal> {
    let removed = daemon.engine.change(move |engine, now| {
        engine.check_destroy(&name, query.allow_destroy)?;
        engine.remove(&name, query.keep_files, &author, now).map(|()| engine.world.find_node(&name).is_none())
    });
    Ok(Json(Removal { removed: removed.await?? }))
}

async fn forget(State(daemon): Shared, Caller { author, .. }: Caller, Path(address): Path<String>) -> Done {
    daemon.engine.change(move |engine, now| engine.abandon(&address, &author, now)).await??;
    Ok(NoContent)
}
