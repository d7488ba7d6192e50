//! Sends blobs: only those in the asking node's own desired state, and only so many at a time.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use muster_shared::blob::{self, Blob, Hash};
use muster_shared::durable;
use muster_shared::transport::Writer;
use muster_shared::wire::{self, Message};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Peer;
use crate::daemon::Daemon;

/// Transfers of more than one chunk that run at the same time. The others wait their turn.
const MOST_AT_ONCE: usize = 16;
/// Of those, for one node.
pub const MOST_OF_ONE_NODE: usize = 2;
/// A transfer whose node takes this long over a chunk gives up its turn, and goes on in the slow lane.
const SLOW: Duration = Duration::from_millis(200);
/// Each place there may hold a stream's window of memory.
const SLOW_LANE: usize = 256;
/// A node that makes no room for this long loses its transfer, and resumes where it was. It makes room for a quarter of
/// its window at a time, so this is a rate of about 4 KB/s.
const STALL: Duration = Duration::from_secs(120);
/// Deltas that are kept in memory because the disk would not take them. A fleet needs one for each binary that it runs.
const MOST_UNSTORED: usize = 8;

/// By target and base.
type Unstored = VecDeque<((Hash, Hash), Arc<[u8]>)>;

pub struct Want {
    hash: Hash,
    offset: u64,
    packed: bool,
    base: Option<Hash>,
}

impl Want {
    pub fn of(request: &Message) -> Option<Self> {
        match *request {
            Message::Fetch((hash, offset)) => Some(Self { hash, offset, packed: false, base: None }),
            Message::FetchPacked((hash, offset)) => Some(Self { hash, offset, packed: true, base: None }),
            Message::FetchDelta((hash, base, offset)) => Some(Self { hash, offset, packed: false, base: Some(base) }),
            _ => None,
        }
    }
}

pub struct Transfers {
    turns: Semaphore,
    slow_lane: Semaphore,
    /// Held while a delta is made, so that a wave of nodes causes one computation.
    making_delta: Mutex<Unstored>,
}

impl Default for Transfers {
    fn default() -> Self {
        Self {
            turns: Semaphore::new(MOST_AT_ONCE),
            slow_lane: Semaphore::new(SLOW_LANE),
            making_delta: Mutex::default(),
        }
    }
}

#[derive(Clone)]
enum Content {
    Rendered(Arc<[u8]>),
    Stored(Arc<File>),
}

pub struct Transfer {
    content: Content,
    size: u64,
    want: Want,
}

impl Transfers {
    pub(super) async fn open(&self, daemon: &Daemon, peer: &Peer, want: Want) -> Result<Transfer> {
        let state = peer.orders.borrow().state.clone();
        let blob = state.as_ref().and_then(|state| state.blobs().find(|blob| blob.hash == want.hash));
        let (state, blob) = state.zip(blob).context("it is not part of this node's desired state")?;
        let (content, size) = match (want.base, state.contents.get(&want.hash)) {
            (None, Some(bytes)) => (Content::Rendered(bytes.clone()), blob.size),
            // Another coordinator asks whether it may send its own copy.
            (None, None) if want.offset == blob.size => (Content::Rendered(Arc::default()), blob.size),
            (None, None) => Content::stored(&daemon.blobs.path(want.hash))?,
            (Some(base), _) => self.delta(daemon, blob, base).await?,
        };
        ensure!(want.offset <= size, "the offset lies past its end");
        Ok(Transfer { content, size, want })
    }

