//! `/metrics`.

use axum::extract::{ConnectInfo, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

use super::callers::Peer;
use super::{Failure, Role, Route, Shared};
use crate::metrics::{self, Sheet};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/metrics", Role::Read, "get_metrics", "Gives metrics for Prometheus", scrape).answers("text/plain"),
    ]
}

/// The leader answers for a follower too, since only it can check the token, but then with the follower's series alone.
async fn scrape(State(daemon): Shared, ConnectInfo(peer): ConnectInfo<Peer>) -> Result<Response, Failure> {
    let members = daemon.cluster.as_ref().map(|cluster| cluster.members());
    let sheet = if let Peer::Http { relayed_by: Some(follower) } = peer {
        let follower = members.iter().flatten().find(|member| *member.name == *follower);
        let mut sheet = Sheet::default();
        sheet.add_coordinator(follower.map(|member| (&*member.version, &member.commit)), false);
        sheet
    } else {
        let mut sheet = daemon.engine.read(|engine, _| Sheet::of_fleet(engine)).await?;
        sheet.add_coordinator(Some((daemon.stamp.version.as_str(), &daemon.stamp.commit)), true);
        sheet.gauge("coordinators", "The coordinators that are up", members.map_or(1, |members| members.len()));
        sheet
    };
    Ok(([(CONTENT_TYPE, metrics::CONTENT_TYPE)], sheet.to_string()).into_response())
}
