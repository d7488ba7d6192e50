//! What the API says of VIPs. Fields are only ever added.

use std::net::{IpAddr, SocketAddr};

use axum::Json;
use axum::extract::State;
use muster_shared::names::{Hostname, Name};
use muster_shared::report::{VrrpState, VrrpStatus};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Role, Route, Shared};
use crate::plan::vip::Definition;
use crate::plan::vip::state::{self, VipState};
use crate::world::{Event, EventKind, Node, World};

const TRANSITIONS: usize = 10;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct VipView {
    /// That of the VIP, or of a hand-written VRRP instance.
    pub name: String,
    /// Null if it is hand-written.
    pub pool: Option<Name>,
    pub addresses: Vec<IpAddr>,
    pub router_id: Option<u8>,
    /// Set if exactly one peer says that it is master.
    pub holder: Option<Hostname>,
    pub peers: Vec<PeerView>,
    pub services: Vec<ServiceView>,
    pub problem: Option<String>,
    /// The latest, oldest first.
    pub transitions: Vec<Event>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PeerView {
    pub node: Hostname,
    pub online: bool,
    /// `stopped` too for a peer that has not started yet.
    pub state: VrrpState,
    pub drained: bool,
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ServiceView {
    pub name: Name,
    pub port: u16,
    pub backends: Vec<BackendView>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct BackendView {
    pub node: Hostname,
    pub address: SocketAddr,
    /// As the holder's balancer sees it, or else another peer's. Null if none has said.
    pub up: Option<bool>,
    pub drained: bool,
    pub message: Option<String>,
}

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get("/v1/vips", Role::Read, "list_vips", "Lists the VIPs, with their peers and backends", list)]
}

async fn list(State(daemon): Shared) -> Answer<Vec<VipView>> {
    Ok(Json(daemon.engine.read(|engine, _| all(&engine.world)).await?))
}

pub fn all(world: &World) -> Vec<VipView> {
    let peer = |(node, vrrp): &(&Node, Option<&VrrpStatus>)| {
        let online = world.seen.presence.get(&node.id).is_some_and(|presence| presence.status.is_some());
        PeerView {
            node: node.name.clone(),
            online,
            state: vrrp.map_or(if online { VrrpState::Stopped } else { VrrpState::Unknown }, |vrrp| vrrp.state),
            drained: node.upkeep.drain.is_some(),
            problem: vrrp
                .and_then(|vrrp| vrrp.problem.clone())
                .or_else(|| world.seen.peer_waits.get(&node.id).cloned()),
        }
    };
    let view = |vip: VipState<'_>| {
        let reported = || vip.peers.iter().filter_map(|(_, vrrp)| *vrrp);
        let is_about = |event: &&Event| {
            let about = event.vip.as_ref().filter(|_| event.kind == EventKind::Vrrp);
            about.is_some_and(|about| *about == vip.name || reported().any(|vrrp| vrrp.instance == *about))
        };
        let mut transitions: Vec<_> = world.events.values().rev().filter(is_about).take(TRANSITIONS).cloned().collect();
        transitions.reverse();
        let planned = vip
            .generated
            .and_then(|(definition, roster)| roster.map_or(definition.vip.router_id, |roster| Some(roster.router_id)));
        VipView {
            pool: vip.generated.map(|(definition, _)| definition.vip.pool.clone()),
            router_id: reported().find_map(|vrrp| vrrp.router_id).or(planned),
            holder: if let [only] = vip.masters()[..] { Some(only.name.clone()) } else { None },
            peers: vip.peers.iter().map(peer).collect(),
            services: vip.generated.map(|(definition, _)| services(world, &vip, definition)).unwrap_or_default(),
            problem: vip.problem(world),
            transitions,
            name: vip.name,
            addresses: vip.addresses,
        }
    };
    state::all(world).into_iter().map(view).collect()
}

fn services(world: &World, vip: &VipState<'_>, definition: Definition<'_>) -> Vec<ServiceView> {
    let mut balancers = vip.masters().into_iter().chain(vip.peers.iter().map(|(node, _)| *node));
    let seen = balancers.find_map(|node| {
        Some(&world.seen.presence.get(&node.id)?.status.as_ref()?.backends).filter(|all| !all.is_empty())
    });
    let seen = seen.into_iter().flatten().filter(|backend| backend.vip == *definition.name);
    let seen: std::collections::HashMap<_, _> =
        seen.map(|backend| ((&backend.service, backend.address), backend)).collect();
    let services = definition.vip.services.iter().map(|(name, service)| {
        let mut nodes: Vec<_> = world
            .nodes
            .values()
            .filter(|node| node.is_managed() && node.is_selected(&definition.revision.fleet, &service.backends))
            .collect();
        nodes.sort_by_key(|node| (&node.pool, node.index));
        let backend = |node: &Node| {
            let address = SocketAddr::new(node.addresses.main()?, service.backend_port);
            let status = seen.get(&(name, address));
            let (up, message) = (status.map(|status| status.up), status.and_then(|status| status.message.clone()));
            Some(BackendView { node: node.name.clone(), address, up, drained: node.upkeep.drain.is_some(), message })
        };
        ServiceView {
            name: name.clone(),
            port: service.port,
            backends: nodes.into_iter().filter_map(backend).collect(),
        }
    });
    services.collect()
}

/// For `muster status`. Some backends may be down by design, as the replicas of a database are; all of them never are.
pub fn problems(world: &World) -> Vec<String> {
    let mut problems = Vec::new();
    for vip in state::all(world) {
        problems.extend(vip.problem(world).map(|problem| format!("VIP {}: {problem}", vip.name)));
        for service in vip.generated.into_iter().flat_map(|(definition, _)| services(world, &vip, definition)) {
            if service.backends.iter().all(|backend| backend.up == Some(false) || backend.drained) {
                problems.push(format!("VIP {}: no backend of service {} is up and undrained", vip.name, service.name));
            }
        }
    }
    problems
}
