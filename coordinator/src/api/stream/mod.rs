//! `GET /v1/stream`: the audit trail and the fleet's changes as server-sent events. Messages and fields are only ever
//! added.

mod listing;
mod lookout;
mod reader;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::ready;

use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::stream::{self, StreamExt};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

pub use self::lookout::Lookouts;
use super::views::{NodeView, StatusView};
use super::vips::VipView;
use super::{Failure, Role, Route, Shared};
use crate::world::Event;

const MOST_READERS: usize = 100;
static READERS: Semaphore = Semaphore::const_new(MOST_READERS);

/// What is sent as it stands now. The audit trail is the only other topic, and is sent as it happened.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Status,
    Nodes,
    Vips,
}

impl Topic {
    const ALL: [Self; 3] = [Self::Status, Self::Nodes, Self::Vips];

    fn name(self) -> &'static str {
        match self {
            Self::Status => "status",
            Self::Nodes => "nodes",
            Self::Vips => "vips",
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct StreamQuery {
    /// Any of `events`, `nodes`, `status` and `vips`, with commas between. Default: `events`.
    topics: Option<String>,
    /// Begin with the events after this ID. The header `Last-Event-ID` overrides it. Default: only new ones.
    after: Option<u64>,
}

/// The data of each type of message.
#[derive(JsonSchema)]
#[schemars(untagged)]
#[expect(dead_code, reason = "it only describes the stream, whose messages are made piecemeal")]
enum StreamMessage {
    /// `hello`
    Hello(Hello),
    /// `ping`
    Ping(Ping),
    /// `event`
    Event(Box<Event>),
    /// `status`
    Status(Box<StatusView>),
    /// `nodes`
    Nodes { changed: Vec<NodeView>, removed: Vec<String>, more: bool },
    /// `vips`
    Vips { changed: Vec<VipView>, removed: Vec<String>, more: bool },
}

#[derive(Serialize, JsonSchema)]
struct Hello {
    #[schemars(with = "crate::world::Moment")]
    at: Timestamp,
    /// That of the newest event so far, or 0.
    last_event_id: u64,
}

#[derive(Serialize, JsonSchema)]
struct Ping {
    #[schemars(with = "crate::world::Moment")]
    at: Timestamp,
}

pub(super) fn routes() -> Vec<Route> {
    let summary = "Follows the audit trail, the nodes, the status and the VIPs as server-sent events";
    vec![
        Route::get("/v1/stream", Role::Read, "stream", summary, open)
            .answers_with::<StreamMessage>("text/event-stream"),
    ]
}

async fn open(
    State(daemon): Shared,
    headers: HeaderMap,
    Query(query): Query<StreamQuery>,
) -> Result<Response, Failure> {
    let mut names = BTreeSet::from_iter(query.topics.as_deref().unwrap_or("events").split(',').map(str::trim));
    let wants_events = names.remove("events");
    let topics = Vec::from_iter(Topic::ALL.into_iter().filter(|topic| names.remove(topic.name())));
    if let Some(name) = names.first() {
        let why = format!("there is no topic {name:?}; there are events, nodes, status and vips");
        return Err(Failure(StatusCode::BAD_REQUEST, why));
    }
    let after = last_event_id(&headers)?.or(query.after);
    let place = READERS.try_acquire().map_err(|_| {
        Failure(StatusCode::TOO_MANY_REQUESTS, format!("{MOST_READERS} streams are open, which is the most"))
    })?;

    let hello = daemon.engine.read(|engine, now| Hello {
        at: now.wall,
        last_event_id: engine.world.events.keys().next_back().copied().unwrap_or(0),
    });
    let hello = hello.await?;
    // A restore sets the IDs back, and a reader from before it must not wait for them to catch up.
    let after = after.unwrap_or(u64::MAX).min(hello.last_event_id);
    let mut sources = vec![reader::pings(daemon.engine.clone())];
    sources.extend(wants_events.then(|| reader::events(daemon.engine.clone(), after)));
    sources.extend(topics.into_iter().map(|topic| reader::changes(topic, daemon.lookouts.join(&daemon, topic))));

    let hello = reader::message("hello", &hello).map(|hello| hello.id(after.to_string()));
    let messages = stream::iter([hello]).chain(stream::select_all(sources));
    let messages = messages.scan(place, |_, message| ready(message.map(Ok::<_, Infallible>)));
    // Or nginx would hold the messages back.
    Ok(([("x-accel-buffering", "no")], Sse::new(messages)).into_response())
}

fn last_event_id(headers: &HeaderMap) -> Result<Option<u64>, Failure> {
    let given = headers.get("last-event-id").filter(|id| !id.is_empty());
    let refusal = || Failure(StatusCode::BAD_REQUEST, "Last-Event-ID is not the ID of an event".into());
    given.map(|id| id.to_str().ok().and_then(|id| id.parse().ok()).ok_or_else(refusal)).transpose()
}
