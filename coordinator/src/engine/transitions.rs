//! The events that lie between two statuses of a node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use muster_shared::report::{self, CheckState, Status};

use crate::world::EventKind;

/// The most events of one sort that one report gives.
const MOST_EVENTS: usize = 20;

/// What is worth remembering about the step from one status to the next.
pub(super) fn transitions(old: &Status, new: &Status) -> Vec<(EventKind, String)> {
    let repairs: std::collections::HashMap<_, _> =
        old.resources.iter().filter(|r| r.repairs > 0).map(|r| (&r.key, r.repairs)).collect();
    let repaired = new.resources.iter().filter(|new| new.repairs > repairs.get(&new.key).copied().unwrap_or(0));
    let repaired =
        repaired.map(|resource| (EventKind::Repair, format!("{} was changed on the node, and put back", resource.key)));

    let failing: std::collections::HashSet<_> =
        old.checks.iter().filter(|c| c.state == CheckState::Failing).map(|c| &c.name).collect();
    let checks = new.checks.iter().filter_map(|check| match (failing.contains(&check.name), check.state) {
        (false, CheckState::Failing) => {
            Some(format!("check {} fails: {}", check.name, check.message.as_deref().unwrap_or_default()))
        }
        (true, CheckState::Passing) => Some(format!("check {} passes again", check.name)),
        _ => None,
    });

    checks.map(|message| (EventKind::Check, message)).chain(repaired).take(MOST_EVENTS).collect()
}

/// The same for its VIPs, each with the VIP's name. `had` are the addresses that its instances had.
pub(super) fn vip_transitions(old: &Status, new: &Status, had: &BTreeSet<IpAddr>) -> Vec<(EventKind, String, String)> {
    let started =
        new.vrrp.iter().filter(|is| !is.addresses.iter().any(|ip| had.contains(ip)) && !is.addresses.is_empty());
    let started = started.filter(|is| matches!(is.state, report::VrrpState::Master | report::VrrpState::Backup));
    let mut events: Vec<_> = started
        .map(|is| {
            (EventKind::Vrrp, is.instance.clone(), format!("VRRP instance {} starts as {}", is.instance, is.state))
        })
        .collect();
    for (was, is) in
        new.vrrp.iter().filter_map(|is| Some((old.vrrp.iter().find(|was| was.instance == is.instance)?, is)))
    {
        let mut note = |what: String| {
            events.push((EventKind::Vrrp, is.instance.clone(), format!("VRRP instance {} {what}", is.instance)))
        };
        if was.state != is.state {
            note(format!("is now {}", is.state));
        }
        if was.repairs < is.repairs {
            note("had lost its address, or had it as a backup, and was put right".to_owned());
        }
    }
    // Every peer checks the backends. The holder's word is the one that counts.
    let is_held =
        |vip: &str| new.vrrp.iter().any(|vrrp| vrrp.instance == vip && vrrp.state == report::VrrpState::Master);
    let before: std::collections::HashMap<_, _> =
        old.backends.iter().map(|was| ((&was.vip, &was.service, was.address), was.up)).collect();
    for is in new
        .backends
        .iter()
        .filter(|is| before.get(&(&is.vip, &is.service, is.address)) == Some(&!is.up) && is_held(is.vip.as_str()))
    {
        let state = if is.up {
            "up".to_owned()
        } else {
            format!("down: {}", is.message.as_deref().unwrap_or("its check fails"))
        };
        events.push((
            EventKind::Backend,
            is.vip.to_string(),
            format!("backend {} of {}/{} is {state}", is.address, is.vip, is.service),
        ));
    }
    events.truncate(MOST_EVENTS);
    events
}
