//! The messages for one reader. Each is made only when the one before has been taken.

use std::sync::Arc;
use std::time::Duration;

use axum::response::sse;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::time::sleep;

use super::listing::Sent;
use super::lookout::Latest;
use super::{Ping, Topic};
use crate::daemon::Handle;

const PING_EVERY: Duration = Duration::from_secs(3);
const EVENTS_AT_ONCE: usize = 100;
/// However busy the engine is, a reader asks it for events no more often than this.
const PAUSE_FOR_EVENTS: Duration = Duration::from_millis(50);

/// `None` says that the engine has stopped.
pub type Messages = BoxStream<'static, Option<sse::Event>>;

pub fn message(name: &str, data: &impl serde::Serialize) -> Option<sse::Event> {
    Some(sse::Event::default().event(name).data(serde_json::to_string(data).ok()?))
}

/// Each passes through the engine, so a coordinator that hangs falls silent.
pub fn pings(engine: Handle) -> Messages {
    let ping = async |engine: Handle| {
        sleep(PING_EVERY).await;
        let at = engine.read(|_, now| now.wall).await.ok()?;
        Some((message("ping", &Ping { at }), engine))
    };
    stream::unfold(engine, ping).chain(stream::iter([None])).boxed()
}

pub fn events(engine: Handle, after: u64) -> Messages {
    let batches = stream::unfold((engine, after), |(engine, after)| async move {
        let mut versions = engine.version();
        loop {
            versions.mark_unchanged();
            let newer = engine.read(move |engine, _| {
                // An event that is not stored may be lost, and its ID given to another.
                let newer =
                    engine.world.events.range(after + 1..).filter(|_| engine.world.seen.store_trouble.is_none());
                Vec::from_iter(newer.take(EVENTS_AT_ONCE).map(|(_, event)| event.clone()))
            });
            let newer = newer.await.ok()?;
            if let Some(last) = newer.last().map(|event| event.id) {
                return Some((stream::iter(newer), (engine, last)));
            }
            sleep(PAUSE_FOR_EVENTS).await;
            versions.changed().await.ok()?;
        }
    });
    let messages = batches.flatten().map(|event| Some(message("event", &event)?.id(event.id.to_string())));
    messages.chain(stream::iter([None])).boxed()
}

pub fn changes(topic: Topic, lookout: Arc<Latest>) -> Messages {
    let mut latest = Latest::clone(&lookout);
    latest.mark_changed();
    let messages =
        stream::unfold((lookout, latest, Sent::default()), move |(lookout, mut latest, mut sent)| async move {
            loop {
                // Only the start of a pass marks a listing as seen, so one that comes midway gets a pass of its own.
                if !sent.is_in_a_pass() {
                    latest.changed().await.ok()?;
                }
                let Some(listing) = latest.borrow().clone() else { continue };
                let data = match topic {
                    Topic::Status => listing.only().map(str::to_owned),
                    Topic::Nodes | Topic::Vips => sent.changes(&listing),
                };
                if let Some(data) = data {
                    return Some((Some(sse::Event::default().event(topic.name()).data(data)), (lookout, latest, sent)));
                }
            }
        });
    messages.chain(stream::iter([None])).boxed()
}
