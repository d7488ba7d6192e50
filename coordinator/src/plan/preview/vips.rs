//! What a plan says of the VIPs themselves. Their peers' configs are shown as diffs.

use std::collections::BTreeSet;

use muster_shared::text;

use super::{Action, PlannedChange};
use crate::fleet::vip::{Vip, VipKind};
use crate::world::{Revision, World};

pub fn changes(world: &World, proposal: &Revision) -> Vec<PlannedChange> {
    let (old, new) = (world.goal().map(|(goal, _)| &goal.fleet.vips), &proposal.fleet.vips);
    let names: BTreeSet<_> = old.into_iter().flat_map(|old| old.keys()).chain(new.keys()).collect();
    let change = |name| {
        let (action, detail) = match (old.and_then(|old| old.get(name)), new.get(name)) {
            (None, Some(vip)) => (Action::Add, summary(vip)),
            (Some(was), Some(is)) if was != is => (Action::Change, difference(was, is)),
            (Some(was), None) => (Action::Remove, format!("no node will hold {}", summary(was))),
            _ => return None,
        };
        Some(PlannedChange::new(action, format!("vip:{name}"), detail))
    };
    names.into_iter().filter_map(change).collect()
}

fn summary(vip: &Vip) -> String {
    let address = match &vip.kind {
        VipKind::Floating { adopt: Some(name) } => format!("the floating IP {name}"),
        VipKind::Floating { adopt: None } => "a floating IP".to_owned(),
        VipKind::Lan | VipKind::Alias => text::some_of(&vip.addresses),
    };
    let services = vip.services.iter().map(|(name, service)| format!(", with {name} on port {}", service.port));
    format!("{address} in pool {}{}", vip.pool, services.collect::<String>())
}

fn difference(was: &Vip, is: &Vip) -> String {
    if summary(was) != summary(is) {
        return format!("{} -> {}", summary(was), summary(is));
    }
    let (was, is) = (serde_json::json!(was), serde_json::json!(is));
    let keys = is.as_object().into_iter().flatten().filter(|(key, value)| was[key] != **value);
    format!("other {}", keys.map(|(key, _)| key.as_str()).collect::<Vec<_>>().join(", "))
}
