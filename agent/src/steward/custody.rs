//! Gets desired states onto the disk, and keeps trying when the disk will not have them.

use std::time::Duration;

use anyhow::{Context, Result};
use muster_shared::desired::Desired;
use muster_shared::names::NodeId;
use muster_shared::report::Received;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::mandate::{Admission, Mandate};
use crate::blobs::Blobs;
use crate::layout::Layout;
use crate::record::Record;

const RETRY: Duration = Duration::from_secs(3);

pub struct Custody {
    layout: Layout,
    blobs: Blobs,
    pub mandate: Option<Mandate>,
    /// The file is there and cannot be read. It is never overwritten.
    unreadable: bool,
    /// The mandate's trial has moved on in memory only.
    unsaved: bool,
    /// A state that is not in force, because it is not on disk.
    waiting: Option<(NodeId, Box<Desired>)>,
    pub failure: Option<String>,
    pub retry_at: Option<Instant>,
}

impl Custody {
    pub fn open(layout: Layout, blobs: Blobs) -> Self {
        let mut custody = Self {
            layout,
            blobs,
            mandate: None,
            unreadable: true,
            unsaved: false,
            waiting: None,
            failure: None,
            retry_at: None,
        };
        let read = custody.read();
        custody.note(read);
        custody
    }

    fn read(&mut self) -> Result<()> {
        self.mandate = Mandate::read(&self.layout)?;
        self.unreadable = false;
        Ok(())
    }

    fn note(&mut self, result: Result<()>) {
        let failure = result.err().map(|error| format!("{error:#}"));
        if let Some(failure) = failure.as_ref().filter(|_| failure != self.failure) {
            tracing::error!("{failure}");
        }
        self.retry_at = (failure.is_some() || self.unsaved).then(|| Instant::now() + RETRY);
        self.failure = failure;
    }

    /// The last state that came and was not refused.
    pub fn about(&self) -> Option<Received> {
        let waiting = self.waiting.as_ref().map(|(_, desired)| &desired.header);
        let waiting = waiting.map(|header| Received { generation: header.generation, digest: header.digest });
        waiting.or(self.mandate.as_ref().map(Mandate::received))
    }

    /// Says whether another state is in force now.
    pub async fn receive(&mut self, node: NodeId, desired: Box<Desired>) -> bool {
        self.waiting = Some((node, desired));
        self.catch_up().await
    }

    /// Stores whatever is not on disk yet, and says whether another state is in force now.
    pub async fn catch_up(&mut self) -> bool {
        let mut changed = false;
        let stored = self.store(&mut changed).await;
        self.note(stored);
        changed
    }

    async fn store(&mut self, changed: &mut bool) -> Result<()> {
        if self.unreadable {
            self.read()?;
            *changed = true;
        }
        if self.unsaved {
            self.save_trial();
        }
        let Some((node, desired)) = &self.waiting else { return Ok(()) };
        let (mandate, is_change) = match Mandate::admit(self.mandate.as_ref(), node, desired) {
            Admission::Changed(mandate) => (mandate, true),
            Admission::Restamped(mandate) => (mandate, false),
            refused => {
                if refused == Admission::Older {
                    tracing::warn!(
                        "ignoring a desired state older than the stored one: {:?}",
                        desired.header.generation
                    );
                }
                self.waiting = None;
                return Ok(());
            }
        };
        let (layout, blobs, inline) = (self.layout.clone(), self.blobs.clone(), desired.inline.clone());
        // Power fails in between: the old state stands, and the new contents are collected.
        let written =
            spawn_blocking(move || blobs.put_all(&inline).and_then(|()| mandate.write(&layout)).map(|()| mandate));
        self.mandate = Some(written.await?.context("cannot store the desired state, so the one before it stays")?);
        (self.waiting, self.unsaved) = (None, false);
        *changed |= is_change;
        Ok(())
    }

    /// A node that is cut off must save itself on a full disk too, so a trial goes on whether this works or not.
    pub fn save_trial(&mut self) {
        let failed = self.mandate.as_ref().and_then(|mandate| mandate.write(&self.layout).err());
        if let Some(error) = failed.as_ref().filter(|_| !self.unsaved) {
            tracing::warn!("{error}");
            self.retry_at = Some(Instant::now() + RETRY);
        }
        self.unsaved = failed.is_some();
    }

    /// Drops the desired state from memory.
    pub fn abandon(&mut self) {
        (self.mandate, self.waiting, self.unreadable, self.unsaved) = (None, None, false, false);
        self.note(Ok(()));
    }
}
