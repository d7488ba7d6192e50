//! Routes that take secrets in. None gives one out.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::response::NoContent;
use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::names::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller, Done, Role, Route, Shared, allowance, preflight};
use crate::engine::Refusal;
use crate::world::{Author, Moment};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SecretView {
    pub name: Name,
    pub version: u64,
    #[schemars(with = "Moment")]
    pub set_at: Timestamp,
    pub author: Author,
    pub in_use: bool,
    /// The version that nodes are meant to have. It is an older one after a rollback or a halt.
    pub deployed_version: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SecretSet {
    pub name: Name,
    pub version: u64,
    /// The revision that rolls it out, if one is needed.
    pub revision: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SecretFile {
    /// What a proposal names it by.
    pub fingerprint: Hash,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SetQuery {
    /// The version that the sender means to replace, or 0. If the secret has another, nothing is set.
    base_version: Option<u64>,
}

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/secrets", Role::Read, "list_secrets", "Lists the secrets, without their values", list),
        Route::put("/v1/secrets/{name}", Role::Admin, "set_secret", "Sets a secret, and rolls it out", set),
        Route::delete(
            "/v1/secrets/{name}",
            Role::Admin,
            "remove_secret",
            "Removes a secret that is not in use",
            remove,
        ),
        Route::post("/v1/secret-files", Role::Plan, "upload_secret_file", "Takes a key that a fleet names", upload),
    ]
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
            deployed_version: goal
                .filter(|_| in_use.contains(name))
                .and_then(|(goal, _)| Some(goal.pins.get(name)?.number)),
        });
        views.collect()
    });
    Ok(Json(views.await?))
}

async fn set(
    State(daemon): Shared,
    Caller { author, .. }: Caller,
    Path(name): Path<Name>,
    Query(SetQuery { base_version }): Query<SetQuery>,
    value: Bytes,
) -> Answer<SecretSet> {
    preflight::verify_secret(&daemon, &name, &value).await?;
    let set = daemon.engine.change(move |engine, now| {
        let present = engine.world.secret_names.get(&name);
        if let Some(present) = present.filter(|present| base_version.is_some_and(|base| base != present.version.number))
        {
            let (author, version) = (&present.author, present.version.number);
            let why = format!("{author} has set secret {name} to version {version} meanwhile, so nothing was set");
            return Err(Refusal::Conflict(why));
        }
        let revision = engine.set_secret(&name, &value, &author, now)?;
        let version = engine.world.secret_names.get(&name).map_or(0, |secret| secret.version.number);
        Ok(SecretSet { name, version, revision })
    });
    Ok(Json(set.await??))
}

async fn remove(State(daemon): Shared, Caller { author, .. }: Caller, Path(name): Path<Name>) -> Done {
    daemon.engine.change(move |engine, now| engine.remove_secret(&name, &author, now)).await??;
    Ok(NoContent)
}

async fn upload(State(daemon): Shared, Caller { role, .. }: Caller, value: Bytes) -> Answer<SecretFile> {
    let fingerprint = daemon.vault.fingerprint(crate::engine::UPLOADED, &value);
    if role < Role::Admin
        && !daemon.engine.read(move |engine, _| engine.world.secrets.contains_key(&fingerprint)).await?
    {
        daemon.allowance.spend(allowance::OF_A_SECRET, &daemon.directory)?;
    }
    let fingerprint = daemon.engine.change(move |engine, now| engine.upload_secret(&value, now)).await??;
    Ok(Json(SecretFile { fingerprint }))
}
