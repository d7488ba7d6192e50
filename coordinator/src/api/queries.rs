//! Routes that change nothing.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::views::*;
use super::{Answer, Shared, show};
use crate::engine::{Engine, Refusal};
use crate::world::Event;

/// How long a request that waits for news is held.
const LONG_POLL: Duration = Duration::from_secs(20);
const PAUSE_FOR_A_NODE: Duration = Duration::from_micros(30);

pub async fn status(State(daemon): Shared) -> Answer<StatusView> {
    let coordinator = CoordinatorView {
        commit: daemon.stamp.commit.clone(),
        version: daemon.stamp.version.clone(),
        addresses: daemon.addresses.clone(),
    };
    let members = daemon.cluster.as_ref().map_or_else(Vec::new, |cluster| cluster.members());
    let status = daemon.engine.read(|engine, _| StatusView {
        coordinators: super::coordinators::list(&engine.world, members),
        ..show::status(engine, coordinator)
    });
    let mut status = status.await?;
    status.problems.extend(daemon.cluster.iter().flat_map(|cluster| cluster.problems()));
    Ok(Json(status))
}

pub async fn nodes(State(daemon): Shared) -> Answer<Vec<NodeView>> {
    Ok(Json(daemon.engine.read(|engine, _| show::nodes(&engine.world)).await?))
}

pub async fn node(State(daemon): Shared, Path(name): Path<String>) -> Answer<NodeDetail> {
    let detail = daemon
        .engine
        .read(move |engine, _| engine.node_named(&name).map(|node| show::node_detail(&engine.world, node)));
    let mut detail = detail.await??;
    let own = daemon.cluster.as_ref().filter(|_| detail.node.online).map(|cluster| cluster.me.name.clone());
    detail.coordinator = detail.coordinator.or(own);
    Ok(Json(detail))
}

pub async fn pools(State(daemon): Shared) -> Answer<Vec<PoolView>> {
    Ok(Json(daemon.engine.read(|engine, _| show::pools(&engine.world)).await?))
}

pub async fn vips(State(daemon): Shared) -> Answer<Vec<super::vips::VipView>> {
    Ok(Json(daemon.engine.read(|engine, _| super::vips::all(&engine.world)).await?))
}

pub async fn tokens(State(daemon): Shared) -> Answer<Vec<TokenView>> {
    Ok(Json(daemon.engine.read(|engine, now| show::tokens(&engine.world, now)).await?))
}

pub async fn releases(State(daemon): Shared) -> Answer<Vec<ReleaseView>> {
    let releases = daemon.engine.read(|engine, _| {
        engine.world.releases.values().map(|release| show::release(&engine.world, release)).collect()
    });
    let mut releases: Vec<ReleaseView> = releases.await?;
    releases.sort_by_key(|release| release.added_at);
    Ok(Json(releases))
}

pub async fn history(State(daemon): Shared) -> Answer<Vec<RolloutView>> {
    let history = daemon.engine.read(|engine, _| {
        engine.world.revisions.values().filter_map(|revision| show::rollout(engine, revision)).collect()
    });
    Ok(Json(history.await?))
}

pub async fn rollout(State(daemon): Shared) -> Answer<Option<RolloutView>> {
    Ok(Json(daemon.engine.read(|engine, _| show::rollout(engine, engine.world.latest()?.0)).await?))
}

#[derive(Deserialize)]
pub struct ProgressQuery {
    /// Wait until the version is another than this.
    after: Option<u64>,
    #[serde(default)]
    all: bool,
}

pub async fn progress(
    State(daemon): Shared,
    Path(number): Path<u64>,
    Query(query): Query<ProgressQuery>,
) -> Answer<Progress> {
    let mut versions = daemon.engine.version();
    let asked = Instant::now();
    let _ = timeout_at(asked + LONG_POLL, versions.wait_for(|version| Some(*version) != query.after)).await;
    // An answer takes a look at every node. So a large fleet's comes when the rollout ends, or else after a pause.
    let look = move |engine: &Engine, _| {
        let is_open = engine.world.rollouts.get(&number).is_some_and(|rollout| rollout.state.is_open());
        (is_open, PAUSE_FOR_A_NODE * engine.world.nodes.len() as u32)
    };
    let (was_open, pause) = daemon.engine.read(look).await?;
    while query.after.is_some() && (!was_open || daemon.engine.read(look).await?.0) {
        if Instant::now() >= asked + pause || !matches!(timeout_at(asked + pause, versions.changed()).await, Ok(Ok(())))
        {
            break;
        }
    }
    let progress = daemon.engine.read(move |engine, _| {
        let version = *versions.borrow();
        show::progress(engine, engine.world.revisions.get(&number)?, version, query.all)
    });
    Ok(Json(progress.await?.ok_or_else(|| Refusal::NotFound(format!("there is no revision {number}")))?))
}

#[derive(Deserialize)]
pub struct EventsQuery {
    /// Wait for events after this one, and give them all.
    after: Option<u64>,
    /// Otherwise, give this many of the latest.
    limit: Option<usize>,
    node: Option<String>,
}

pub async fn events(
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
