//! keepalived and HAProxy in memory. A peer hears only those that list it in its own dialect, as with real unicast.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use muster_shared::blob::Hash;
use muster_shared::desired::Resource;
use muster_shared::report::{BackendStatus, Status, VrrpState, VrrpStatus};

use super::sim::Sim;
use crate::plan::render::Rendered;

#[derive(Default)]
pub struct Balancer {
    pub instances: BTreeMap<String, Instance>,
    pub is_draining: bool,
    pub spared: Vec<SocketAddr>,
    /// What it has open to each backend.
    pub connections: u32,
    /// Two masters that do not hear each other are a story's own doing.
    pub is_cut_off: bool,
}

pub struct Instance {
    addresses: Vec<IpAddr>,
    dialect: Hash,
    router_id: u8,
    pub lists: BTreeSet<IpAddr>,
    pub is_master: bool,
    is_preferred: bool,
}

impl Balancer {
    pub fn take(&mut self, state: &Rendered) {
        let before = std::mem::take(&mut self.instances);
        (self.is_draining, self.spared) = (state.traffic.is_draining, Vec::new());
        for resource in state.resources.iter() {
            match resource {
                Resource::Balancer(spec) => self.spared = spec.draining.clone(),
                Resource::Vip(spec) => {
                    let (dialect, lists) = state.traffic.instances[&spec.name].clone();
                    let is_master = before.values().any(|old| old.addresses == spec.addresses && old.is_master);
                    let mut configs = state.resources.iter().filter_map(|other| {
                        if let Resource::Keepalived(spec) = other { spec.generated.as_ref() } else { None }
                    });
                    let (_, own) =
                        configs.next().unwrap().split_once(&format!("vrrp_instance {} ", spec.name)).unwrap();
                    let router_id = own
                        .split_once("virtual_router_id ")
                        .unwrap()
                        .1
                        .split_whitespace()
                        .next()
                        .unwrap()
                        .parse()
                        .unwrap();
                    let instance = Instance {
                        router_id,
                        addresses: spec.addresses.clone(),
                        dialect,
                        lists,
                        is_master,
                        is_preferred: false,
                    };
                    self.instances.insert(spec.name.to_string(), instance);
                }
                _ => {}
            }
        }
    }

    pub fn report(&self, status: &mut Status) {
        status.vrrp.extend(self.instances.iter().map(|(name, instance)| VrrpStatus {
            instance: name.clone(),
            router_id: Some(instance.router_id),
            addresses: instance.addresses.clone(),
            state: if instance.is_master { VrrpState::Master } else { VrrpState::Backup },
            drainable: true,
            problem: None,
            repairs: 0,
        }));
        status.backends.extend(self.spared.iter().map(|address| BackendStatus {
            vip: "front".parse().unwrap(),
            service: "web".parse().unwrap(),
            address: *address,
            up: true,
            message: None,
            connections: Some(self.connections),
        }));
    }
}

impl Sim {
    /// Gives each VIP to the best of the peers that run it, and fails if any two of them could not hear each other.
    pub fn elect(&mut self) {
        let mut by_address: BTreeMap<IpAddr, Vec<(usize, String)>> = BTreeMap::new();
        for (at, puppet) in self.puppets.iter_mut().enumerate() {
            for (name, instance) in &mut puppet.balancer.instances {
                let roster = self.engine.world.rosters.get(name.as_str());
                instance.is_preferred = roster.is_some_and(|roster| roster.homing && roster.peers[0].node == puppet.id);
                instance.is_master &= puppet.powered;
                if puppet.balancer.is_cut_off {
                    instance.is_master = true;
                } else if puppet.powered {
                    by_address.entry(instance.addresses[0]).or_default().push((at, name.clone()));
                }
            }
        }
        for (address, peers) in by_address {
            let instance = |(at, name): &(usize, String)| &self.puppets[*at].balancer.instances[name];
            for (speaker, listener) in peers.iter().flat_map(|one| peers.iter().map(move |other| (one, other))) {
                let hears = instance(speaker).dialect == instance(listener).dialect
                    && instance(speaker).lists.contains(&[10, 0, 0, listener.0 as u8 + 1].into());
                assert!(hears, "VIP {address}: {listener:?} does not hear {speaker:?}\n{}", self.trail());
            }
            let merit = |peer: &&(usize, String)| {
                (!self.puppets[peer.0].balancer.is_draining, instance(peer).is_preferred, instance(peer).is_master)
            };
            let best = peers.iter().rev().max_by_key(merit).unwrap().0;
            peers.iter().for_each(|(at, name)| {
                self.puppets[*at].balancer.instances.get_mut(name).unwrap().is_master = *at == best
            });
        }
    }

    pub fn peers_of(&self, vip: &str) -> Vec<String> {
        self.names(|puppet| puppet.balancer.instances.contains_key(vip))
    }

    pub fn holders_of(&self, vip: &str) -> Vec<String> {
        self.names(|puppet| puppet.balancer.instances.get(vip).is_some_and(|instance| instance.is_master))
    }
}
