//! A node's recent load.

use axum::Json;
use axum::extract::{Path, State};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Answer, Role, Route, Shared};
use crate::engine::{Engine, Refusal};
use crate::world::Now;

/// The highest values of one minute.
#[derive(Debug, Serialize, JsonSchema)]
pub struct LoadView {
    /// When the minute began.
    #[schemars(with = "crate::world::Moment")]
    pub at: Timestamp,
    /// The kernel's average over one minute.
    pub load: f32,
    pub memory_used_percent: Option<u8>,
}

pub(super) fn routes() -> Vec<Route> {
    let summary = "Gives a node's load in each minute of the last hour that had a sample, oldest first";
    vec![Route::get("/v1/nodes/{name}/load", Role::Read, "get_node_load", summary, load)]
}

async fn load(State(daemon): Shared, Path(name): Path<String>) -> Answer<Vec<LoadView>> {
    Ok(Json(daemon.engine.read(move |engine, now| minutes(engine, &name, now)).await??))
}

fn minutes(engine: &Engine, name: &str, now: Now) -> Result<Vec<LoadView>, Refusal> {
    let recent = engine.world.seen.load.get(&engine.node_named(name)?.id);
    let views = recent.into_iter().flat_map(|recent| recent.minutes(now.up)).map(|minute| LoadView {
        at: now.wall.checked_sub(minute.age).unwrap_or(now.wall),
        load: (minute.load * 100.0).round() / 100.0,
        memory_used_percent: minute.memory_used_percent,
    });
    Ok(views.collect())
}
