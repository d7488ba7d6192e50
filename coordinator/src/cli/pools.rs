//! `muster pools`.

use anyhow::{Context, Result};
use muster_shared::names::Name;

use super::client::Client;
use super::output::{list, or_dash, say, show, table};
use crate::api::views::{Counts, MachineState, MachineView, PoolView};
use crate::world::Lifecycle;

pub async fn run(client: &Client, only: Option<Name>, claimed: bool, json: bool) -> Result<()> {
    let Some(name) = only else {
        return show(json, &client.get::<Vec<_>>(&["pools"]).await?, |pools| print(pools));
    };
    let mut pool = find(client, &name).await?;
    pool.machines.retain(|machine| !claimed || machine.state == MachineState::Claimed);
    show(json, &pool, |pool| match pool.provider {
        Some(_) => print_machines(&pool.machines),
        None => say(format!("Machines join pool {name} with a token; `muster nodes --pool {name}` lists them.")),
    })
}

pub async fn find(client: &Client, name: &Name) -> Result<PoolView> {
    let pools: Vec<PoolView> = client.get(&["pools"]).await?;
    pools
        .into_iter()
        .find(|pool| pool.name == *name)
        .with_context(|| format!("there is no pool {name}; `muster pools` lists them"))
}

fn print(pools: &[PoolView]) {
    let row = |pool: &PoolView| {
        let Counts { total, online, converged, .. } = pool.nodes;
        let provider = pool.provider.as_ref().map_or("(tokens)".to_owned(), ToString::to_string);
        let note = pool
            .reason
            .as_deref()
            .and_then(|reason| reason.lines().next())
            .or((!pool.enforce).then_some("reports only"));
        let machines = or_dash(
            pool.size
                .map(|_| pool.machines.iter().filter(|machine| machine.lifecycle != Some(Lifecycle::Deleted)).count()),
        );
        [
            pool.name.to_string(),
            provider,
            or_dash(pool.size),
            machines,
            total.to_string(),
            online.to_string(),
            converged.to_string(),
            list(note),
        ]
    };
    table("", ["POOL", "PROVIDER", "SIZE", "MACHINES", "NODES", "ONLINE", "CONVERGED", "NOTE"], pools.iter().map(row));
}

fn print_machines(machines: &[MachineView]) {
    let row = |machine: &MachineView| {
        [
            or_dash(Some(&machine.address).filter(|address| !address.is_empty())),
            format!("{:?}", machine.state).to_lowercase(),
            or_dash(machine.node.as_ref()),
            or_dash(machine.lifecycle),
            or_dash(machine.zone.as_ref()),
            list(&machine.reason),
        ]
    };
    table("", ["MACHINE", "STATE", "NODE", "LIFECYCLE", "ZONE", "REASON"], machines.iter().map(row));
}
