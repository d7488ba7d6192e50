//! Routes that show exported records, and what a node would get from a fleet file.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use muster_shared::blob::Hash;
use muster_shared::names::{Hostname, NodePath};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{Answer, Shared};
use crate::daemon::Daemon;
use crate::engine::{Engine, Refusal, Shown};
use crate::fleet::{ExportFilter, Fleet};

const LONG_POLL: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct ExportsQuery {
    pub filter: ExportFilter,
    /// Wait for a list that has another digest than this.
    pub after: Option<Hash>,
}

#[derive(Serialize, Deserialize)]
pub struct ExportList {
    pub digest: Hash,
    pub records: Vec<ExportView>,
}

#[derive(Serialize, Deserialize)]
pub struct ExportView {
    pub node: Hostname,
    pub kind: String,
    pub name: String,
    pub value: String,
}

#[derive(Serialize, Deserialize)]
pub struct RenderRequest {
    pub fleet: Fleet,
    pub node: String,
    pub path: NodePath,
}

pub fn routes() -> Router<Arc<Daemon>> {
    Router::new().route("/v1/exports", post(exports)).route("/v1/render", post(render))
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
async fn exports(State(daemon): Shared, Json(query): Json<ExportsQuery>) -> Answer<Option<ExportList>> {
    let (mut versions, deadline) = (daemon.engine.version(), Instant::now() + LONG_POLL);
    let (filter, mut seen) = (Arc::new(query.filter), None);
    loop {
        versions.mark_unchanged();
        let filter = filter.clone();
        let news = daemon.engine.read(move |engine, _| {
            let version = Some(engine.exports().version);
            (version != seen).then(|| list(engine, &filter).map(|list| (version, list))).transpose()
        });
        match news.await?? {
            Some((_, list)) if Some(list.digest) != query.after => return Ok(Json(Some(list))),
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

async fn render(
    State(daemon): Shared,
    Json(RenderRequest { fleet, node, path }): Json<RenderRequest>,
) -> Answer<Shown> {
    let blobs = daemon.blobs.clone();
    let shown = daemon
        .engine
        .read(move |engine, now| engine.show_file(fleet, &node, &path, &|blob| blobs.read(blob.hash).ok(), now));
    Ok(Json(shown.await??))
}
