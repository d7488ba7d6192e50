//! What the API says of cloud pools.

use muster_shared::names::Name;

use super::views::{MachineState, MachineView};
use crate::fleet::cloud::CloudPool;
use crate::plan::cloud::{self, size};
use crate::providers::cloud::CloudError;
use crate::world::{Calls, Lifecycle, Node, ServerRecord, World};

/// `None` for a machine that joined with a token.
pub fn lifecycle(world: &World, node: &Node) -> Option<Lifecycle> {
    Some(match (world.servers.get(&node.id), &node.claim) {
        (None, None) => return None,
        _ if node.leaving => Lifecycle::Draining,
        (Some(server), _) => server.lifecycle,
        (_, Some(_)) if node.is_managed() => Lifecycle::Ready,
        (_, Some(claim)) if claim.installed => Lifecycle::Joining,
        (_, Some(claim)) => match world.seen.visits.get(&claim.access.machine()).and_then(|visit| visit.trouble()) {
            Some(_) => Lifecycle::Failed,
            None => Lifecycle::Provisioning,
        },
    })
}

fn trouble<'a>(world: &'a World, node: &muster_shared::names::NodeId, server: &ServerRecord) -> Option<&'a CloudError> {
    let of_polls = || world.seen.clouds.watches.get(&server.account.key())?.calls.error.as_ref();
    world.seen.clouds.servers.get(node).and_then(|progress| progress.calls.error.as_ref()).or_else(of_polls)
}

/// A pool's servers, those that were deleted in the last day among them, and its account's leftovers.
pub fn machines(world: &World, name: &Name, pool: &CloudPool) -> Vec<MachineView> {
    let servers = world
        .servers
        .iter()
        .filter(|(_, server)| server.pool == *name && (server.is_real() || server.lifecycle != Lifecycle::Deleted));
    let mut views: Vec<_> = servers
        .map(|(id, server)| {
            let node = world.nodes.get(id);
            let reason = match server.lifecycle {
                Lifecycle::Deleted => {
                    server.holds_place.then(|| "its place stays empty until the next apply".to_owned())
                }
                _ if server.is_being_removed() => trouble(world, id, server).map(ToString::to_string),
                _ => server.hindrance().map(str::to_owned),
            };
            MachineView {
                address: server.id.as_ref().map_or(String::new(), ToString::to_string),
                state: match node {
                    Some(node) if !node.leaving => MachineState::Claimed,
                    _ if server.lifecycle == Lifecycle::Deleted => MachineState::Unclaimed,
                    _ => MachineState::Releasing,
                },
                lifecycle: node.and_then(|node| lifecycle(world, node)).or(Some(server.lifecycle)),
                node: Some(node.map_or(&server.name, |node| &node.name).clone()),
                zone: Some(server.zone.clone()),
                reason,
            }
        })
        .collect();
    views.sort_by_key(|view| {
        (view.state == MachineState::Unclaimed, view.node.as_ref().map(|name| (name.as_str().len(), name.clone())))
    });
    views.extend(cloud::leftovers(world, &pool.account.key()).0.into_iter().map(|server| MachineView {
        address: server.id.to_string(),
        state: MachineState::Leftover,
        lifecycle: None,
        node: None,
        zone: server.zone.as_ref().and_then(|zone| zone.parse().ok()),
        reason: Some(format!("{} carries this fleet's marker, and is in none of its records", server.name)),
    }));
    views
}

pub fn stoppage(world: &World, pool: &Name) -> Option<String> {
    let Some((name, why)) = size::failure(world, pool) else { return cloud::strays::stoppage(world, pool) };
    Some(format!(
        "pool {pool} orders no more machines, because {name} failed: {why}; the next `muster apply` tries again"
    ))
}

/// What the clouds are being asked to do, and as `Err` what they will not do. Nodes tell of their own servers.
pub fn work(world: &World) -> Vec<Result<String, String>> {
    let outcome = |what: String, error: Option<&CloudError>, next: &str| match error {
        Some(CloudError::Permanent(why)) => Err(format!("{what} failed: {why}{next}")),
        Some(error) => Ok(format!("{what}: {error}")),
        None => Ok(what),
    };
    let mut work = Vec::new();
    for (id, server) in world.servers.iter().filter(|(_, server)| server.is_being_removed()) {
        let verb = if server.lifecycle == Lifecycle::Deleting { "deleting" } else { "shutting down" };
        let next = format!("; to give up, `muster node forget {}`", server.name);
        work.push(outcome(format!("{verb} the server of {}", server.name), trouble(world, id, server), &next));
    }
    for (vip, record) in world.floating_ips.iter().filter(|(_, record)| !record.current || !record.unswept.is_empty()) {
        let verb = if record.source.is_some() { "getting" } else { "releasing" };
        let error = world.seen.clouds.floating.get(vip).and_then(|calls: &Calls| calls.error.as_ref());
        work.push(outcome(format!("{verb} the floating IP of VIP {vip}"), error, ""));
    }
    for (fleet, (name, pool)) in
        world.fleet().into_iter().flat_map(|fleet| fleet.cloud_pools().map(move |pool| (fleet, pool)))
    {
        let servers = world.nodes_in(fleet, name).filter_map(|node| world.servers.get(&node.id));
        let outdated = servers
            .filter(|server| server.is_outdated(pool) && fleet.pools.get(name).is_some_and(|pool| !pool.protect))
            .count();
        match (stoppage(world, name), size::lack(world, fleet, name, pool), outdated) {
            (Some(stoppage), ..) => work.push(Err(stoppage)),
            (None, 0, 0) => {}
            _ if world.control.frozen_by.is_some() => work.push(Ok(crate::plan::wait::Wait::Frozen.to_string())),
            (None, lack, outdated) => {
                work.push(Ok(format!("pool {name} has {} machine(s) to make or replace", lack + outdated)))
            }
        }
    }
    work
}

/// For `muster status`.
pub fn problems(world: &World) -> Vec<String> {
    let mut problems: Vec<_> = work(world).into_iter().filter_map(Result::err).collect();
    for (key, account) in cloud::accounts(world) {
        // An account that has nothing left is watched for another day, and may be closed meanwhile.
        let is_in_use =
            world.fleet().is_some_and(|fleet| fleet.cloud_pools().any(|(_, pool)| pool.account.key() == key))
                || world
                    .servers
                    .values()
                    .any(|server| server.lifecycle != Lifecycle::Deleted && server.account.key() == key);
        let error =
            world.seen.clouds.watches.get(&key).and_then(|watch| watch.calls.error.as_ref()).filter(|_| is_in_use);
        problems.extend(error.map(|error| format!("provider {} cannot be asked: {error}", account.name)));
        let (servers, addresses) = cloud::leftovers(world, &key);
        let servers = servers.iter().map(|server| format!("server {} ({})", server.id, server.name));
        let all = servers.chain(addresses.iter().map(|ip| format!("floating IP {}", ip.address)));
        problems.extend(all.map(|what| {
            format!(
                "leftover at {}: {what} carries this fleet's marker, is in none of its records, and is left alone",
                account.name
            )
        }));
    }
    let unlisted = world.servers.iter().filter(|(id, server)| {
        server.lifecycle == Lifecycle::Ready && server.hindrance().is_some() && world.seen.presence.contains_key(*id)
    });
    problems.extend(unlisted.map(|(_, server)| {
        format!("{} is online, yet at {}: {}", server.name, server.account.name, server.hindrance().unwrap_or_default())
    }));
    problems
}
