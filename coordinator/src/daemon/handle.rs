//! The thread that owns the engine, and the handle through which everything else reaches it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot, watch};

use crate::engine::{Effect, Engine};
use crate::store::Store;
use crate::world::Now;

/// Requests that may wait their turn. Beyond it their senders wait, and so in the end do the nodes.
const QUEUE: usize = 4096;

type Read = Box<dyn FnOnce(&Engine, Now) + Send>;
type Note = Box<dyn FnOnce(&mut Engine, Now) + Send>;
/// Gives its answer, to be sent once the change is stored.
type Change = Box<dyn FnOnce(&mut Engine, Now) -> Box<dyn FnOnce() + Send> + Send>;

enum Request {
    Read(Read),
    Change(Change),
    Note(Note),
    Stop,
}

#[derive(Debug, thiserror::Error)]
#[error("the coordinator is stopping")]
pub struct Stopping;

#[derive(Clone)]
pub struct Handle {
    requests: mpsc::Sender<Request>,
    version: watch::Receiver<u64>,
}

pub struct Inbox {
    requests: mpsc::Receiver<Request>,
    version: watch::Sender<u64>,
    started: Instant,
}

pub fn channel() -> (Handle, Inbox) {
    let ((requests, receiver), (sender, version)) = (mpsc::channel(QUEUE), watch::channel(0));
    (Handle { requests, version }, Inbox { requests: receiver, version: sender, started: Instant::now() })
}

impl Handle {
    /// Sees only what has been stored.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Engine, Now) -> T + Send + 'static,
    ) -> Result<T, Stopping> {
        let (answer, answered) = oneshot::channel();
        self.send(Request::Read(Box::new(move |engine, now| drop(answer.send(read(engine, now)))))).await?;
        answered.await.map_err(|_| Stopping)
    }

    /// Returns once the change is on disk.
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Engine, Now) -> T + Send + 'static,
    ) -> Result<T, Stopping> {
        let (answer, answered) = oneshot::channel();
        self.send(Request::Change(Box::new(move |engine, now| {
            let result = change(engine, now);
            Box::new(move || drop(answer.send(result)))
        })))
        .await?;
        answered.await.map_err(|_| Stopping)
    }

    /// Queues a change, and does not wait for it.
    pub async fn tell(&self, change: impl FnOnce(&mut Engine, Now) + Send + 'static) -> Result<(), Stopping> {
        self.send(Request::Change(Box::new(move |engine, now| {
            change(engine, now);
            Box::new(|| ())
        })))
        .await
    }

    /// For a change that is not stored, and that no decision depends on.
    pub async fn note(&self, note: impl FnOnce(&mut Engine, Now) + Send + 'static) -> Result<(), Stopping> {
        let (answer, answered) = oneshot::channel();
        let note = move |engine: &mut Engine, now| {
            note(engine, now);
            let _ = answer.send(());
        };
        self.send(Request::Note(Box::new(note))).await?;
        answered.await.map_err(|_| Stopping)
    }

    pub async fn stop(&self) {
        let _ = self.send(Request::Stop).await;
    }

    /// Grows whenever anything may have changed.
    pub fn version(&self) -> watch::Receiver<u64> {
        self.version.clone()
    }

    async fn send(&self, request: Request) -> Result<(), Stopping> {
        self.requests.send(request).await.map_err(|_| Stopping)
    }
}

impl Inbox {
    pub fn now(&self) -> Now {
        Now { wall: jiff::Timestamp::now(), up: self.started.elapsed() }
    }

    /// Blocks until it is told to stop, or the store fails. All requests that are waiting share one commit.
    pub fn run(
        mut self,
        mut engine: Engine,
        mut store: Box<dyn Store>,
        runtime: &tokio::runtime::Handle,
        act: impl Fn(Effect),
    ) -> Result<()> {
        let mut wake = Some(Duration::ZERO);
        let mut batch = Vec::new();
        loop {
            let deadline = self.started + wake.unwrap_or(Duration::from_secs(86_400) + self.started.elapsed());
            let _ = runtime.block_on(async {
                tokio::time::timeout_at(deadline.into(), self.requests.recv_many(&mut batch, QUEUE)).await
            });

            let (mut reads, mut answers, mut stop) = (Vec::new(), Vec::new(), false);
            let now = self.now();
            for request in batch.drain(..) {
                match request {
                    Request::Read(read) => reads.push(read),
                    Request::Change(change) => answers.push(change(&mut engine, now)),
                    Request::Note(note) => note(&mut engine, now),
                    Request::Stop => stop = true,
                }
            }
            if !answers.is_empty() || wake.is_some_and(|wake| wake <= now.up) {
                wake = engine.tick(now);
                let writes = engine.world.take_writes()?;
                if !writes.is_empty() {
                    // Memory is now ahead of the disk, so the only safe way on is a new start from the disk.
                    store.commit(writes).context("cannot write to the store; nothing that was acknowledged is lost")?;
                }
                engine.take_effects().into_iter().for_each(&act);
                answers.into_iter().for_each(|answer| answer());
                self.version.send_modify(|version| *version += 1);
            }
            reads.into_iter().for_each(|read| read(&engine, now));
            if stop {
                return Ok(());
            }
        }
    }
}
