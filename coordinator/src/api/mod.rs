//! The HTTP API, which is all that the command line speaks.

mod backup;
pub mod callers;
pub mod clouds;
mod commands;
pub mod coordinators;
mod doctor;
pub mod exports;
pub mod identity;
mod queries;
pub mod secrets;
mod show;
pub mod tasks;
pub mod upkeep;
mod uploads;
pub mod views;
pub mod vips;

use std::sync::Arc;

use axum::extract::{ConnectInfo, DefaultBodyLimit, FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use muster_shared::text;

use self::callers::{Callers, LocalUser, User};
use crate::daemon::{Daemon, Unavailable};
use crate::engine::Refusal;
use crate::world::Author;

/// Names the person behind `sudo`. It is believed only from root, who could name anybody anyway.
pub const SUDO_USER_HEADER: &str = "muster-sudo-user";
/// Carries the command line's [`SCHEMA`].
pub const SCHEMA_HEADER: &str = "muster-schema";
/// Raise it when a request gains a field that an older coordinator must not pass over, such as a key of the fleet file.
pub const SCHEMA: u32 = 1;
/// The largest JSON request. Blobs are streamed, and have a limit of their own.
pub const MAX_REQUEST: usize = 256 << 20;

type Shared = State<Arc<Daemon>>;
type Answer<T> = Result<Json<T>, Failure>;

pub async fn serve(listener: Callers, daemon: Arc<Daemon>) -> anyhow::Result<()> {
    let router = Router::new()
        .route("/v1/status", get(queries::status))
        .route("/v1/nodes", get(queries::nodes))
        .route("/v1/nodes/{name}", get(queries::node).delete(commands::remove))
        .route("/v1/nodes/{name}/approve", post(commands::approve))
        .route("/v1/machines/{address}", delete(commands::abandon))
        .route("/v1/pools", get(queries::pools))
        .route("/v1/vips", get(queries::vips))
        .route("/v1/events", get(queries::events))
        .route("/v1/revisions", get(queries::history))
        .route("/v1/revisions/{number}/progress", get(queries::progress))
        .route("/v1/plan", post(commands::plan))
        .route("/v1/apply", post(commands::apply))
        .route("/v1/rollout", get(queries::rollout))
        .route("/v1/rollout/{action}", post(commands::steer))
        .route("/v1/join-tokens", get(queries::tokens).post(commands::create_token))
        .route("/v1/join-tokens/{id}", delete(commands::revoke_token))
        .route("/v1/releases", get(queries::releases).post(uploads::release))
        .route("/v1/missing-blobs", post(uploads::missing))
        .route("/v1/blobs/{hash}", put(uploads::blob))
        .route("/v1/backup", post(backup::take))
        .route("/v1/doctor", get(doctor::examine))
        .merge(exports::routes())
        .merge(identity::routes())
        .merge(secrets::routes())
        .merge(tasks::routes())
        .merge(upkeep::routes())
        .fallback(async || {
            Failure(StatusCode::NOT_FOUND, "this coordinator has no such route; is it an older build?".into())
        })
        .layer(DefaultBodyLimit::max(MAX_REQUEST))
        .with_state(daemon);
    Ok(axum::serve(listener, router.into_make_service_with_connect_info::<LocalUser>()).await?)
}

struct Failure(StatusCode, String);

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(views::ErrorView { error: self.1 })).into_response()
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotFound(why) => Self(StatusCode::NOT_FOUND, why),
            Refusal::Conflict(why) => Self(StatusCode::CONFLICT, why),
        }
    }
}

impl From<Unavailable> for Failure {
    fn from(why: Unavailable) -> Self {
        let is_stopping = matches!(why, Unavailable::Stopping);
        Self(
            if is_stopping { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::INSUFFICIENT_STORAGE },
            why.to_string(),
        )
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }
}

/// Whom the audit trail names.
struct Caller(Author);

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let Some(ConnectInfo(LocalUser(Some(User { name, is_root })))) = parts.extensions.get().cloned() else {
            return Err(Failure(StatusCode::FORBIDDEN, "the coordinator cannot tell who is calling".into()));
        };
        let schema = parts.headers.get(SCHEMA_HEADER).and_then(|number| number.to_str().ok()?.parse::<u32>().ok());
        if schema.is_some_and(|schema| schema > SCHEMA) {
            let why = "this command is newer than the coordinator that leads, which would miss some of its settings; \
                       upgrade every coordinator, or use the older command";
            return Err(Failure(StatusCode::BAD_REQUEST, why.into()));
        }
        let behind_sudo = parts.headers.get(SUDO_USER_HEADER).and_then(|name| name.to_str().ok()).filter(|_| is_root);
        Ok(Self(behind_sudo.map_or(name, |name| format!("{} (sudo)", text::clip(&text::one_line(name), 64)))))
    }
}
