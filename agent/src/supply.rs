//! Fetches the blobs that the reconciler needs and the node lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_shared::blob::Blob;
use muster_shared::text::one_line;
use tokio::sync::{Semaphore, watch};
use tokio::task::{AbortHandle, JoinSet};

use crate::blobs::Blobs;
use crate::link::backoff::Backoff;
use crate::link::{self, LinkState, transfer};
use crate::reconcile::Outcome;

/// Few enough to leave streams for the session and an upgrade, and to bound the memory in flight.
const PARALLEL: usize = 3;

pub async fn run(
    blobs: Blobs,
    mut outcomes: watch::Receiver<Outcome>,
    link: watch::Receiver<LinkState>,
) -> Result<Infallible> {
    let turns = Arc::new(Semaphore::new(PARALLEL));
    let mut tasks = JoinSet::new();
    let mut fetching: BTreeMap<Blob, AbortHandle> = BTreeMap::new();
    loop {
        let needs: BTreeSet<Blob> = outcomes.borrow_and_update().needs.clone();
        fetching.retain(|blob, task| {
            if !needs.contains(blob) {
                task.abort();
            }
            needs.contains(blob) && !task.is_finished()
        });
        while tasks.try_join_next().is_some() {}
        for blob in needs {
            if !fetching.contains_key(&blob) && !blobs.had(blob) {
                fetching.insert(blob, tasks.spawn(obtain(blob, blobs.clone(), link.clone(), turns.clone())));
            }
        }
        outcomes.changed().await?;
    }
}

async fn obtain(blob: Blob, blobs: Blobs, mut link: watch::Receiver<LinkState>, turns: Arc<Semaphore>) {
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
    loop {
        let turn = turns.acquire().await;
        let channel = link::session(&mut link).await.channel;
        if blobs.has(blob) {
            return;
        }
        let fetched = Box::pin(transfer::fetch_blob(&channel, blob, &blobs.partial_path(blob.hash))).await;
        let Err(error) = fetched.and_then(|()| Ok(blobs.admit(blob.hash)?)) else { return };
        drop(turn);
        // A lost link is nothing to report: the transfer goes on where it was with the next one.
        if !channel.is_closed() {
            let mut obstacle = one_line(&format!("{error:#}"));
            if ["the expected hash", "cannot read its copy"].iter().any(|sign| obstacle.contains(sign)) {
                obstacle += "; if the coordinator's copy in blobs/ is damaged, `muster apply` uploads it again";
            }
            if blobs.obstacle(blob.hash).as_ref() != Some(&obstacle) {
                // Not its hash, against which a guess at a secret could be tested.
                tracing::warn!("cannot fetch content of {}: {obstacle}", muster_shared::text::bytes(blob.size));
                blobs.set_obstacle(blob.hash, Some(obstacle));
            }
            tokio::time::sleep(backoff.pause()).await;
        }
    }
}
