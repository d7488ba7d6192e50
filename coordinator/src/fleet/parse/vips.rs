//! `[vips.NAME]`.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use muster_shared::desired::Resource;
use muster_shared::names::Name;

use super::reader::{Item, Table};
use super::selector::Selectable;
use super::services::services;
use super::sources::Sources;
use super::values::{command, network};
use crate::fleet::cloud::Cloud;
use crate::fleet::limits::{MAX_VIP_ADDRESSES, MAX_VIPS};
use crate::fleet::vip::{Password, Vip, VipKind};
use crate::fleet::{Entry, Pool};

/// What one VIP may not share with another, or with a machine.
#[derive(Default)]
struct Taken {
    addresses: BTreeMap<IpAddr, String>,
    adopted: BTreeMap<String, Name>,
    router_ids: BTreeMap<u8, Name>,
}

pub fn vips(
    root: &Table<'_>,
    selectable: &Selectable<'_>,
    entries: &[Entry],
    sources: &mut Sources,
) -> BTreeMap<Name, Vip> {
    let items = root.named("vips");
    if let Some(excess) = items.get(MAX_VIPS) {
        excess.reject(format!("a fleet can have {MAX_VIPS} VIPs at most"), "give one VIP a list of addresses");
        return BTreeMap::new();
    }
    let mut taken = Taken::default();
    for (name, rack) in selectable.pools.iter().filter_map(|(name, pool)| Some((name, pool.rack.as_ref()?))) {
        let own = rack.machines.iter().filter_map(|machine| machine.access.host.parse().ok());
        taken.addresses.extend(own.map(|ip| (ip, format!("the own address of a machine in pool {name}"))));
    }
    let parse = |item: &Item<'_>| {
        let name = item.name()?;
        Some((name.clone(), vip(&item.table()?, &name, selectable, entries, sources, &mut taken)?))
    };
    items.iter().filter_map(parse).collect()
}

fn vip(
    table: &Table<'_>,
    name: &Name,
    selectable: &Selectable<'_>,
    entries: &[Entry],
    sources: &mut Sources,
    taken: &mut Taken,
) -> Option<Vip> {
    let pool_name = table.require("pool", "\"lb\"").and_then(|item| pool(&item, selectable));
    let pool = pool_name.as_ref().and_then(|name| selectable.pools.get(name));
    let kind = kind(table, name, pool, taken);
    let addresses = addresses(table, name, &kind, taken);
    let vrrp_version = table.read("vrrp_version", |item| match item.number(2..=3)? {
        2 if addresses.first().is_some_and(|first| first.addr().is_ipv6()) => {
            item.fail("VRRPv2 has no IPv6", "use version 3")
        }
        version => Some(version),
    });
    let vrrp_version = vrrp_version.unwrap_or(3);
    let usual_interval = Duration::from_millis(if vrrp_version == 2 { 1000 } else { 100 });
    let track = |item: &Item<'_>| tracked(item, pool_name.as_ref().zip(pool), entries);
    let vip = |pool_name| Vip {
        interface: table.read("interface", interface),
        router_id: table.read("router_id", |item| {
            let id = item.number(1..=255)?;
            match taken.router_ids.insert(id, name.clone()) {
                Some(other) => {
                    item.fail(format!("VIP {other} has router ID {id} too"), "leave it out, and Muster picks one")
                }
                None => Some(id),
            }
        }),
        advert_interval: table.read("advert_interval", |item| interval(item, vrrp_version)).unwrap_or(usual_interval),
        auth_pass: table.read("auth_pass", |item| password(item, vrrp_version, sources)),
        multicast: table
            .read("multicast", |item| match item.flag()? {
                true if pool.is_some_and(|pool| pool.cloud.is_some()) => {
                    item.fail("clouds drop multicast", "leave it out")
                }
                flag => Some(flag),
            })
            .unwrap_or(false),
        prefer: table.read("prefer", Item::parse_lowercase),
        track: table.get("track").map(|item| item.set(track)).unwrap_or_default(),
        on_master: table.read("on_master", command),
        on_backup: table.read("on_backup", command),
        services: services(table, &pool_name, selectable),
        pool: pool_name,
        kind,
        addresses,
        vrrp_version,
    };
    // The other keys are read even without a pool, or each would be reported as unknown.
    Some(vip(pool_name.clone().unwrap_or_else(|| name.clone()))).filter(|_| pool.is_some())
}

fn pool(item: &Item<'_>, selectable: &Selectable<'_>) -> Option<Name> {
    let name = selectable.pool(item)?;
    if let Some(size @ ..=1) = selectable.pools.get(&name)?.size() {
        let nodes = if size == 0 { "no node" } else { "one node" };
        item.warn(format!("pool {name} has {nodes}, so this VIP has no backup"), "give the pool two or more");
    }
    Some(name)
}

