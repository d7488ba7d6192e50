//! `/healthz`: whether this coordinator can do its part. Anybody may ask, so the answer says nothing of the fleet.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::openapi::{Operation, Output};
use super::{Failure, Route};
use crate::cluster::Roster;
use crate::daemon::Site;

/// An engine that takes longer over one look is stuck, or hopelessly behind.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, JsonSchema)]
struct Health {
    /// Anything but `ok` comes with HTTP 503.
    status: HealthStatus,
    /// Whether this coordinator leads the fleet.
    leader: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum HealthStatus {
    Ok,
    StoreFailing,
    NoLeader,
    Stuck,
}

impl Output for (StatusCode, Json<Health>) {
    fn describe(operation: &mut Operation) {
        <Json<Health> as Output>::describe(operation);
    }
}

pub(super) fn routes() -> Vec<Route<Arc<Site>>> {
    vec![Route::get("/healthz", None, "get_health", "Says whether this coordinator can do its part", health)]
}

async fn health(State(site): State<Arc<Site>>) -> Result<(StatusCode, Json<Health>), Failure> {
    let engine = site.running.borrow().clone();
    let roster = site.cluster.as_ref().map(|cluster| (cluster.roster().borrow().clone(), &cluster.me.id));
    let status = match (&engine, roster) {
        (_, Some((Roster { trouble: Some(_), .. } | Roster { keys: None, .. }, _))) => HealthStatus::StoreFailing,
        (Some(engine), _) => {
            let look = engine.read(|engine, _| engine.world.seen.store_trouble.is_some());
            match tokio::time::timeout(PATIENCE, look).await {
                Ok(Ok(false)) => HealthStatus::Ok,
                Ok(Ok(true)) => HealthStatus::StoreFailing,
                Ok(Err(_)) => HealthStatus::NoLeader,
                Err(_) => HealthStatus::Stuck,
            }
        }
        // What holds the lease may be a command, such as a restore, and not a member.
        (None, Some((Roster { leader: Some(leader), members, .. }, own)))
            if leader.id != *own && members.iter().any(|member| member.id == leader.id) =>
        {
            HealthStatus::Ok
        }
        (None, _) => HealthStatus::NoLeader,
    };
    let code = if status == HealthStatus::Ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    Ok((code, Json(Health { status, leader: engine.is_some() })))
}
