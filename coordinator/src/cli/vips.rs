//! `muster vips`.

use anyhow::{Result, bail};

use super::client::Client;
use super::output::{self, list, moment, or_dash, say, table};
use crate::api::vips::{BackendView, PeerView, ServiceView, VipView};

pub async fn show(client: &Client, only: Option<String>, json: bool) -> Result<()> {
    let mut vips: Vec<VipView> = client.get(&["vips"]).await?;
    if let Some(name) = &only {
        vips.retain(|vip| vip.name == *name);
        let [vip] = &vips[..] else { bail!("there is no VIP {name:?}; `muster vips` lists them") };
        return output::show(json, vip, |_| print(&vips, true));
    }
    output::show(json, &vips, |vips| print(vips, false))
}

fn print(vips: &[VipView], in_full: bool) {
    if vips.is_empty() {
        return say("The fleet has no VIP, and no node reports a VRRP instance.");
    }
    let row = |vip: &VipView| {
        let (holder, peers) = (or_dash(vip.holder.as_ref()), list(vip.peers.iter().map(peer)));
        let problem = vip.problem.as_ref().or(vip.peers.iter().find_map(|peer| peer.problem.as_ref()));
        [vip.name.clone(), list(&vip.addresses), or_dash(vip.router_id), holder, peers, list(problem)]
    };
    table("", ["VIP", "ADDRESSES", "ROUTER", "HOLDER", "PEERS", "PROBLEM"], vips.iter().map(row));

    let services = || {
        vips.iter()
            .flat_map(|vip| vip.services.iter().map(move |service| (format!("{}/{}", vip.name, service.name), service)))
    };
    if services().next().is_some() {
        say("");
        if in_full {
            let rows = services().flat_map(|(name, service)| {
                service.backends.iter().map(move |backend| {
                    [
                        name.clone(),
                        service.port.to_string(),
                        backend.node.to_string(),
                        backend.address.to_string(),
                        state(backend),
                        list(&backend.message),
                    ]
                })
            });
            table("", ["SERVICE", "PORT", "BACKEND", "ADDRESS", "STATE", "NOTE"], rows);
        } else {
            table(
                "",
                ["SERVICE", "PORT", "BACKENDS"],
                services().map(|(name, service)| [name, service.port.to_string(), summary(service)]),
            );
        }
    }

    let mut transitions: Vec<_> = vips.iter().flat_map(|vip| &vip.transitions).collect();
    transitions.sort_by_key(|event| event.id);
    if !transitions.is_empty() {
        say("\nRecent transitions:");
        let latest = transitions.iter().skip(transitions.len().saturating_sub(10));
        table(
            "  ",
            ["", "", ""],
            latest.map(|event| [moment(event.at), or_dash(event.node.as_ref()), event.message.clone()]),
        );
    }
}

fn peer(peer: &PeerView) -> String {
    let state = if peer.online { peer.state.to_string() } else { "offline".to_owned() };
    format!("{} ({state}{})", peer.node, if peer.drained { ", drained" } else { "" })
}

fn state(backend: &BackendView) -> String {
    let check = backend.up.map_or("unknown", |up| if up { "up" } else { "down" });
    if backend.drained { format!("{check}, drained") } else { check.to_owned() }
}

fn summary(service: &ServiceView) -> String {
    let (serving, others): (Vec<_>, Vec<_>) =
        service.backends.iter().partition(|backend| backend.up == Some(true) && !backend.drained);
    let others: Vec<_> = others.iter().map(|backend| format!("{} ({})", backend.node, state(backend))).collect();
    let others = if others.is_empty() { String::new() } else { format!("; {}", muster_shared::text::some_of(&others)) };
    format!("{} of {} serve{others}", serving.len(), service.backends.len())
}