fn kind(table: &Table<'_>, name: &Name, pool: Option<&Pool>, taken: &mut Taken) -> VipKind {
    let (cloud, adopt) = (pool.and_then(|pool| pool.cloud.as_ref()), table.get("adopt"));
    let kind = table.read("kind", |item| {
        match (item.one_of(&["lan", "floating", "alias"].map(|word| (word, word)))?, cloud) {
            ("lan", _) => Some(VipKind::Lan),
            ("floating", cloud) => {
                if cloud.is_none() && pool.is_some() {
                    item.reject("only a cloud pool can have a floating IP", "leave `kind` out, and give an address");
                }
                Some(VipKind::Floating { adopt: adopt.as_ref().and_then(|item| adopted(item, name, taken)) })
            }
            (_, Some(cloud)) if cloud.account.cloud == Cloud::Hetzner && cloud.shape.network.is_some() => {
                Some(VipKind::Alias)
            }
            _ => item.fail("an alias IP needs a Hetzner pool with a `network`", ""),
        }
    });
    if let Some(adopt) = adopt.filter(|_| !matches!(kind, Some(VipKind::Floating { .. }))) {
        adopt.reject("only a floating IP can be adopted", "add kind = \"floating\"");
    }
    if table.get("kind").is_none() && cloud.is_some() {
        let help = "add kind = \"floating\" or \"alias\"; or kind = \"lan\" if the private network is a real LAN";
        table.item().reject("in a cloud, an address does not follow VRRP by itself", help);
    }
    kind.unwrap_or(VipKind::Lan)
}

fn adopted(item: &Item<'_>, name: &Name, taken: &mut Taken) -> Option<String> {
    match item.text()? {
        "" => item.fail("this names no floating IP", "give its name or its address"),
        text => match taken.adopted.insert(text.to_owned(), name.clone()) {
            Some(other) => item.fail(format!("VIP {other} adopts {text} too"), ""),
            None => Some(text.to_owned()),
        },
    }
}

fn addresses(table: &Table<'_>, name: &Name, kind: &VipKind, taken: &mut Taken) -> Vec<IpNet> {
    if let VipKind::Floating { .. } = kind {
        table.get("address").inspect(|item| {
            item.reject("the cloud gives a floating IP its address", "`adopt` names one that you have")
        });
        return Vec::new();
    }
    let Some(item) = table.require("address", "\"192.0.2.100/24\"") else { return Vec::new() };
    let (listed, most) = (item.list(), if *kind == VipKind::Alias { 1 } else { MAX_VIP_ADDRESSES });
    if !(1..=most).contains(&listed.len()) {
        item.reject(format!("this VIP needs one address, and can have {most}"), "");
        return Vec::new();
    }
    let address = |item: &Item<'_>| {
        let net = network(item)?;
        let ip = net.addr();
        let names_a_network = net.prefix_len() + 1 < net.max_prefix_len()
            && (ip == net.network() || (ip.is_ipv4() && ip == net.broadcast()));
        if names_a_network || ip.is_unspecified() || ip.is_multicast() || ip.is_loopback() {
            return item.fail(format!("no node can hold {net}"), "give a free address of the peers' network");
        }
        match taken.addresses.insert(ip, format!("an address of VIP {name}")) {
            Some(what) => item.fail(format!("{ip} is already {what}"), "a VIP needs an address that nothing else has"),
            None => Some(net),
        }
    };
    listed.iter().filter_map(address).collect()
}

fn interface(item: &Item<'_>) -> Option<String> {
    match item.text()? {
        name if crate::fleet::vip::is_interface_name(name) => Some(name.to_owned()),
        name => item.fail(format!("{name:?} is not the name of an interface"), "write it like \"eth0\""),
    }
}

fn interval(item: &Item<'_>, version: u8) -> Option<Duration> {
    let interval = item.duration(Duration::from_millis(10))?;
    let (step, most, rule) = match version {
        2 => (Duration::from_secs(1), 255, "VRRPv2 counts whole seconds, up to 255"),
        _ => (Duration::from_millis(10), 4095, "VRRPv3 counts in steps of 10ms, up to 40s"),
    };
    if !interval.as_nanos().is_multiple_of(step.as_nanos()) || interval > step * most {
        return item.fail(rule, "");
    }
    Some(interval)
}

fn password(item: &Item<'_>, version: u8, sources: &mut Sources) -> Option<Password> {
    if !item.raw().is_table() {
        item.conceal();
    }
    if version != 2 {
        return item.fail("VRRPv3 has no password", "add vrrp_version = 2, or leave the password out");
    }
    if item.raw().is_table() {
        return sources.secret(item).map(Password::Secret);
    }
    let text = item.verbatim()?;
    if let Err(why) = crate::fleet::vip::check_password(text) {
        return item.fail(why, "");
    }
    if text.len() > 8 {
        item.warn("only the first 8 characters of a VRRP password count", "");
    }
    Some(Password::Text(text.to_owned()))
}

fn tracked(item: &Item<'_>, pool: Option<(&Name, &Pool)>, entries: &[Entry]) -> Option<Name> {
    let (name, (pool_name, pool)): (Name, _) = (item.parse()?, pool?);
    let checks = entries.iter().filter_map(|entry| match &entry.resource {
        Resource::Check(check) => Some((&check.name, &entry.select)),
        _ => None,
    });
    let selectors: Vec<_> = checks.clone().filter(|(own, _)| **own == name).map(|(_, select)| select).collect();
    if selectors.is_empty() {
        let help = item.closest(name.as_str(), checks.map(|(name, _)| name.as_str()));
        return item.fail(format!("there is no check {name}"), help.unwrap_or("add it under [[checks]]".to_owned()));
    }
    if !selectors.iter().any(|select| select.covers(pool_name, pool)) {
        let help = format!("add {pool_name:?} to the check's pools", pool_name = pool_name.as_str());
        if selectors.iter().all(|select| select.tags.is_empty() && select.nodes.is_empty()) {
            return item.fail(format!("check {name} does not run in pool {pool_name}"), help);
        }
        item.warn(format!("check {name} may not run on every node of pool {pool_name}"), help);
    }
    Some(name)
}
