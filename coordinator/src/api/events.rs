//! The route that gives the audit trail.

use axum::Json;
use axum::extract::{Query, State};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::{Answer, LONG_POLL, Role, Route, Shared};
use crate::world::Event;

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get("/v1/events", Role::Read, "list_events", "Lists events, oldest first", events)]
}

#[derive(Deserialize, JsonSchema)]
struct EventsQuery {
    /// Give the events after the one with this ID, and wait up to 20 s for the first.
    after: Option<u64>,
    /// Give only this many of the latest.
    limit: Option<usize>,
    /// Give only those about this node.
    node: Option<String>,
}

async fn events(
    State(daemon): Shared,
    Query(EventsQuery { after, limit, node }): Query<EventsQuery>,
) -> Answer<Vec<Event>> {
    let (mut versions, deadline) = (daemon.engine.version(), Instant::now() + LONG_POLL);
    loop {
        versions.mark_unchanged();
        let node = node.clone();
        let events = daemon.engine.read(move |engine, _| {
            let newer =
                engine.world.events.range(after.map_or(0, |after| after.saturating_add(1))..).map(|(_, event)| event);
            let chosen = newer.filter(|event| {
                node.as_ref()
                    .is_none_or(|node| event.node.as_ref().is_some_and(|own| own.as_str().eq_ignore_ascii_case(node)))
            });
            chosen.rev().take(limit.unwrap_or(usize::MAX)).cloned().collect()
        });
        let mut events: Vec<Event> = events.await?;
        if !events.is_empty()
            || after.is_none()
            || !matches!(timeout_at(deadline, versions.changed()).await, Ok(Ok(())))
        {
            events.reverse();
            return Ok(Json(events));
        }
    }
}
