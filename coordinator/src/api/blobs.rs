//! Routes that take in the contents that a fleet file names.

use anyhow::Context;
use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use futures_util::StreamExt;
use muster_shared::blob::{self, Blob, Hash};
use muster_shared::text;
use tokio::task::block_in_place;

use super::{Answer, Caller, Failure, Role, Route, Shared, allowance};

pub(super) const CANNOT_STORE: &str =
    "the coordinator cannot store the file in its state directory, and nothing was changed";

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::post("/v1/blobs/missing", Role::Plan, "find_missing_blobs", "Says which must be uploaded", missing),
        Route::put("/v1/blobs/{hash}", Role::Plan, "upload_blob", "Takes a content under its BLAKE3 hash", blob),
    ]
}

async fn missing(State(daemon): Shared, Json(mut blobs): Json<Vec<Blob>>) -> Answer<Vec<Blob>> {
    block_in_place(|| blobs.retain(|blob| !daemon.blobs.renew(*blob)));
    Ok(Json(blobs))
}

async fn blob(State(daemon): Shared, caller: Caller, Path(hash): Path<Hash>, body: Body) -> Answer<Blob> {
    let spend = |bytes: u64| match caller.role {
        Role::Admin => Ok(()),
        _ => daemon.allowance.spend(bytes, &daemon.directory),
    };
    let mut upload = spend(allowance::OF_A_FILE).and_then(|()| Ok(daemon.blobs.upload().context(CANNOT_STORE)?));
    let (mut chunks, mut size) = (body.into_data_stream(), 0);
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(Failure::bad_request)?;
        size += chunk.len() as u64;
        if size > blob::MAX_BLOB {
            return Err(Failure::bad_request(format!("it is larger than {}", text::bytes(blob::MAX_BLOB))));
        }
        // After a failure the rest is still read, or the client would see a broken pipe and never the cause.
        upload = upload.and_then(|mut upload| {
            spend(chunk.len() as u64)?;
            block_in_place(|| upload.write(&chunk)).context(CANNOT_STORE)?;
            Ok(upload)
        });
    }
    let upload = upload?;
    if upload.so_far().hash != hash {
        return Err(Failure::bad_request("it changed while it was being read; try again"));
    }
    Ok(Json(block_in_place(|| upload.finish()).context(CANNOT_STORE)?))
}
