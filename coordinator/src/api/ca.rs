//! Routes that show and rotate the fleet's CAs.

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::names::Hostname;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller, Role, Route, Shared};
use crate::world::{Moment, World};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CaView {
    pub number: usize,
    pub fingerprint: Hash,
    #[schemars(with = "Moment")]
    pub created_at: Timestamp,
    pub state: CaState,
    /// How many nodes trust it.
    pub nodes: usize,
    /// In PEM form.
    pub certificate: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CaState {
    Current,
    /// Its key is gone, and the certificates that it gave to nodes are still taken.
    Accepted,
    Retired,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CaStatus {
    /// Oldest first.
    pub authorities: Vec<CaView>,
    /// The nodes that still trust an older CA.
    pub behind: Vec<Hostname>,
}

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/ca", Role::Read, "get_ca", "Lists the fleet's CAs, and the nodes that are behind", status),
        Route::post("/v1/ca/rotate", Role::Admin, "rotate_ca", "Makes a new CA", rotate),
        Route::post("/v1/ca/retire", Role::Admin, "retire_cas", "Accepts no certificate from an older CA", retire),
    ]
}

async fn status(State(daemon): Shared) -> Answer<CaStatus> {
    Ok(Json(daemon.engine.read(|engine, _| ca_status(&engine.world)).await?))
}

async fn rotate(State(daemon): Shared, Caller { author, .. }: Caller) -> Answer<CaStatus> {
    let rotated =
        daemon.engine.change(move |engine, now| engine.rotate_ca(&author, now).map(|()| ca_status(&engine.world)));
    Ok(Json(rotated.await??))
}

async fn retire(State(daemon): Shared, Caller { author, .. }: Caller) -> Answer<CaStatus> {
    let retired = daemon.engine.change(move |engine, now| {
        engine.retire_cas(&author, now);
        ca_status(&engine.world)
    });
    Ok(Json(retired.await?))
}

fn ca_status(world: &World) -> CaStatus {
    let current = world.keys.current();
    let pins = || world.nodes.values().filter_map(|node| Some((node, node.credential?.ca)));
    let authorities = (1..).zip(&world.keys.authorities).map(|(number, ca)| {
        let fingerprint = ca.fingerprint();
        let state = match ca.retired {
            _ if Some(fingerprint) == current => CaState::Current,
            false => CaState::Accepted,
            true => CaState::Retired,
        };
        let nodes = pins().filter(|(_, pin)| *pin == fingerprint).count();
        CaView { number, fingerprint, created_at: ca.created_at, state, nodes, certificate: ca.pem() }
    });
    let mut behind: Vec<_> =
        pins().filter(|(_, pin)| Some(*pin) != current).map(|(node, _)| node.name.clone()).collect();
    behind.sort();
    CaStatus { authorities: authorities.collect(), behind }
}
