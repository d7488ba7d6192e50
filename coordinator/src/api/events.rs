//! The route that gives the audit trail.

use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Answer, LONG_POLL, Role, Route, Shared};
use crate::world::{Event, World};

/// However busy the engine is, a caller that waits costs it a look only this often.
const PAUSE: Duration = Duration::from_millis(50);

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get("/v1/events", Role::Read, "list_events", "Lists events, oldest first", events)]
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EventsQuery {
    /// Give the events after the one with this ID, and wait up to 20 s for the first.
    after: Option<u64>,
    /// Give only this many: the next ones with `after`, and else the latest.
    limit: Option<usize>,
    /// Give only those about this node, which may have left.
    node: Option<String>,
}

fn find(world: &World, EventsQuery { after, limit, node }: EventsQuery) -> Vec<Event> {
    let name = node.as_deref().map(|typed| world.find_node(typed).map_or(typed, |node| node.name.as_str()));
    let is_wanted = |event: &&Event| {
        name.is_none_or(|name| event.node.as_ref().is_some_and(|own| own.as_str().eq_ignore_ascii_case(name)))
    };
    let newer = world.events.range(after.map_or(0, |after| after.saturating_add(1))..);
    let wanted = Vec::from_iter(newer.map(|(_, event)| event).filter(is_wanted));
    let limit = limit.unwrap_or(usize::MAX);
    let passed_over = if after.is_some() { 0 } else { wanted.len().saturating_sub(limit) };
    wanted.into_iter().skip(passed_over).take(limit).cloned().collect()
}

async fn events(State(daemon): Shared, Query(query): Query<EventsQuery>) -> Answer<Vec<Event>> {
    let (mut versions, deadline) = (daemon.engine.version(), Instant::now() + LONG_POLL);
    loop {
        versions.mark_unchanged();
        let asked = query.clone();
        let events = daemon.engine.read(move |engine, _| find(&engine.world, asked)).await?;
        if !events.is_empty() || query.after.is_none() {
            return Ok(Json(events));
        }
        let news = async { tokio::join!(sleep(PAUSE), versions.changed()).1 };
        if !matches!(timeout_at(deadline, news).await, Ok(Ok(()))) {
            return Ok(Json(events));
        }
    }
}
