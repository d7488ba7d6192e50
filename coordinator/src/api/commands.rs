//! Routes that plan or change something.

use axum::Json;
use axum::extract::{Path, Query, State};
use muster_shared::token::JoinToken;
use serde::Deserialize;

use super::views::{ApplyRequest, NewToken};
use super::{Answer, Caller, Shared};
use crate::engine::{Applied, Proposal, Refusal, TokenRequest};
use crate::plan::preview::Plan;
use crate::world::Token;

pub async fn plan(State(daemon): Shared, Caller(author): Caller, Json(proposal): Json<Proposal>) -> Answer<Plan> {
    let (blobs, doubts) = (daemon.blobs.clone(), super::clouds::verify(&daemon, &proposal).await?);
    let draft =
        daemon.engine.read(move |engine, now| engine.draft(proposal, &author, &|blob| blobs.read(blob.hash).ok(), now));
    let mut plan = draft.await??.plan;
    plan.warnings.extend(doubts);
    Ok(Json(plan))
}

pub async fn apply(
    State(daemon): Shared,
    Caller(author): Caller,
    Json(request): Json<ApplyRequest>,
) -> Answer<Applied> {
    let (blobs, ApplyRequest { proposal, fingerprint, at_once, allow_destroy }) = (daemon.blobs.clone(), request);
    super::clouds::verify(&daemon, &proposal).await?;
    super::coordinators::replicate_for(&daemon, &proposal).await?;
    let applied = daemon.engine.change(move |engine, now| {
        let draft = engine.draft(proposal, &author, &|blob| blobs.read(blob.hash).ok(), now)?;
        if !draft.revision.fleet.blobs().all(|blob| blobs.has(blob)) {
            return Err(Refusal::Conflict(
                "the coordinator no longer has all the files of this plan; plan again".into(),
            ));
        }
        engine.apply(draft, fingerprint, at_once, allow_destroy, now)
    });
    Ok(Json(applied.await??))
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Steering {
    Pause,
    Resume,
    Abort,
    Freeze,
    Thaw,
}

pub async fn steer(State(daemon): Shared, Caller(author): Caller, Path(steering): Path<Steering>) -> Answer<()> {
    let steered = daemon.engine.change(move |engine, now| match steering {
        Steering::Pause => engine.pause(&author, now),
        Steering::Resume => engine.resume(&author, now),
        Steering::Abort => engine.abort(&author, now),
        Steering::Freeze | Steering::Thaw => {
            engine.set_frozen(matches!(steering, Steering::Freeze), &author, now);
            Ok(())
        }
    });
    Ok(Json(steered.await??))
}

pub async fn approve(State(daemon): Shared, Caller(author): Caller, Path(name): Path<String>) -> Answer<()> {
    Ok(Json(daemon.engine.change(move |engine, now| engine.approve(&name, &author, now)).await??))
}

#[derive(Deserialize)]
pub struct Removal {
    #[serde(default)]
    keep_files: bool,
    #[serde(default)]
    pub allow_destroy: bool,
}

/// Says whether the node is out already. A cloud's is drained first.
pub async fn remove(
    State(daemon): Shared,
    Caller(author): Caller,
    Path(name): Path<String>,
    Query(removal): Query<Removal>,
) -> Answer<bool> {
    let removed = daemon.engine.change(move |engine, now| {
        engine.check_destroy(&name, removal.allow_destroy)?;
        engine.remove(&name, removal.keep_files, &author, now).map(|()| engine.world.find_node(&name).is_none())
    });
    Ok(Json(removed.await??))
}

pub async fn abandon(State(daemon): Shared, Caller(author): Caller, Path(address): Path<String>) -> Answer<()> {
    Ok(Json(daemon.engine.change(move |engine, now| engine.abandon(&address, &author, now)).await??))
}

pub async fn create_token(
    State(daemon): Shared,
    Caller(author): Caller,
    Json(request): Json<TokenRequest>,
) -> Answer<NewToken> {
    let secret = daemon.engine.change(move |engine, now| engine.create_token(request, &author, now)).await??;
    let token = JoinToken { addresses: daemon.all_addresses(), ca: daemon.authority.fingerprint(), secret };
    Ok(Json(NewToken { id: Token::id(&secret.hash()), token: token.reveal() }))
}

pub async fn revoke_token(State(daemon): Shared, Caller(author): Caller, Path(id): Path<String>) -> Answer<()> {
    Ok(Json(daemon.engine.change(move |engine, now| engine.revoke_token(&id, &author, now)).await??))
}
