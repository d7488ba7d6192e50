//! One blob or delta, from the coordinator into a file: resumably, and in bounded memory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use muster_shared::blob::{self, Blob, Hash};
use muster_shared::text::bytes;
use muster_shared::wire::Message;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::channel::{Channel, next_known};

/// A transfer may wait for its turn without limit, but once begun it must move.
const STALL: Duration = Duration::from_secs(300);
/// Left free, so that the agent can still store its state.
const RESERVE: u64 = 256 << 10;

/// Completes `partial`. On success it holds exactly the blob, and is synced.
pub async fn fetch_blob(channel: &Channel, blob: Blob, partial: &Path) -> Result<()> {
    ensure!(blob.size <= blob::MAX_BLOB, "it is larger than {}", bytes(blob::MAX_BLOB));
    let file = collect(channel, partial, blob.size, |offset| Message::FetchPacked((blob.hash, offset))).await?;
    // What was written before a power failure may be anything, so the whole file is read back.
    let found = spawn_blocking(move || file.sync_all().and_then(|()| Blob::of_reader(&*file))).await?;
    if found.as_ref().ok() != Some(&blob) {
        let _ = fs::remove_file(partial);
        found.with_context(|| format!("cannot write {}", partial.display()))?;
        bail!("what arrived does not have the expected hash");
    }
    Ok(())
}

/// Completes `partial`. Only applying the delta shows whether it is right.
pub async fn fetch_delta(channel: &Channel, target: Blob, base: Hash, partial: &Path) -> Result<()> {
    let request = |offset| Message::FetchDelta((target.hash, base, offset));
    collect(channel, partial, target.size, request).await.map(drop)
}

/// Refuses to be the one that fills a disk.
pub fn ensure_room(directory: &Path, wanted: u64) -> Result<()> {
    let disk = nix::sys::statvfs::statvfs(directory)?;
    let free = u128::from(disk.blocks_available()) * u128::from(disk.fragment_size());
    // Some file systems give no figures at all.
    if disk.blocks() > 0 && free < u128::from(wanted + RESERVE) {
        let (wanted, free) = (bytes(wanted + RESERVE), bytes(free as u64));
        bail!("no space left in {}: {wanted} is needed, and {free} is free", directory.display());
    }
    Ok(())
}

async fn collect(channel: &Channel, path: &Path, most: u64, request: impl Fn(u64) -> Message) -> Result<Arc<File>> {
    let unwritable = || format!("cannot write {}", path.display());
    let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    let file = Arc::new(file.with_context(unwritable)?);
    let mut offset = file.metadata()?.len();
    if offset >= most {
        return Ok(file);
    }
    ensure_room(path.parent().unwrap_or(path), most - offset)?;

    let (size, mut reader, _writer) = match channel.open(&request(offset)).await? {
        (Message::Sending(size), reader, writer) => (size, reader, writer),
        (Message::Refused(refusal), ..) => bail!("the coordinator does not send it: {}", refusal.reason),
        (other, ..) => bail!("the coordinator answered with a frame of kind {}", other.kind()),
    };
    ensure!(size <= most, "the coordinator offers {size} bytes, and at most {most} were expected");
    while offset < size {
        let next = timeout(STALL, next_known(&mut reader)).await.context("the transfer stalled")?;
        let chunk = match next.map_err(|error| channel.explain(error))? {
            Some(Message::Chunk(chunk)) => chunk,
            Some(Message::PackedChunk(packed)) => blob::unpack(&packed).context("a chunk is damaged")?,
            _ => bail!("the transfer broke off after {} of {}", bytes(offset), bytes(size)),
        };
        let (file, at) = (file.clone(), offset);
        offset += chunk.len() as u64;
        ensure!(offset <= size, "the coordinator sent more than it announced");
        // By position, so that a write left over from a cancelled transfer does no harm.
        if let Err(error) = spawn_blocking(move || file.write_all_at(&chunk, at)).await? {
            if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
                // The machine's services need the room more.
                let _ = fs::remove_file(path);
            }
            return Err(error).with_context(unwritable);
        }
    }
    Ok(file)
}
