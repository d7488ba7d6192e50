//! Routes for the tokens that open the API.

use axum::Json;
use axum::extract::{Path, State};
use axum::response::NoContent;
use jiff::{SignedDuration, Timestamp};
use muster_shared::identity;
use muster_shared::names::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller, Done, Failure, Role, Route, Shared};
use crate::world::{ApiSecret, ApiToken, Author, Moment};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApiTokenRequest {
    pub name: Name,
    pub role: Role,
    /// Without it, the token lasts until it is revoked.
    pub ttl_seconds: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ApiTokenView {
    pub name: Name,
    pub role: Role,
    pub author: Author,
    #[schemars(with = "Moment")]
    pub created_at: Timestamp,
    #[schemars(with = "Option<Moment>")]
    pub expires_at: Option<Timestamp>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NewApiToken {
    pub name: Name,
    /// It is never shown again.
    pub token: String,
}

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/api-tokens", Role::Admin, "list_api_tokens", "Lists the API tokens", list),
        Route::post("/v1/api-tokens", Role::Admin, "create_api_token", "Makes an API token", create),
        Route::delete("/v1/api-tokens/{name}", Role::Admin, "revoke_api_token", "Revokes an API token", revoke),
    ]
}

async fn list(State(daemon): Shared) -> Answer<Vec<ApiTokenView>> {
    let view = |(name, token): (&Name, &ApiToken)| {
        let ApiToken { role, author, created_at, expires_at, .. } = token.clone();
        ApiTokenView { name: name.clone(), role, author, created_at, expires_at }
    };
    Ok(Json(daemon.engine.read(move |engine, _| engine.world.api_tokens.iter().map(view).collect()).await?))
}

fn expiry(start: Timestamp, seconds: u64) -> Result<Timestamp, Failure> {
    let life = i64::try_from(seconds).ok().filter(|seconds| *seconds > 0).map(SignedDuration::from_secs);
    let end = life.and_then(|life| start.checked_add(life).ok());
    end.ok_or_else(|| Failure::bad_request("a token must last a second at least, and end before the year 9999"))
}

async fn create(
    State(daemon): Shared,
    Caller { author, .. }: Caller,
    Json(ApiTokenRequest { name, role, ttl_seconds }): Json<ApiTokenRequest>,
) -> Answer<NewApiToken> {
    if name.as_str().starts_with('.') {
        // No URL could name "." or ".." to revoke it.
        return Err(Failure::bad_request("the name of an API token cannot begin with a dot"));
    }
    let secret = ApiSecret::new(identity::random().map_err(anyhow::Error::from)?, &daemon.vault);
    let (hash, new) = (secret.hash(), NewApiToken { name: name.clone(), token: secret.reveal() });
    let added = daemon.engine.change(move |engine, now| {
        let expires_at = ttl_seconds.map(|seconds| expiry(now.wall, seconds)).transpose()?;
        let token = ApiToken { hash, role, author, created_at: now.wall, expires_at };
        engine.add_api_token(name, token, now).map_err(Failure::from)
    });
    added.await??;
    Ok(Json(new))
}

async fn revoke(State(daemon): Shared, Caller { author, .. }: Caller, Path(name): Path<Name>) -> Done {
    daemon.engine.change(move |engine, now| engine.revoke_api_token(&name, &author, now)).await??;
    Ok(NoContent)
}
