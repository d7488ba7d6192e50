//! What `muster node show` prints.

use std::time::Duration;

use muster_shared::report::ResourceState;
use muster_shared::text;

use super::{health, trouble};
use crate::api::views::NodeDetail;
use crate::cli::events;
use crate::cli::output::{self, counted, fields, list, moment, or_dash, say, table, yes_no};
use crate::world::Condition;

pub fn print(detail: &NodeDetail) {
    let NodeDetail { node, facts, sample, .. } = detail;
    let (facts, sample) = (facts.as_ref(), sample.as_ref());
    let agent = node.commit.as_ref().map(|commit| {
        format!("{commit}, version {}, {}", or_dash(detail.version.as_ref()), or_dash(node.arch.as_ref()))
    });
    let disk = |disk: &muster_shared::report::Disk| {
        format!("{} {} of {} free", disk.mount, text::bytes(disk.available_bytes), text::bytes(disk.total_bytes))
    };
    fields([
        ("Node", Some(format!("{} ({})", node.name, node.id))),
        ("Pool", Some(format!("{}, number {}", node.pool, detail.index))),
        ("Machine", detail.machine.clone()),
        ("Provider ID", detail.provider_id.as_ref().map(ToString::to_string)),
        ("Lifecycle", node.lifecycle.map(|lifecycle| lifecycle.to_string())),
        ("Region", detail.region.clone()),
        ("Zone", detail.zone.as_ref().map(ToString::to_string)),
        ("State", Some(if node.online { format!("{}, {}", node.state, health(node)) } else { node.state.to_string() })),
        ("Reason", Some(trouble(node)).filter(|reason| !reason.is_empty())),
        ("Paused until", detail.paused_until.map(moment)),
        ("Revision", node.revision.map(|revision| revision.to_string())),
        ("Agent", agent),
        ("Certificate", node.certificate_expires_at.map(|at| format!("valid until {}", moment(at)))),
        ("Coordinator", detail.coordinator.clone()),
        (
            "Confined",
            facts.filter(|facts| facts.confined).map(|_| "runs under --root, and touches no system service".to_owned()),
        ),
        ("Link", detail.remote.as_ref().map(|remote| format!("{} from {remote}", or_dash(detail.node.transport)))),
        (
            "System",
            facts
                .map(|facts| format!("{}, kernel {}, {}", facts.os, facts.kernel, counted(facts.cpus as usize, "CPU"))),
        ),
        ("Boot ID", facts.map(|facts| facts.boot_id.clone())),
        ("Uptime", sample.map(|sample| text::roughly(Duration::from_secs(sample.uptime_seconds)))),
        (
            "Addresses",
            facts
                .map(|facts| list(facts.addresses.iter().map(|a| format!("{}/{} on {}", a.ip, a.prefix, a.interface)))),
        ),
        ("Load", sample.map(|sample| list(sample.load.map(|load| format!("{load:.2}"))))),
        (
            "Memory",
            sample.zip(facts).map(|(s, f)| {
                format!("{} of {} available", text::bytes(s.memory_available_bytes), text::bytes(f.memory_bytes))
            }),
        ),
        ("Disks", sample.filter(|sample| !sample.disks.is_empty()).map(|sample| list(sample.disks.iter().map(disk)))),
    ]);

    if !detail.conditions.is_empty() {
        say("");
        let row = |c: &Condition| {
            [c.kind.to_string(), yes_no(c.status), moment(c.last_transition), c.reason.clone(), c.message.clone()]
        };
        table("", ["CONDITION", "HOLDS", "SINCE", "REASON", "MESSAGE"], detail.conditions.iter().map(row));
    }

    let resources = detail.resources.iter().map(|resource| {
        let repairs =
            (resource.repairs > 0).then(|| format!("put back {}", counted(resource.repairs as usize, "time")));
        [resource.key.clone(), resource.state.to_string(), list(resource.message.iter().chain(&repairs))]
    });
    let checks = detail
        .checks
        .iter()
        .map(|check| [format!("check:{}", check.name), check.state.to_string(), list(&check.message)]);
    let vrrp = detail
        .vrrp
        .iter()
        .map(|vrrp| [format!("vrrp:{}", vrrp.instance), vrrp.state.to_string(), list(&vrrp.addresses)]);
    let rows: Vec<_> = resources.chain(checks).chain(vrrp).collect();
    if !rows.is_empty() {
        say("");
        table("", ["RESOURCE", "STATE", "NOTE"], rows);
    }
    for resource in detail.resources.iter().filter(|resource| resource.state == ResourceState::Differs) {
        if let Some(diff) = &resource.diff {
            say(format!("\n{}, from what is there to what is wanted:", resource.key));
            output::diff(diff, "  ");
        }
    }
    if !detail.events.is_empty() {
        say("");
        detail.events.iter().for_each(events::print);
    }
}
