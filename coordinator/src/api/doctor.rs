//! The running coordinator's part in `muster doctor`.

use axum::Json;
use axum::extract::State;
use muster_shared::checkup::Checkup;
use tokio::task::block_in_place;

use super::{Answer, Role, Route, Shared};
use crate::backup::Records;
use crate::doctor::{directory, fleet, network};

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get("/v1/doctor", Role::Admin, "examine", "Has the coordinator test its state and its ports", examine)]
}

async fn examine(State(daemon): Shared) -> Answer<Checkup> {
    let mut checkup = Checkup::default();
    let records = daemon.engine.with_store(Records::of).await?;
    block_in_place(|| match (directory::check(&mut checkup, &daemon.directory), records) {
        (true, Ok(records)) => drop(directory::check_contents(&mut checkup, &daemon.directory, records)),
        (_, Err(error)) => checkup.fault("store", &format!("{error:#}"), "see the coordinator's log"),
        (false, Ok(_)) => {}
    });

    let of_fleet = daemon.engine.read(|engine, _| {
        let (mut checkup, world) = (Checkup::default(), &engine.world);
        network::check_limits(&mut checkup, world.nodes.len());
        fleet::check_records(&mut checkup, world);
        fleet::check_running(&mut checkup, world);
        (checkup, !world.seen.presence.is_empty())
    });
    let ((of_fleet, is_reached), ca) = (of_fleet.await?, daemon.authority.fingerprint());
    let advertised = daemon.all_addresses();
    let (listening, addresses) =
        tokio::join!(network::check_listening(daemon.bound, ca), network::check_addresses(&advertised, ca, is_reached));
    checkup.0.extend([listening, addresses, of_fleet].into_iter().flat_map(|part| part.0));
    Ok(Json(checkup))
}
