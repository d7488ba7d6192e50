//! Routes that follow and steer the rollouts of revisions.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::response::NoContent;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::views::{Progress, RolloutView};
use super::{Answer, Caller, Done, LONG_POLL, Role, Route, Shared, show};
use crate::engine::{Engine, Refusal};

/// See [`progress`].
const PAUSE_FOR_A_NODE: Duration = Duration::from_micros(100);

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/revisions", Role::Read, "list_revisions", "Lists the revisions that are kept", history),
        Route::get("/v1/revisions/{number}/progress", Role::Read, "get_progress", "Follows a revision", progress),
        Route::get("/v1/rollout", Role::Read, "get_rollout", "Gives the latest revision's rollout, if any", rollout),
        Route::post("/v1/rollout/pause", Role::Admin, "pause_rollout", "Begins no further wave", pause),
        Route::post("/v1/rollout/resume", Role::Admin, "resume_rollout", "Goes on, or tries again", resume),
        Route::post("/v1/rollout/abort", Role::Admin, "abort_rollout", "Stops it, and takes its nodes back", abort),
        Route::post("/v1/freeze", Role::Admin, "freeze", "Lets no wave begin, and no machine come or go", freeze),
        Route::post("/v1/thaw", Role::Admin, "thaw", "Ends a freeze", thaw),
    ]
}

async fn history(State(daemon): Shared) -> Answer<Vec<RolloutView>> {
    let history = daemon.engine.read(|engine, _| {
        engine.world.revisions.values().filter_map(|revision| show::rollout(engine, revision)).collect()
    });
    Ok(Json(history.await?))
}

async fn rollout(State(daemon): Shared) -> Answer<Option<RolloutView>> {
    Ok(Json(daemon.engine.read(|engine, _| show::rollout(engine, engine.world.latest()?.0)).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ProgressQuery {
    /// Wait up to 20 s for another `version` than this.
    after: Option<u64>,
    /// Name every node that needs attention.
    #[serde(default)]
    all: bool,
}

async fn progress(
    State(daemon): Shared,
    Path(number): Path<u64>,
    Query(query): Query<ProgressQuery>,
) -> Answer<Progress> {
    let mut versions = daemon.engine.version();
    let asked = Instant::now();
    let _ = timeout_at(asked + LONG_POLL, versions.wait_for(|version| Some(*version) != query.after)).await;
    // An answer takes a look at every node. So a large fleet's comes when the rollout ends, or else after a pause.
    let look = move |engine: &Engine, _| {
        let is_open = engine.world.rollouts.get(&number).is_some_and(|rollout| rollout.state.is_open());
        (is_open, PAUSE_FOR_A_NODE * engine.world.nodes.len() as u32)
    };
    let (was_open, pause) = daemon.engine.read(look).await?;
    while query.after.is_some() && (!was_open || daemon.engine.read(look).await?.0) {
        if Instant::now() >= asked + pause || !matches!(timeout_at(asked + pause, versions.changed()).await, Ok(Ok(())))
        {
            break;
        }
    }
    let progress = daemon.engine.read(move |engine, _| {
        let version = *versions.borrow();
        show::progress(engine, engine.world.revisions.get(&number)?, version, query.all)
    });
    Ok(Json(progress.await?.ok_or_else(|| Refusal::NotFound(format!("there is no revision {number}")))?))
}

async fn pause(State(daemon): Shared, Caller { author, .. }: Caller) -> Done {
    daemon.engine.change(move |engine, now| engine.pause(&author, now)).await??;
    Ok(NoContent)
}

async fn resume(State(daemon): Shared, Caller { author, .. }: Caller) -> Done {
    daemon.engine.change(move |engine, now| engine.resume(&author, now)).await??;
    Ok(NoContent)
}

async fn abort(State(daemon): Shared, Caller { author, .. }: Caller) -> Done {
    daemon.engine.change(move |engine, now| engine.abort(&author, now)).await??;
    Ok(NoContent)
}

async fn freeze(State(daemon): Shared, Caller { author, .. }: Caller) -> Done {
    daemon.engine.change(move |engine, now| engine.set_frozen(true, &author, now)).await?;
    Ok(NoContent)
}

async fn thaw(State(daemon): Shared, Caller { author, .. }: Caller) -> Done {
    daemon.engine.change(move |engine, now| engine.set_frozen(false, &author, now)).await?;
    Ok(NoContent)
}
