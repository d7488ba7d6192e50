//! The one route that needs no token, and that each coordinator answers by itself.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Answer, Route};
use crate::daemon::Site;

#[derive(Serialize, JsonSchema)]
struct Health {
    /// Whether this coordinator leads the fleet.
    leader: bool,
}

pub(super) fn routes() -> Vec<Route<Arc<Site>>> {
    vec![Route::get("/healthz", None, "get_health", "Says whether this coordinator is up", health)]
}

async fn health(State(site): State<Arc<Site>>) -> Answer<Health> {
    let leader = site.running.borrow().is_some();
    Ok(Json(Health { leader }))
}
