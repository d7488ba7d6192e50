//! What one node is given for the VIPs of its pool.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use muster_shared::desired::{
    BalancerSpec, CloudCredentials, FloatingSpec, KeepalivedSpec, OnRemove, Resource, Route, VipSpec,
};
use muster_shared::names::Name;

use super::haproxy::{self, Backend, Listener, Role};
use super::keepalived::{self, Instance};
use super::placement::{Placement, place};
use super::{Definition, FloatingIps};
use crate::fleet::Selector;
use crate::fleet::cloud::Cloud;
use crate::fleet::vip::{Password, VipKind, check_password};
use crate::plan::render::{Member, Rendered};
use crate::world::{Phase, Revision, Roster, Traffic};

/// What changes about VIPs with no new revision.
#[derive(Clone, Default)]
pub struct Live {
    /// Each with the revision whose dialect is in force.
    pub rosters: BTreeMap<Name, (Roster, Revision)>,
    pub floating: FloatingIps,
}

/// The node that is being rendered.
pub struct Site<'a> {
    pub revision: &'a Revision,
    pub member: &'a Member,
    pub pool: &'a Name,
    pub live: &'a Live,
    pub backends: &'a dyn Fn(&Selector) -> Vec<Backend>,
}

pub fn add(site: &Site<'_>, rendered: &mut Rendered) {
    let Site { revision, member, pool, live, .. } = site;
    let mut traffic = Traffic { is_draining: member.role != Role::Serving, ..Traffic::default() };

    let (mut was_given_one, mut held) = (false, None);
    let mut spoken = Vec::new();
    for own in revision.fleet.vips.keys().filter_map(|name| Definition::of(revision, name, &live.floating)) {
        let roster = live.rosters.get(own.name);
        let phase = roster.and_then(|(roster, _)| roster.peer(&member.id)).map(|peer| peer.phase);
        // Also where the VIP has moved to another pool: nothing must start an old config for it here.
        was_given_one |= phase.is_some_and(|phase| phase != Phase::Listed);
        let in_force = roster.filter(|(roster, _)| phase.is_some() && !roster.is_switching(&member.id));
        let in_force =
            in_force.and_then(|(_, revision)| Definition::of(revision, own.name, &live.floating)).unwrap_or(own);
        if own.vip.pool == **pool {
            spoken.push((own, in_force, own.speaking(in_force), roster.map(|(roster, _)| roster), phase));
        }
    }
    let (mut instances, mut listeners) = (Vec::new(), Vec::new());
    for (own, in_force, vip, roster, phase) in &spoken {
        let (definition, name) = (Definition { vip, ..*in_force }, own.name);
        let Some(first) = definition.addresses().first().copied() else { continue };
        let running = roster.filter(|_| *phase == Some(Phase::Active));
        let instance = place(vip, first, member.facts.as_ref(), member.addresses).and_then(|placement| {
            running
                .map(|roster| Ok((instance(site, definition, roster, placement)?, floating(site, definition, roster)?)))
                .transpose()
        });
        match (instance, running) {
            (Ok(Some((instance, floating))), Some(roster)) => {
                traffic.instances.insert(name.clone(), (definition.dialect(roster), roster.addresses()));
                traffic.wanted.insert(name.clone(), own.dialect(roster));
                rendered.resources.push(Resource::Vip(VipSpec { floating, ..keepalived::spec(&instance) }));
                instances.push(instance);
            }
            (Ok(_), _) => {}
            (Err(reason), running) => {
                held = running.map(|_| format!("VIP {name}: {reason}")).or(held);
                rendered.resources.push(Resource::Held { key: format!("vip:{name}"), reason });
            }
        }
        let services = definition.vip.services.iter().filter(|_| phase.is_some());
        listeners.extend(services.map(|(service_name, service)| Listener {
            vip: name,
            name: service_name,
            addresses: definition.addresses().iter().map(IpNet::addr).collect(),
            service,
            backends: (site.backends)(&service.backends),
        }));
    }

    if was_given_one {
        let nothing = KeepalivedSpec { content: None, generated: None, on_remove: OnRemove::Restore, sensitive: false };
        let merged =
            match (rendered.resources.take(Resource::KEEPALIVED_KEY).unwrap_or(Resource::Keepalived(nothing)), held) {
                (_, Some(reason)) => Resource::Held { key: Resource::KEEPALIVED_KEY.to_owned(), reason },
                (Resource::Keepalived(spec), None) => Resource::Keepalived(KeepalivedSpec {
                    generated: (!instances.is_empty()).then(|| keepalived::config(&instances)),
                    sensitive: spec.sensitive
                        || instances.iter().any(|i| matches!(i.vip.auth_pass, Some(Password::Secret(_)))),
                    ..spec
                }),
                (own_is_held, None) => own_is_held,
            };
        rendered.resources.push(merged);
    }
    if !listeners.is_empty() {
        let mut draining = Vec::new();
        for listener in &listeners {
            for backend in listener.backends.iter().filter(|backend| backend.role != Role::Serving) {
                traffic.spared.insert(backend.id.clone());
                draining.push(SocketAddr::new(backend.address, listener.service.backend_port));
            }
        }
        rendered.resources.push(Resource::Balancer(BalancerSpec { config: haproxy::config(&listeners), draining }));
    }
    if traffic.is_draining {
        rendered.resources.push(Resource::Drain);
    }
    rendered.traffic = Arc::new(traffic);
}