    async fn delta(&self, daemon: &Daemon, target: Blob, base: Hash) -> Result<(Content, u64)> {
        // Both must be agent binaries: a delta against any other blob would tell something about that blob.
        let sizes = daemon.engine.read(move |engine, _| {
            let size = |hash| {
                engine
                    .world
                    .releases
                    .values()
                    .find(|release| release.blob.hash == hash)
                    .map(|release| release.blob.size)
            };
            let wanted = engine.world.revisions.values().flat_map(|revision| revision.agent.binaries.values());
            let size =
                |hash| size(hash).or_else(|| wanted.clone().find(|blob| blob.hash == hash).map(|blob| blob.size));
            size(base).zip(size(target.hash))
        });
        let (base_size, target_size) = sizes.await?.context("the coordinator does not have the running binary")?;
        ensure!(base_size.max(target_size) <= blob::MAX_DELTA_INPUT, "the binaries are too large for a delta");

        let path = daemon.blobs.delta_path(target.hash, base);
        let mut unstored = self.making_delta.lock().await;
        if path.try_exists()? {
            return Content::stored(&path);
        }
        let (key, blobs) = ((target.hash, base), daemon.blobs.clone());
        let delta = match unstored.iter().find(|(known, _)| *known == key) {
            Some((_, delta)) => delta.clone(),
            None => {
                let make = move || -> Result<_> {
                    let delta = blob::make_delta(&blobs.read(base)?, &blobs.read(target.hash)?)?;
                    Ok((durable::replace(&path, &delta, 0o600), Arc::<[u8]>::from(delta)))
                };
                let (stored, delta) = spawn_blocking(make).await??;
                if let Err(error) = stored {
                    tracing::warn!("cannot store a delta of an agent, so it is kept in memory: {error}");
                    unstored.truncate(MOST_UNSTORED - 1);
                    unstored.push_front((key, delta.clone()));
                }
                delta
            }
        };
        let size = delta.len() as u64;
        Ok((Content::Rendered(delta), size))
    }

    /// `own`: the turns of the node that asks.
    pub async fn send(&self, own: &Semaphore, transfer: Transfer, mut send: Writer) -> Result<()> {
        let (_own, turn) = match transfer.size - transfer.want.offset > blob::CHUNK as u64 {
            true => (Some(own.acquire().await?), Some(self.turns.acquire().await?)),
            false => (None, None),
        };
        let mut place = Place { slow_lane: &self.slow_lane, is_turn: turn.is_some(), held: turn };
        transfer.send(&mut place, &mut send).await.inspect_err(|_| send.abandon())
    }
}

/// A turn, and later perhaps a place in the slow lane.
struct Place<'a> {
    slow_lane: &'a Semaphore,
    held: Option<SemaphorePermit<'a>>,
    is_turn: bool,
}

impl Place<'_> {
    /// Waits for something that is up to the node.
    async fn bear<T>(&mut self, limit: Duration, work: impl Future<Output = T>) -> Result<T> {
        let step_aside = async {
            if self.is_turn {
                tokio::time::sleep(SLOW).await;
                (self.held, self.is_turn) = (self.slow_lane.acquire().await.ok(), false);
            }
            std::future::pending().await
        };
        tokio::select! {
            done = timeout(limit, work) => done.context("the node does not read"),
            never = step_aside => never,
        }
    }
}

impl Transfer {
    /// For a blob that the node has been given leave to fetch.
    pub fn of_file(file: File, size: u64, want: Want) -> Result<Self> {
        ensure!(want.offset <= size, "the offset lies past its end");
        Ok(Self { content: Content::Stored(Arc::new(file)), size, want })
    }

    /// The bytes that it can send without a turn.
    pub(super) fn first_chunk(&self) -> u64 {
        (self.size - self.want.offset).min(blob::CHUNK as u64)
    }

    async fn send(self, place: &mut Place<'_>, send: &mut Writer) -> Result<()> {
        place.bear(STALL, wire::open(send, &Message::Sending(self.size))).await??;
        let mut offset = self.want.offset;
        while offset < self.size {
            let (content, packed, length) =
                (self.content.clone(), self.want.packed, (self.size - offset).min(blob::CHUNK as u64));
            let frame = spawn_blocking(move || content.frame(offset, length as usize, packed)).await??;
            place.bear(STALL, send.write_all(&frame)).await??;
            offset += length;
        }
        send.shutdown().await?;
        // The turn lasts until the bytes have arrived, not merely until they are queued.
        place.bear(STALL * 4, send.delivered()).await
    }
}

impl Content {
    /// With its size.
    fn stored(path: &Path) -> Result<(Self, u64)> {
        let file = File::open(path).context("the coordinator cannot read its copy")?;
        let size = file.metadata()?.len();
        Ok((Self::Stored(Arc::new(file)), size))
    }

    fn frame(&self, offset: u64, length: usize, packed: bool) -> Result<Vec<u8>> {
        let mut chunk = vec![0; length];
        match self {
            Self::Rendered(bytes) => {
                chunk.copy_from_slice(bytes.get(offset as usize..offset as usize + length).context("no such chunk")?)
            }
            Self::Stored(file) => file.read_exact_at(&mut chunk, offset)?,
        }
        let message = packed.then(|| blob::pack(&chunk)).flatten().map_or(Message::Chunk(chunk), Message::PackedChunk);
        Ok(message.encode()?)
    }
}
