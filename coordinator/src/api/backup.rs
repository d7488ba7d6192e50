//! The route that gives out a backup, and with it every key of the fleet.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};

use super::{Caller, Failure, Role, Route, Shared};
use crate::backup::archive::{self, Contents, Summary};
use crate::backup::{self, Records};
use crate::daemon::Daemon;
use crate::world::EventKind;

const MEDIA: &str = "application/octet-stream";

struct Pipe(mpsc::Sender<io::Result<Bytes>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map(|()| bytes.len())
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn routes() -> Vec<Route> {
    let summary = "Gives the whole fleet, with its keys and secrets";
    vec![Route::post("/v1/backup", Role::Admin, "take_backup", summary, take).answers(MEDIA)]
}

async fn take(State(daemon): Shared, Caller { author, .. }: Caller) -> Result<Response, Failure> {
    // A disk that is full or failing is the best reason for a backup, so this is not waited for.
    let event = "a backup is taken, with the fleet's keys";
    daemon
        .engine
        .tell(move |engine, now| engine.world.record(now, EventKind::Secret, Some(&author), None, event))
        .await?;
    let records = daemon.engine.with_store(Records::of).await??;
    let (contents, blobs) = block_in_place(|| gather(&daemon, records)).context("cannot make a backup")?;

    let (sender, mut chunks) = mpsc::channel(4);
    spawn_blocking(move || {
        let out = BufWriter::with_capacity(256 << 10, Pipe(sender.clone()));
        if let Err(error) = archive::write(out, &contents, &daemon.blobs, &blobs) {
            tracing::warn!("a backup was not finished: {error:#}");
            // It breaks the connection, so that a caller who does not check the sum knows too.
            let _ = sender.blocking_send(Err(io::ErrorKind::UnexpectedEof.into()));
        }
    });
    let stream = futures_util::stream::poll_fn(move |context| chunks.poll_recv(context));
    Ok(([(header::CONTENT_TYPE, MEDIA)], Body::from_stream(stream)).into_response())
}

fn gather(daemon: &Daemon, mut records: Records) -> Result<(Contents, Vec<muster_shared::blob::Blob>)> {
    let path = daemon.directory.join(backup::KEY_FILE);
    let key_file = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let world = records.open(&key_file)?;
    // Without a blob, a file has to be applied again. Without the backup, the fleet is lost.
    let (mut blobs, mut lacks) = (Vec::from_iter(world.blobs_in_use()), Vec::new());
    blobs.retain(|blob| {
        backup::check_blob(&daemon.blobs.path(blob.hash), *blob).map_err(|why| lacks.push(format!("{why:#}"))).is_ok()
    });
    let addresses = daemon.all_addresses();
    let tied = backup::tied_to_this_host(&addresses);
    let summary = Summary {
        created_at: jiff::Timestamp::now(),
        commit: daemon.stamp.commit.clone(),
        fleet: world.fleet().map(|fleet| fleet.name.clone()),
        revision: world.latest().map(|(latest, _)| latest.number),
        nodes: world.nodes.len(),
        addresses,
        warnings: tied.map(|why| format!("{why}; {}", backup::ADVERTISE_A_NAME)).into_iter().collect(),
        lacks,
    };
    Ok((Contents { summary, key_file, records }, blobs))
}
