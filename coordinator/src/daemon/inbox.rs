//! The thread that owns the engine: it takes requests, stores what they changed, and only then answers and acts.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{mpsc, watch};

use super::handle::{QUEUE, Unavailable};
use crate::engine::{Effect, Engine};
use crate::store::{Deposed, Store, Write};
use crate::world::{EventKind, Now};

/// How often a store that has failed is tried again.
const RETRY: Duration = Duration::from_millis(500);

/// Is told whether the change has been stored.
pub(super) type Answer = Box<dyn FnOnce(Result<(), Unavailable>) + Send>;
type Read = Box<dyn FnOnce(&Engine, Now) + Send>;
type Change = Box<dyn FnOnce(Result<&mut Engine, Unavailable>, Now) -> Answer + Send>;
type Observe = Box<dyn FnOnce(&mut Engine, Now) -> Answer + Send>;
type Note = Box<dyn FnOnce(&mut Engine, Now) + Send>;
type WithStore = Box<dyn FnOnce(&mut dyn Store) + Send>;

pub(super) enum Request {
    Read(Read),
    Change(Change),
    Observe(Observe),
    Note(Note),
    Store(WithStore),
    Stop,
}

pub struct Inbox {
    requests: mpsc::Receiver<Request>,
    version: watch::Sender<u64>,
    started: Instant,
    outage: Option<Outage>,
}

/// The store fails, so memory is ahead of it. The engine decides nothing and its effects wait. Its timers stand still
/// too, or it would blame nodes for not taking states that were never sent.
struct Outage {
    up: Duration,
    cause: String,
    unstored: BTreeMap<String, Option<Vec<u8>>>,
    retry_at: Instant,
}

impl Inbox {
    pub(super) fn new(requests: mpsc::Receiver<Request>, version: watch::Sender<u64>) -> Self {
        Self { requests, version, started: Instant::now(), outage: None }
    }

    pub fn now(&self) -> Now {
        let up = self.outage.as_ref().map_or_else(|| self.started.elapsed(), |outage| outage.up);
        Now { wall: jiff::Timestamp::now(), up }
    }

    /// Blocks until it is told to stop, or is [`Deposed`]. All requests that are waiting share one commit.
    pub fn run(
        mut self,
        mut engine: Engine,
        mut store: Box<dyn Store>,
        runtime: &tokio::runtime::Handle,
        act: impl Fn(Effect),
    ) -> Result<()> {
        let mut wake = Some(Duration::ZERO);
        let (mut batch, began) = (Vec::new(), Instant::now());
        loop {
            let deadline = match &self.outage {
                Some(outage) => outage.retry_at,
                None => self.started + wake.unwrap_or(Duration::from_secs(86_400) + self.started.elapsed()),
            };
            let _ = runtime.block_on(async {
                tokio::time::timeout_at(deadline.into(), self.requests.recv_many(&mut batch, QUEUE)).await
            });
            // An operator who has just made room should not be turned away.
            let is_asked = batch.iter().any(|request| matches!(request, Request::Change(_)));
            if self.outage.as_ref().is_some_and(|outage| is_asked || outage.retry_at <= Instant::now()) {
                self.catch_up(&mut engine, &mut *store)?;
                wake = Some(Duration::ZERO);
            }

            let (mut reads, mut answers, mut stop) = (Vec::new(), Vec::new(), false);
            let now = self.now();
            let clock_was_set = engine.follow_clock(began.elapsed(), now);
            for request in batch.drain(..) {
                match (request, &self.outage) {
                    (Request::Read(read), _) => reads.push(read),
                    (Request::Change(change), None) => answers.push(change(Ok(&mut engine), now)),
                    (Request::Change(change), Some(outage)) => {
                        answers.push(change(Err(Unavailable::Refused(outage.cause.clone())), now))
                    }
                    (Request::Observe(observe), _) => answers.push(observe(&mut engine, now)),
                    (Request::Note(note), _) => note(&mut engine, now),
                    (Request::Store(work), _) => work(&mut *store),
                    (Request::Stop, _) => stop = true,
                }
            }
            let is_due = !answers.is_empty() || clock_was_set || wake.is_some_and(|wake| wake <= now.up);
            if is_due && self.outage.is_none() {
                wake = engine.tick(now);
                let writes = engine.world.take_writes()?;
                self.commit(&mut engine, &mut *store, writes, now)?;
            }
            let stored = self.outage.as_ref().map_or(Ok(()), |outage| Err(Unavailable::Unstored(outage.cause.clone())));
            if is_due {
                if stored.is_ok() {
                    engine.take_effects().into_iter().for_each(&act);
                }
                answers.into_iter().for_each(|answer| answer(stored.clone()));
                self.version.send_modify(|version| *version += 1);
            }
            reads.into_iter().for_each(|read| read(&engine, now));
            if stop {
                return Ok(());
            }
        }
    }

    /// A failure begins an outage, or prolongs it.
    fn commit(&mut self, engine: &mut Engine, store: &mut dyn Store, writes: Vec<Write>, now: Now) -> Result<()> {
        if writes.is_empty() {
            return Ok(());
        }
        match store.commit(writes.clone()) {
            Ok(()) => {}
            Err(error) if error.is::<Deposed>() => return Err(error),
            Err(error) => {
                let cause = format!("{error:#}");
                if engine.world.seen.store_trouble.replace(cause.clone()).as_ref() != Some(&cause) {
                    tracing::error!("cannot write to the store: {cause}; changes are refused until that works again");
                }
                let unstored = writes.into_iter().collect();
                self.outage = Some(Outage { up: now.up, cause, unstored, retry_at: Instant::now() + RETRY });
            }
        }
        Ok(())
    }

    fn catch_up(&mut self, engine: &mut Engine, store: &mut dyn Store) -> Result<()> {
        let now = self.now();
        let Some(Outage { cause, mut unstored, .. }) = self.outage.take() else { return Ok(()) };
        unstored.extend(engine.world.take_writes()?);
        self.commit(engine, store, unstored.into_iter().collect(), now)?;
        if self.outage.is_none() {
            self.started = Instant::now().checked_sub(now.up).unwrap_or(self.started);
            engine.world.seen.store_trouble = None;
            let message = format!("the store works again, after: {cause}");
            engine.world.record(now, EventKind::Coordinator, None, None, &message);
        }
        Ok(())
    }
}
