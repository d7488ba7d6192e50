//! Routes for the tokens that machines join with.

use axum::Json;
use axum::extract::{Path, State};
use axum::response::NoContent;
use muster_shared::token::JoinToken;

use super::views::{NewToken, TokenView};
use super::{Answer, Caller, Done, Role, Route, Shared, show};
use crate::engine::TokenRequest;
use crate::world::Token;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/join-tokens", Role::Admin, "list_join_tokens", "Lists the join tokens that can be used", list),
        Route::post("/v1/join-tokens", Role::Admin, "create_join_token", "Makes a join token", create),
        Route::delete("/v1/join-tokens/{id}", Role::Admin, "revoke_join_token", "Revokes a join token", revoke),
    ]
}

async fn list(State(daemon): Shared) -> Answer<Vec<TokenView>> {
    Ok(Json(daemon.engine.read(|engine, now| show::tokens(&engine.world, now)).await?))
}

async fn create(
    State(daemon): Shared,
    Caller { author, .. }: Caller,
    Json(request): Json<TokenRequest>,
) -> Answer<NewToken> {
    let secret = daemon.engine.change(move |engine, now| engine.create_token(request, &author, now)).await??;
    let token = JoinToken { addresses: daemon.all_addresses(), ca: daemon.authority.fingerprint(), secret };
    Ok(Json(NewToken { id: Token::id(&secret.hash()), token: token.reveal() }))
}

async fn revoke(State(daemon): Shared, Caller { author, .. }: Caller, Path(id): Path<String>) -> Done {
    daemon.engine.change(move |engine, now| engine.revoke_token(&id, &author, now)).await??;
    Ok(NoContent)
}
