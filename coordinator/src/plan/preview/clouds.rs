//! Every create and delete that a fleet file would bring about.

use muster_shared::names::Name;
use muster_shared::text;

use super::{Action, PlannedChange};
use crate::fleet::Fleet;
use crate::fleet::cloud::{Account, CloudPool, Shape};
use crate::plan::cloud::{floating, size};
use crate::plan::naming::Register;
use crate::plan::reshape::Newcomer;
use crate::providers::cloud::FloatingIp;
use crate::world::{Lifecycle, Node, Now, ServerRecord, World};

/// `after` has the nodes that stay, and gets those that are to be created.
pub fn changes(
    world: &World,
    fleet: &Fleet,
    after: &mut Vec<Node>,
    warnings: &mut Vec<String>,
    now: Now,
) -> Vec<PlannedChange> {
    let mut changes = Vec::new();
    let mut register = Register::of(after.iter());
    let mut serial = after.iter().map(|node| node.serial).fold(world.control.last_serial, u64::max);
    for (name, pool) in fleet.cloud_pools() {
        changes.extend(replacements(world, fleet, name, pool, after, warnings));
        let unguarded = after
            .iter()
            .filter(|node| node.pool == *name)
            .filter(|node| world.servers.get(&node.id).is_some_and(|server| !server.kept_apart));
        let crowded = size::in_zones(unguarded).into_iter().find(|(_, count)| *count > 1);
        if let Some((zone, _)) =
            crowded.filter(|_| pool.shape.group.is_none() && fleet.vips.values().any(|vip| vip.pool == *name))
        {
            warnings.push(format!("pool {name} has machines in {zone} that were made before it had a VIP, and may share a host; `muster node replace` makes them anew"));
        }
        let mut in_zones = size::in_zones(after.iter().filter(|node| node.pool == *name));
        for _ in in_zones.values().sum()..pool.size {
            serial += 1;

            let id = Newcomer::forecast_id(serial);
            let newcomer = Newcomer { id, serial, pool: name, own_name: "", in_zones: &in_zones, machine: None };
            let Some((node, zone)) =
                newcomer.into_node(fleet, &register, now).and_then(|node| Some((node.clone(), node.zone()?.clone())))
            else {
                break;
            };
            let detail = format!("create it at {} in {zone}: {}", pool.account.cloud, describe(&pool.shape));
            changes.push(PlannedChange::new(Action::Add, format!("node:{}", node.name), detail));
            *in_zones.entry(zone).or_default() += 1;
            register.add(&node);
            after.push(node);
        }
    }
    changes.extend(addresses(world, fleet));
    changes
}

fn describe(shape: &Shape) -> String {
    let parts = [
        shape.machine_type.clone(),
        shape.cpus.map(|cpus| format!("{cpus} CPUs")),
        shape.memory_mb.map(|memory| format!("{memory} MB")),
        shape.volume_size_gb.map(|size| format!("{size} GB")),
        Some(shape.image.clone()),
        shape.network.as_ref().map(|network| format!("network {network}")),
        shape.group.as_ref().map(|group| format!("group {group}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn replacements(
    world: &World,
    fleet: &Fleet,
    name: &Name,
    pool: &CloudPool,
    after: &[Node],
    warnings: &mut Vec<String>,
) -> Vec<PlannedChange> {
    let nodes = after
        .iter()
        .filter(|node| node.pool == *name && node.upkeep.replacement.as_ref().is_none_or(|asked| !asked.by_name));
    let mut outdated: Vec<_> = nodes
        .filter_map(|node| Some((node, world.servers.get(&node.id).filter(|server| server.is_outdated(pool))?)))
        .collect();
    outdated.sort_by_key(|(node, _)| node.index);
    if !outdated.is_empty() && fleet.pools.get(name).is_some_and(|pool| pool.protect) {
        let names: Vec<_> = outdated.iter().map(|(node, _)| &node.name).collect();
        warnings.push(format!(
            "pool {name} is protected, so {} stay as they are until `muster node replace` names them",
            text::some_of(&names)
        ));
        return Vec::new();
    }
    let change = |(node, server): (&Node, &ServerRecord)| {
        let (was, is) = (describe(&server.shape), describe(&pool.shape));
        let what = if was == is { "its cloud or its settings differ".to_owned() } else { format!("{was} -> {is}") };
        let detail = format!("rolling replacement: a new machine first, then {} is deleted ({what})", name_of(server));
        PlannedChange { destroys: true, ..PlannedChange::new(Action::Change, format!("node:{}", node.name), detail) }
    };
    outdated.into_iter().map(change).collect()
}

fn name_of(server: &ServerRecord) -> String {
    server.id.as_ref().map_or("its server".to_owned(), ToString::to_string)
}

pub fn removal(node: &Node, server: &ServerRecord) -> PlannedChange {
    let detail = match server.lifecycle {
        _ if !server.is_real() => "it was never created, and is given up".to_owned(),
        Lifecycle::Failed => format!("delete {}, which failed", name_of(server)),
        _ => format!("drain it, shut it down and delete {}", name_of(server)),
    };
    PlannedChange {
        destroys: server.is_real(),
        ..PlannedChange::new(Action::Remove, format!("node:{}", node.name), detail)
    }
}

/// Whether a VIP of `fleet` adopts this address.
fn is_adopted(world: &World, fleet: &Fleet, account: &Account, ip: &FloatingIp) -> bool {
    // It may have been renamed at the cloud since its record was made.
    let mut listed = world.seen.clouds.watches.get(&account.key()).into_iter().flat_map(|watch| &watch.addresses);
    let ip = listed.find(|listed| listed.address == ip.address).unwrap_or(ip);
    let mut sources = fleet.vips.keys().filter_map(|vip| floating::source(fleet, vip));
    sources.any(|source| source.account.is_same_cloud(account) && source.adopt.is_some_and(|name| ip.answers_to(&name)))
}

fn addresses(world: &World, fleet: &Fleet) -> Vec<PlannedChange> {
    let mut changes = Vec::new();
    for (vip, record) in world.floating_ips.iter() {
        let (Some(old), subject) = (&record.source, format!("floating-ip:{vip}")) else { continue };
        if floating::source(fleet, vip).is_none_or(|new| !new.gives_same_address(old)) {
            let address =
                record.ip.as_ref().map_or("the address, if it has been made,".to_owned(), |ip| ip.address.to_string());
            let is_ours = record.owned || old.adopt.is_none();
            changes.push(
                match is_ours && !record.ip.as_ref().is_some_and(|ip| is_adopted(world, fleet, &old.account, ip)) {
                    true => PlannedChange {
                        destroys: true,
                        ..PlannedChange::new(
                            Action::Remove,
                            subject,
                            format!("release {address} at {}", old.account.cloud),
                        )
                    },
                    false => {
                        PlannedChange::new(Action::Remove, subject, format!("{address} stays at {}", old.account.cloud))
                    }
                },
            );
        }
    }
    for (vip, new) in fleet.vips.keys().filter_map(|vip| Some((vip, floating::source(fleet, vip)?))) {
        if world
            .floating_ips
            .get(vip)
            .and_then(|record| record.source.as_ref())
            .is_none_or(|old| !old.gives_same_address(&new))
        {
            let what = new.adopt.map_or("create one".to_owned(), |name| format!("adopt {name}"));
            changes.push(PlannedChange::new(
                Action::Add,
                format!("floating-ip:{vip}"),
                format!("{what} at {}", new.account.cloud),
            ));
        }
    }
    changes
}
