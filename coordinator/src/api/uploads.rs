//! Routes that take in the contents that a fleet file names, and agent binaries.

use anyhow::Context;
use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use futures_util::StreamExt;
use muster_shared::blob::{self, Blob, Hash};
use muster_shared::stamp::Stamp;
use muster_shared::text;
use tokio::task::block_in_place;

use super::views::ReleaseView;
use super::{Answer, Caller, Failure, Shared, show};

const CANNOT_STORE: &str = "the coordinator cannot store the file in its state directory, and nothing was changed";

fn bad_request(why: impl ToString) -> Failure {
    Failure(StatusCode::BAD_REQUEST, why.to_string())
}

pub async fn missing(State(daemon): Shared, Json(mut blobs): Json<Vec<Blob>>) -> Answer<Vec<Blob>> {
    block_in_place(|| blobs.retain(|blob| !daemon.blobs.renew(*blob)));
    Ok(Json(blobs))
}

pub async fn blob(State(daemon): Shared, Path(hash): Path<Hash>, body: Body) -> Answer<Blob> {
    let mut upload = daemon.blobs.upload();
    let (mut chunks, mut size) = (body.into_data_stream(), 0);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(bad_request)?;
        size += chunk.len() as u64;
        if size > blob::MAX_BLOB {
            return Err(bad_request(format!("it is larger than {}", text::bytes(blob::MAX_BLOB))));
        }
        // After a failure the rest is still read, or the client would see a broken pipe and never the cause.
        upload = upload.and_then(|mut upload| block_in_place(|| upload.write(&chunk)).map(|()| upload));
    }
    let upload = upload.context(CANNOT_STORE)?;
    if upload.so_far().hash != hash {
        return Err(bad_request("it changed while it was being read; try again"));
    }
    Ok(Json(block_in_place(|| upload.finish()).context(CANNOT_STORE)?))
}

pub async fn release(State(daemon): Shared, Caller(author): Caller, binary: Bytes) -> Answer<Option<ReleaseView>> {
    let stamp = Stamp::of_agent(&binary).map_err(bad_request)?;
    let blob = block_in_place(|| daemon.blobs.put(&binary)).context(CANNOT_STORE)?;
    super::coordinators::replicate(&daemon, vec![blob]).await?;
    let added = daemon.engine.change(move |engine, now| {
        engine.add_release(stamp, blob, &author, now);
        engine
            .world
            .releases
            .values()
            .find(|release| release.blob == blob)
            .map(|release| show::release(&engine.world, release))
    });
    Ok(Json(added.await?))
}
