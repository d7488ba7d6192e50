//! The HTTP API, which is all that the command line and the dashboard speak.
//!
//! The leader answers it, on connections that `callers` hands over: from a Unix socket, or from `front`, the port
//! that `--http` opens. Each subject lists its routes; the router and the OpenAPI document are made from [`table`].

mod access;
mod allowance;
pub mod api_tokens;
mod backup;
mod blobs;
pub mod ca;
pub mod callers;
pub mod clouds;
pub mod discovery;
mod doctor;
mod events;
pub mod exports;
mod failure;
pub mod front;
mod health;
pub mod identity;
mod join_tokens;
mod load;
mod metrics;
pub mod nodes;
pub mod openapi;
pub mod plans;
mod preflight;
mod releases;
mod rollouts;
mod route;
pub mod secrets;
mod show;
mod status;
mod stream;
pub mod tasks;
pub mod upkeep;
pub mod views;
pub mod vips;
pub mod webhooks;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::NoContent;
use axum::{Json, Router, middleware};

use self::access::Caller;
pub use self::allowance::Allowance;
use self::callers::{Callers, Peer};
use self::failure::Failure;
use self::route::Route;
pub use self::stream::Lookouts;
use crate::daemon::Daemon;
use crate::world::Role;

/// Names the person behind `sudo`. It is believed only from root, who could name anybody anyway.
pub const SUDO_USER_HEADER: &str = "muster-sudo-user";
/// Carries the command line's [`SCHEMA`].
pub const SCHEMA_HEADER: &str = "muster-schema";
/// Raise it when a request gains a field that an older coordinator must not pass over, such as a key of the fleet file.
pub const SCHEMA: u32 = 1;
/// The largest JSON request. Blobs are streamed, and have a limit of their own.
pub const MAX_REQUEST: usize = 256 << 20;
/// How long a request that waits for news is held.
const LONG_POLL: Duration = Duration::from_secs(20);

type Shared = State<Arc<Daemon>>;
type Answer<T> = Result<Json<T>, Failure>;
type Done = Result<NoContent, Failure>;

fn table() -> Vec<Route> {
    let subjects = [
        access::routes(),
        api_tokens::routes(),
        backup::routes(),
        blobs::routes(),
        ca::routes(),
        discovery::routes(),
        doctor::routes(),
        events::routes(),
        exports::routes(),
        join_tokens::routes(),
        load::routes(),
        metrics::routes(),
        nodes::routes(),
        openapi::routes(),
        plans::routes(),
        releases::routes(),
        rollouts::routes(),
        secrets::routes(),
        status::routes(),
        stream::routes(),
        tasks::routes(),
        upkeep::routes(),
        vips::routes(),
        webhooks::routes(),
    ];
    subjects.into_iter().flatten().collect()
}

pub async fn serve(callers: Callers, daemon: Arc<Daemon>) -> anyhow::Result<()> {
    let guarded = |router: Router<Arc<Daemon>>, Route { about, handler }: Route| {
        let guard = middleware::from_fn_with_state((daemon.clone(), about.role.unwrap_or(Role::Admin)), access::guard);
        router.route(about.path, handler.route_layer(guard))
    };
    let router = table().into_iter().fold(Router::new(), guarded);
    let router = router
        .fallback(async || {
            Failure(StatusCode::NOT_FOUND, "this coordinator has no such route; is it an older build?".into())
        })
        .layer(DefaultBodyLimit::max(MAX_REQUEST))
        .layer(middleware::map_response(failure::as_json))
        .with_state(daemon);
    Ok(axum::serve(callers, router.into_make_service_with_connect_info::<Peer>()).await?)
}
