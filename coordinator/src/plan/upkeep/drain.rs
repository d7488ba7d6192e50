//! How far a drain has come.

use std::net::SocketAddr;
use std::time::Duration;

use muster_shared::names::Name;
use muster_shared::report::{BackendStatus, VrrpState, VrrpStatus};
use muster_shared::text;

use crate::fleet::vip::Service;
use crate::plan::vip::Definition;
use crate::plan::vrrp::Peers;
use crate::world::{Node, Now, Traffic, World};

/// How long a node or a balancer may take to act on a drain, and a peer to take a VIP over.
const RESPONSE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Progress {
    pub waiting_for: Option<String>,
    /// Traffic that could not be moved away.
    pub failures: Vec<String>,
    /// What else is worth knowing before the node is stopped.
    pub notes: Vec<String>,
}

impl Progress {
    fn wait(&mut self, in_time: bool, what: String) {
        match in_time {
            true => drop(self.waiting_for.get_or_insert(what)),
            false => self.failures.push(what),
        }
    }
}

/// One balancer that sends one service's connections to a node.
pub struct Route<'a> {
    pub balancer: &'a Node,
    pub vip: &'a Name,
    pub name: &'a Name,
    pub service: &'a Service,
    address: SocketAddr,
}

impl Route<'_> {
    /// What the balancer last said of the node.
    pub fn status<'w>(&self, world: &'w World) -> Option<&'w BackendStatus> {
        let backends = &world.seen.presence.get(&self.balancer.id)?.status.as_ref()?.backends;
        backends
            .iter()
            .find(|backend| (&backend.vip, &backend.service, backend.address) == (self.vip, self.name, self.address))
    }
}

pub fn routes_to<'a>(world: &'a World, node: &Node) -> Vec<Route<'a>> {
    let (mut routes, Some(ip)) = (Vec::new(), node.addresses.main()) else { return Vec::new() };
    for (vip, roster) in world.rosters.iter() {
        for balancer in
            roster.peers.iter().filter_map(|peer| world.nodes.get(&peer.node)).filter(|peer| !peer.reports_only)
        {
            let Some(definition) = Definition::on(world, balancer.revision, vip, balancer) else { continue };
            for (name, service) in &definition.vip.services {
                if node.is_selected(&definition.revision.fleet, &service.backends) {
                    routes.push(Route {
                        balancer,
                        vip,
                        name,
                        service,
                        address: SocketAddr::new(ip, service.backend_port),
                    });
                }
            }
        }
    }
    routes
}

/// Whether draining the node would move anything.
pub fn has_traffic(world: &World, node: &Node) -> bool {
    !node.virtual_addresses.is_empty() || !routes_to(world, node).is_empty()
}

pub fn progress(world: &World, node: &Node, now: Now) -> Progress {
    let mut progress = Progress::default();
    let age = now.up.saturating_sub(world.seen.in_upkeep.get(&node.id).copied().unwrap_or_default());
    vips(world, node, age < RESPONSE, &mut progress);
    for route in routes_to(world, node) {
        let Route { balancer: Node { name: balancer, id, absence, .. }, vip, name, service, .. } = &route;
        let presence = world.seen.presence.get(id);
        let is_spared = presence
            .and_then(|presence| presence.settled())
            .is_some_and(|(_, traffic)| traffic.spared.contains(&node.id));
        match route.status(world).and_then(|backend| backend.connections) {
            _ if absence.is_some() => progress.notes.push(format!("{balancer} is offline, and has not been told")),
            _ if presence.is_some_and(|presence| presence.is_paused()) => {
                progress.failures.push(format!("{balancer} is paused, and goes on as before"))
            }
            _ if !is_spared => {
                progress.wait(age < RESPONSE, format!("{balancer} has not taken it out of {vip}/{name}"))
            }
            Some(open @ 1..) => {
                let (what, limit) =
                    (format!("{open} connection(s) from {balancer} to {vip}/{name}"), service.drain_timeout);
                match limit.checked_sub(age).filter(|left| !left.is_zero()) {
                    Some(left) => {
                        progress.wait(true, format!("{what} are open, for {} more at most", text::roughly(left)))
                    }
                    None => {
                        progress.notes.push(format!("{what} outlasted the drain_timeout of {}", text::roughly(limit)))
                    }
                }
            }
            _ => {}
        }
    }
    progress.failures.dedup();
    progress.notes.dedup();
    progress
}

fn vips(world: &World, node: &Node, in_time: bool, progress: &mut Progress) {
    if node.virtual_addresses.is_empty() {
        return;
    }
    let Some(presence) = world.seen.presence.get(&node.id) else {
        return progress.wait(
            in_time && node.absence.is_none(),
            "it is not connected, so it cannot be told to give its VIPs up".to_owned(),
        );
    };
    let Some((status, _)) = presence.settled().filter(|(_, traffic)| traffic.is_draining) else {
        return progress.wait(in_time, "it has not taken the drain in".to_owned());
    };
    for vrrp in status.vrrp.iter().filter(|vrrp| vrrp.state == VrrpState::Master) {
        let cannot = |why: &str| format!("cannot move VIP {}: {why}", vrrp.instance);
        if node.reports_only || presence.is_paused() {
            progress.failures.push(cannot("the node only reports"));
        } else if !vrrp.drainable {
            progress.failures.push(cannot("its hand-written config does not track Muster's drain file"));
        } else if !has_heir(world, node, vrrp) {
            progress.failures.push(cannot("no other peer can take it"));
        } else {
            progress.wait(in_time, format!("it still holds VIP {}", vrrp.instance));
        }
    }
}

fn has_heir(world: &World, node: &Node, held: &VrrpStatus) -> bool {
    let peers = Peers::new(world);
    let able = held
        .addresses
        .iter()
        .flat_map(|ip| peers.at(ip))
        .filter(|peer| peer.id != node.id && peer.upkeep.drain.is_none());
    able.filter_map(|peer| world.seen.presence.get(&peer.id)?.status.as_ref()).flat_map(|status| &status.vrrp).any(
        |vrrp| {
            matches!(vrrp.state, VrrpState::Backup | VrrpState::Master)
                && vrrp.addresses.iter().any(|ip| held.addresses.contains(ip))
        },
    )
}

/// Who has yet to take in that the node is no longer drained.
pub fn lingers_on<'a>(world: &'a World, node: &'a Node) -> Option<&'a Node> {
    let balancers = routes_to(world, node).into_iter().map(|route| route.balancer);
    balancers.chain([node]).find(|other| {
        let presence = world.seen.presence.get(&other.id);
        let is_behind =
            |traffic: &Traffic| traffic.spared.contains(&node.id) || (other.id == node.id && traffic.is_draining);
        presence.is_some_and(|presence| presence.settled().is_none_or(|(_, traffic)| is_behind(traffic)))
    })
}
