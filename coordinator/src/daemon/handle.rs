//! The handle through which everything reaches the thread that owns the engine.

use tokio::sync::{mpsc, oneshot, watch};

use super::inbox::{Answer, Inbox, Request};
use crate::engine::Engine;
use crate::store::Store;
use crate::world::Now;

/// Requests that may wait their turn. Beyond it their senders wait, and so in the end do the nodes.
pub(super) const QUEUE: usize = 4096;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Unavailable {
    #[error(
        "the coordinator is stopping, or no longer leads; `muster status` says more, and whether a change was made"
    )]
    Stopping,
    #[error("the coordinator cannot store changes, so nothing was changed: {0}")]
    Refused(String),
    #[error(
        "the coordinator cannot store this change: {0}; no node has heard of it, \
         and it takes effect once it can be stored, unless the coordinator stops first"
    )]
    Unstored(String),
}

#[derive(Clone)]
pub struct Handle {
    requests: mpsc::Sender<Request>,
    version: watch::Receiver<u64>,
}

pub fn channel() -> (Handle, Inbox) {
    let ((requests, receiver), (sender, version)) = (mpsc::channel(QUEUE), watch::channel(0));
    (Handle { requests, version }, Inbox::new(receiver, sender))
}

impl Handle {
    /// Sees only what has been stored, for as long as the store works.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Engine, Now) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.ask(|answer| Request::Read(Box::new(move |engine, now| drop(answer.send(read(engine, now)))))).await
    }

    /// Returns once the change is stored. While the store fails, it is refused.
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Engine, Now) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        let request = |answer: oneshot::Sender<_>| {
            Request::Change(Box::new(move |engine, now| -> Answer {
                let result = engine.map(|engine| change(engine, now));
                Box::new(move |stored| drop(answer.send(result.and_then(|result| stored.map(|()| result)))))
            }))
        };
        self.ask(request).await?
    }

    /// Takes in what a node says. Returns once that is stored, or has failed to be: the node says it again on its
    /// next link, and must carry on while the store fails.
    pub async fn observe<T: Send + 'static>(
        &self,
        observe: impl FnOnce(&mut Engine, Now) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        let request = |answer: oneshot::Sender<_>| {
            Request::Observe(Box::new(move |engine, now| -> Answer {
                let result = observe(engine, now);
                Box::new(move |_| drop(answer.send(result)))
            }))
        };
        self.ask(request).await
    }

    /// Like [`Self::observe`], but does not wait.
    pub async fn tell(&self, observe: impl FnOnce(&mut Engine, Now) + Send + 'static) -> Result<(), Unavailable> {
        self.send(Request::Observe(Box::new(move |engine, now| {
            observe(engine, now);
            Box::new(drop)
        })))
        .await
    }

    /// For a change that is not stored, and that no decision depends on.
    pub async fn note<T: Send + 'static>(
        &self,
        note: impl FnOnce(&mut Engine, Now) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.ask(|answer| Request::Note(Box::new(move |engine, now| drop(answer.send(note(engine, now)))))).await
    }

    /// Runs between two commits, and keeps the engine waiting.
    pub async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Store) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.ask(|answer| Request::Store(Box::new(move |store| drop(answer.send(work(store)))))).await
    }

    pub async fn stop(&self) {
        let _ = self.send(Request::Stop).await;
    }

    /// Grows whenever anything may have changed.
    pub fn version(&self) -> watch::Receiver<u64> {
        self.version.clone()
    }

    async fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request) -> Result<T, Unavailable> {
        let (answer, answered) = oneshot::channel();
        self.send(request(answer)).await?;
        answered.await.map_err(|_| Unavailable::Stopping)
    }

    async fn send(&self, request: Request) -> Result<(), Unavailable> {
        self.requests.send(request).await.map_err(|_| Unavailable::Stopping)
    }
}
