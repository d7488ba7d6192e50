//! Routes that take secrets in. None gives one out.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::names::Name;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller, Shared};
use crate::daemon::Daemon;
use crate::world::Author;

#[derive(Serialize, Deserialize)]
pub struct SecretView {
    pub name: Name,
    pub version: u64,
    pub set_at: Timestamp,
    pub author: Author,
    pub in_use: bool,
    /// The version that nodes are meant to have. It is an older one after a rollback or a halt.
    pub deployed: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct SecretSet {
    pub name: Name,
    pub version: u64,
    /// The revision that rolls it out, if one is needed.
    pub revision: Option<u64>,
}

pub fn routes() -> Router<Arc<Daemon>> {
    Router::new()
        .route("/v1/secrets", get(list))
        .route("/v1/secrets/{name}", put(set).delete(remove))
        .route("/v1/secret-files", post(upload))
}

async fn list(State(daemon): Shared) -> Answer<Vec<SecretView>> {
    let views = daemon.engine.read(|engine, _| {
        let (in_use, goal) = (engine.secrets_in_use(), engine.world.goal());
        let views = engine.world.secret_names.iter().map(|(name, secret)| SecretView {
            name: name.clone(),
            version: secret.version.number,
            set_at: secret.set_at,
            author: secret.author.clone(),
            in_use: in_use.contains(name),
            deployed: goal.filter(|_| in_use.contains(name)).and_then(|(goal, _)| Some(goal.pins.get(name)?.number)),
        });
        views.collect()
    });
    Ok(Json(views.await?))
}

async fn set(State(daemon): Shared, Caller(author): Caller, Path(name): Path<Name>, value: Bytes) -> Answer<SecretSet> {
    super::clouds::verify_secret(&daemon, &name, &value).await?;
    let set = daemon.engine.change(move |engine, now| {
        engine.set_secret(&name, &value, &author, now).map(|revision| {
            let version = engine.world.secret_names.get(&name).map_or(0, |secret| secret.version.number);
            SecretSet { name, version, revision }
        })
    });
    Ok(Json(set.await??))
}

async fn remove(State(daemon): Shared, Caller(author): Caller, Path(name): Path<Name>) -> Answer<()> {
    Ok(Json(daemon.engine.change(move |engine, now| engine.remove_secret(&name, &author, now)).await??))
}

async fn upload(State(daemon): Shared, value: Bytes) -> Answer<Hash> {
    Ok(Json(daemon.engine.change(move |engine, now| engine.upload_secret(&value, now)).await??))
}
