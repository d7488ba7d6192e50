//! The route that shows exported records.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use muster_shared::blob::Hash;
use muster_shared::names::Hostname;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::openapi::{Input, Operation};
use super::{Answer, Failure, LONG_POLL, Role, Route, Shared};
use crate::engine::{Engine, Refusal};
use crate::fleet::ExportFilter;

/// Each filter may be repeated, which [`Query`] cannot read into a struct.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct ExportsQuery {
    kind: BTreeSet<String>,
    pool: BTreeSet<String>,
    node: BTreeSet<String>,
    name: BTreeSet<String>,
    /// Wait up to 20 s for a list with another `digest` than this. The answer is null if none came.
    after: Option<Hash>,
}

impl<S: Sync> FromRequestParts<S> for ExportsQuery {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        let Query(pairs) = Query::<Vec<(String, String)>>::try_from_uri(&parts.uri).map_err(Failure::bad_request)?;
        let mut query = Self::default();
        for (key, value) in pairs {
            match key.as_str() {
                "kind" => _ = query.kind.insert(value),
                "pool" => _ = query.pool.insert(value),
                "node" => _ = query.node.insert(value.trim().to_ascii_lowercase()),
                "name" => _ = query.name.insert(value),
                "after" => query.after = Some(value.parse().map_err(|_| Failure::bad_request("`after` is no digest"))?),
                _ => return Err(Failure::bad_request("the parameters are kind, pool, node, name and after")),
            }
        }
        Ok(query)
    }
}

impl Input for ExportsQuery {
    fn describe(operation: &mut Operation) {
        <Query<Self> as Input>::describe(operation);
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ExportList {
    pub digest: Hash,
    pub records: Vec<ExportView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ExportView {
    pub node: Hostname,
    pub kind: String,
    pub name: String,
    pub value: String,
}

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get("/v1/exports", Role::Read, "list_exports", "Lists the records that nodes export", exports)]
}

fn list(engine: &Engine, filter: &ExportFilter) -> Result<ExportList, Refusal> {
    let is_known = |pool: &&String| engine.world.fleet().is_some_and(|fleet| fleet.pools.contains_key(pool.as_str()));
    if let Some(pool) = filter.pools.iter().find(|pool| !is_known(pool)) {
        return Err(Refusal::NotFound(format!("there is no pool {pool}; `muster pools` lists them")));
    }
    let records = engine.exports().find(filter, None).into_iter().map(|found| {
        let (record, hide) = (found.record(), |text| engine.world.seen.mask.hide(text));
        ExportView {
            node: found.publisher.name.clone(),
            kind: hide(&record.kind),
            name: hide(&record.name),
            value: hide(&record.value),
        }
    });
    let records: Vec<_> = records.collect();
    Ok(ExportList { digest: Hash::of(&serde_json::to_vec(&records).unwrap_or_default()), records })
}

/// Gives nothing if the list stayed as it was.
async fn exports(State(daemon): Shared, query: ExportsQuery) -> Answer<Option<ExportList>> {
    let (mut versions, deadline) = (daemon.engine.version(), Instant::now() + LONG_POLL);
    let ExportsQuery { kind: kinds, pool: pools, node: nodes, name: names, after } = query;
    let (filter, mut seen) = (Arc::new(ExportFilter { kinds, pools, nodes, names }), None);
    loop {
        versions.mark_unchanged();
        let filter = filter.clone();
        let news = daemon.engine.read(move |engine, _| {
            let version = Some(engine.exports().version);
            (version != seen).then(|| list(engine, &filter).map(|list| (version, list))).transpose()
        });
        match news.await?? {
            Some((_, list)) if Some(list.digest) != after => return Ok(Json(Some(list))),
            Some((version, _)) => seen = version,
            None => {}
        }
        // However busy the engine is, a watcher costs it a few looks a second.
        tokio::time::sleep(Duration::from_millis(50)).await;
        if !matches!(timeout_at(deadline, versions.changed()).await, Ok(Ok(()))) || Instant::now() >= deadline {
            return Ok(Json(None));
        }
    }
}