fn instance<'a>(
    site: &Site<'_>,
    definition: Definition<'a>,
    roster: &Roster,
    placement: Placement,
) -> Result<Instance<'a>, String> {
    let (Definition { name, vip, .. }, member) = (definition, site.member);
    let Placement { interface, source, address_interface } = placement;
    let auth_pass = match &vip.auth_pass {
        Some(Password::Text(text)) => Some(text.clone()),
        Some(Password::Secret(secret)) => Some(definition.revision.secrets.text(secret)?.trim_end().to_owned()),
        None => None,
    };
    auth_pass.as_deref().map(check_password).transpose()?;
    let rank = roster.peers.iter().position(|peer| peer.node == member.id).unwrap_or_default();
    Ok(Instance {
        name,
        vip,
        addresses: definition.addresses(),
        router_id: definition.router_id(roster),
        auth_pass,
        interface,
        address_interface,
        source,
        peers: roster
            .addresses()
            .into_iter()
            .filter(|peer| *peer != source && peer.is_ipv4() == source.is_ipv4())
            .collect(),
        rank,
        is_preferred: vip.prefer.as_ref().map_or(roster.homing && rank == 0, |preferred| *preferred == member.name),
        is_taking_over: roster.taking_over,
    })
}

/// What a running peer of a cloud VIP needs to move the address. No other node gets the token.
fn floating(site: &Site<'_>, definition: Definition<'_>, roster: &Roster) -> Result<Option<FloatingSpec>, String> {
    let pool = site.revision.fleet.pools.get(site.pool).and_then(|pool| pool.cloud.as_ref());
    let Some(account) = pool.map(|pool| &pool.account).filter(|_| definition.vip.kind != VipKind::Lan) else {
        return Ok(None);
    };
    let route = || {
        let hosting = site.member.hosting.as_ref()?;
        let (server, ip) = (hosting.id.as_ref().filter(|id| id.cloud() == account.cloud)?.id(), || {
            site.live.floating.get(definition.name)
        });
        Some(match account.cloud {
            _ if definition.vip.kind == VipKind::Alias => {
                let others = roster.peers.iter().filter(|peer| peer.node != site.member.id);
                let peers = others.filter_map(|peer| peer.server.as_ref()?.id().parse().ok()).collect();
                Route::HetznerAlias {
                    network: hosting.network?,
                    alias: definition.vip.ips().next()?,
                    server: server.parse().ok()?,
                    peers,
                }
            }
            Cloud::Hetzner => Route::Hetzner { floating_ip: ip()?.id.parse().ok()?, server: server.parse().ok()? },
            Cloud::Cloudscale => Route::Cloudscale { floating_ip: ip()?.address, server: server.to_owned() },
            Cloud::Ibm => Route::Ibm { subnet: ip()?.id.parse().ok()?, target: hosting.public? },
        })
    };
    let route =
        route().ok_or_else(|| format!("{} has not said how this node's server can take the address", account.cloud))?;
    let token = site.revision.secrets.text(account.vip_credentials.as_ref().unwrap_or(&account.credentials))?;
    Ok(Some(FloatingSpec {
        endpoint: account.endpoint.clone(),
        credentials: CloudCredentials(token.trim().to_owned()),
        route,
    }))
}

/// `vips`, as templates see it. A floating IP has no address until its cloud has given one.
pub fn for_templates(revision: &Revision, floating: &FloatingIps) -> serde_json::Value {
    let all = revision.fleet.vips.keys().filter_map(|name| Definition::of(revision, name, floating));
    let describe = |definition: Definition<'_>| {
        let addresses: Vec<_> = definition.addresses().iter().map(IpNet::addr).collect();
        let ports =
            definition.vip.services.iter().map(|(name, service)| (name, serde_json::json!({ "port": service.port })));
        let value = serde_json::json!({
            "pool": definition.vip.pool,
            "address": addresses.first(),
            "addresses": Some(&addresses).filter(|all| !all.is_empty()),
            "services": ports.collect::<BTreeMap<_, _>>(),
        });
        (definition.name.to_string(), value)
    };
    serde_json::Value::Object(all.map(describe).collect())
}
