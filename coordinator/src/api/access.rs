//! Who is calling, and whether they may. Every route of the table runs behind [`guard`].

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, HttpBody};
use axum::extract::{ConnectInfo, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use muster_shared::blob::Hash;
use muster_shared::text;
use schemars::JsonSchema;
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::callers::{Peer, User};
use super::{Answer, Failure, Role, Route, SCHEMA, SCHEMA_HEADER, SUDO_USER_HEADER};
use crate::daemon::Daemon;
use crate::store::vault::Vault;
use crate::world::{ApiSecret, Author};

/// However busy the engine is, an open request costs it a look at its token only this often.
const RECHECK_PAUSE: Duration = Duration::from_millis(100);
/// A token may expire while nothing else happens.
const RECHECK_WHEN_IDLE: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, JsonSchema)]
pub struct Caller {
    /// Whom the audit trail names: a user of the socket, or `token:NAME`.
    #[serde(rename = "name")]
    pub author: Author,
    pub role: Role,
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        parts.extensions.get().cloned().ok_or_else(unknown)
    }
}

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get("/v1/caller", Role::Read, "get_caller", "Says who is calling, and in which role", show)]
}

async fn show(caller: Caller) -> Answer<Caller> {
    Ok(Json(caller))
}

fn unknown() -> Failure {
    Failure(StatusCode::FORBIDDEN, "the coordinator cannot tell who is calling".into())
}

fn unauthorized(why: impl Into<String>) -> Failure {
    Failure(StatusCode::UNAUTHORIZED, why.into())
}

/// The hash of the request's token, if this fleet has made it. That needs neither the engine nor the leader.
pub fn presented(headers: &HeaderMap, vault: &Vault) -> Result<Hash, Failure> {
    let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, token)) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
        return Err(unauthorized("this needs an API token, in the header `Authorization: Bearer TOKEN`"));
    };
    let secret: ApiSecret = token.parse().map_err(unauthorized)?;
    match secret.is_of(vault) {
        true => Ok(secret.hash()),
        false => Err(unauthorized("the API token is mistyped, or is another fleet's")),
    }
}

async fn holder(daemon: &Daemon, token: Hash) -> Result<Caller, Failure> {
    let found = daemon.engine.read(move |engine, now| {
        let held = engine.world.api_token(token, now);
        held.map(|(name, token)| Caller { author: format!("token:{name}"), role: token.role })
    });
    found.await?.map_err(unauthorized)
}

fn socket_user(User { name, is_root }: &User, headers: &HeaderMap) -> Caller {
    let behind_sudo = headers.get(SUDO_USER_HEADER).and_then(|name| name.to_str().ok()).filter(|_| *is_root);
    let behind_sudo = behind_sudo.map(|name| format!("{} (sudo)", text::clip(&text::one_line(name), 64)));
    Caller { author: behind_sudo.unwrap_or_else(|| name.clone()), role: Role::Admin }
}

/// Gives the caller, and the hash of its token if it needed one.
async fn admit(daemon: &Daemon, needed: Role, request: &Parts) -> Result<(Caller, Option<Hash>), Failure> {
    let (caller, token) = match request.extensions.get::<ConnectInfo<Peer>>() {
        Some(ConnectInfo(Peer::Socket(user))) => (socket_user(user, &request.headers), None),
        Some(ConnectInfo(Peer::Http { .. })) => {
            let token = presented(&request.headers, &daemon.vault)?;
            (holder(daemon, token).await?, Some(token))
        }
        None => return Err(unknown()),
    };
    if caller.role < needed {
        let why = format!("this needs the role {needed}, and {} has the role {}", caller.author, caller.role);
        return Err(Failure(StatusCode::FORBIDDEN, why));
    }
    let schema = request.headers.get(SCHEMA_HEADER).and_then(|number| number.to_str().ok()?.parse::<u32>().ok());
    if needed > Role::Read && schema.is_some_and(|schema| schema > SCHEMA) {
        return Err(Failure::bad_request(
            "this command is newer than the coordinator that leads, which would miss some of its settings; \
             upgrade every coordinator, or use the older command",
        ));
    }
    Ok((caller, token))
}

/// Returns once the token is good no more.
async fn lapse(daemon: Arc<Daemon>, token: Hash, mut versions: watch::Receiver<u64>) -> Failure {
    loop {
        let _ = timeout(RECHECK_WHEN_IDLE, versions.changed()).await;
        if let Err(failure) = holder(&daemon, token).await {
            return failure;
        }
        sleep(RECHECK_PAUSE).await;
    }
}

pub async fn guard(State((daemon, needed)): State<(Arc<Daemon>, Role)>, request: Request, next: Next) -> Response {
    let ((mut head, body), mut versions) = (request.into_parts(), daemon.engine.version());
    versions.mark_unchanged();
    let (caller, token) = match admit(&daemon, needed, &head).await {
        Ok(admitted) => admitted,
        Err(failure) => return failure.instead_of(body).await,
    };
    let takes_turns = caller.role == Role::Plan && head.method == Method::POST;
    head.extensions.insert(caller);
    let answering = async {
        let _turn = if takes_turns { daemon.allowance.turn().await } else { None };
        next.run(Request::from_parts(head, body)).await
    };
    let Some(token) = token else { return answering.await };

    let mut lapsed = Box::pin(lapse(daemon.clone(), token, versions));
    let response = tokio::select! {
        biased;
        response = answering => response,
        failure = &mut lapsed => return failure.into_response(),
    };
    match response.body().size_hint().exact() {
        Some(_) => response,
        None => response.map(|body| Body::from_stream(body.into_data_stream().take_until(lapsed))),
    }
}
