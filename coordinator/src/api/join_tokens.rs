//! Routes for the tokens that machines join with.

use axum::Json;
use axum::extract::{Path, State};
use axum::response::NoContent;
use muster_shared::token::JoinToken;

use super::views::{NewToken, TokenView};
use super::{Answer, Caller, Done, Role, Route, Shared};
use crate::engine::TokenRequest;
use crate::world::{Now, Token, World};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/join-tokens", Role::Admin, "list_join_tokens", "Lists the join tokens that can be used", list),
        Route::post("/v1/join-tokens", Role::Admin, "create_join_token", "Makes a join token", create),
        Route::delete("/v1/join-tokens/{id}", Role::Admin, "revoke_join_token", "Revokes a join token", revoke),
    ]
}

async fn list(State(daemon): Shared) -> Answer<Vec<TokenView>> {
    Ok(Json(daemon.engine.read(|engine, now| usable(&engine.world, now)).await?))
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

/// Those that somebody could still join with.
fn usable(world: &World, now: Now) -> Vec<TokenView> {
    let open = world
        .join_tokens
        .iter()
        .filter(|(_, token)| token.is_an_operators() && token.uses_left > 0 && token.expires_at > now.wall);
    let view = |(hash, token): (_, &Token)| {
        let Token { pool, author, expires_at, uses_left, name, needs_approval, .. } = token.clone();
        TokenView {
            id: Token::id(hash),
            pool,
            author,
            expires_at,
            uses_left,
            name,
            needs_approval,
            replace: token.node.is_some(),
        }
    };
    let mut tokens: Vec<_> = open.map(view).collect();
    tokens.sort_by_key(|token| token.expires_at);
    tokens
}
