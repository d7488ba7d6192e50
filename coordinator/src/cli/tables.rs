//! The API's views, for people.

use std::time::Duration;

use muster_shared::names::Commit;
use muster_shared::report::ResourceState;
use muster_shared::text;

use super::output::{self, ago, counted, list, moment, or_dash, say, table, yes_no};
use crate::api::views::*;
use crate::world::{Condition, Event};

/// All that is wrong with a node, or that it waits for.
pub fn trouble(node: &NodeView) -> String {
    [&node.drained.then(|| "drained".to_owned()), &node.reason, &node.health_reason]
        .into_iter()
        .flatten()
        .chain(&node.warnings)
        .cloned()
        .collect::<Vec<_>>()
        .join("; ")
}

fn health(node: &NodeView) -> &'static str {
    match (node.online, node.healthy) {
        (false, _) => "-",
        (_, true) => "healthy",
        (_, false) => "unhealthy",
    }
}

pub fn nodes(nodes: &[NodeView]) {
    if nodes.is_empty() {
        return say("No nodes yet.");
    }
    let row = |node: &NodeView| {
        let commit = or_dash(node.commit.as_ref().map(Commit::short));
        let (name, pool, state) = (node.name.to_string(), node.pool.to_string(), node.state.to_string());
        [
            name,
            pool,
            or_dash(node.address),
            or_dash(node.transport),
            state,
            health(node).to_owned(),
            commit,
            or_dash(node.revision),
            trouble(node),
        ]
    };
    table(
        "",
        ["NAME", "POOL", "ADDRESS", "LINK", "STATE", "HEALTH", "AGENT", "REVISION", "REASON"],
        nodes.iter().map(row),
    );
}

fn fields<const N: usize>(fields: [(&str, Option<String>); N]) {
    table("", ["", ""], fields.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])));
}

fn counts(nodes: &Counts) -> String {
    format!("{}: {} online, {} healthy, {} converged", nodes.total, nodes.online, nodes.healthy, nodes.converged)
}

pub fn status(status: &StatusView) {
    let StatusView { coordinator, coordinators, fleet, agent_commit, frozen_by, rollout, nodes, attention, problems } =
        status;
    let headline = |rollout: &RolloutView| {
        format!("{} {}, {} by {}", rollout.revision, outcome(rollout), ago(rollout.created_at), rollout.author)
    };
    fields([
        (
            "Fleet",
            Some(fleet.as_ref().map_or("none yet: `muster init`, then `muster apply`".to_owned(), ToString::to_string)),
        ),
        (
            "Coordinator",
            coordinators
                .is_empty()
                .then(|| format!("{} at {}", coordinator.commit.short(), list(&coordinator.addresses))),
        ),
        ("Wanted agent", agent_commit.as_ref().map(Commit::short)),
        ("Revision", rollout.as_ref().map(headline)),
        ("Waiting for", rollout.as_ref().and_then(|rollout| rollout.waiting_for.clone())),
        ("Frozen", frozen_by.as_ref().map(|author| format!("by {author}; `muster thaw` ends it"))),
        ("Nodes", Some(counts(nodes))),
    ]);
    if !coordinators.is_empty() {
        say("");
        let rows = coordinators.iter().map(|one| {
            let role = if one.leader { "leader" } else { "follower" }.to_owned();
            [one.name.clone(), role, one.commit.short(), one.nodes.to_string(), list(&one.addresses)]
        });
        table("", ["COORDINATOR", "ROLE", "COMMIT", "NODES", "ADDRESSES"], rows);
    }
    if !problems.is_empty() || !attention.is_empty() {
        say("\nNeeds attention:");
        problems.iter().flat_map(|problem| problem.lines()).for_each(|line| say(format!("  {line}")));
        table("  ", ["", ""], attention.iter().map(|node| [node.name.to_string(), trouble(node)]));
    }
    if nodes.total - nodes.converged.min(nodes.healthy) > attention.len() {
        say("  ... `muster nodes` lists them all");
    }
}

pub fn node(detail: &NodeDetail) {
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
        detail.events.iter().for_each(event);
    }
}

pub fn event(event: &Event) {
    let node = event.node.as_ref().map_or(String::new(), |node| format!("{node}: "));
    let author = event.author.as_ref().map_or(String::new(), |author| format!(" (by {author})"));
    say(format!("{}  {:11}  {node}{}{author}", moment(event.at), event.kind.to_string(), event.message));
}

pub fn pools(pools: &[PoolView]) {
    let row = |pool: &PoolView| {
        let Counts { total, online, converged, .. } = pool.nodes;
        let provider = pool.provider.as_ref().map_or("(tokens)".to_owned(), ToString::to_string);
        let note = pool
            .reason
            .as_deref()
            .and_then(|reason| reason.lines().next())
            .or((!pool.enforce).then_some("reports only"));
        let machines = or_dash(pool.size.map(|_| {
            pool.machines.iter().filter(|machine| machine.lifecycle != Some(crate::world::Lifecycle::Deleted)).count()
        }));
        [
            pool.name.to_string(),
            provider,
            or_dash(pool.size),
            machines,
            total.to_string(),
            online.to_string(),
            converged.to_string(),
            list(note),
        ]
    };
    table("", ["POOL", "PROVIDER", "SIZE", "MACHINES", "NODES", "ONLINE", "CONVERGED", "NOTE"], pools.iter().map(row));
}

pub fn machines(machines: &[MachineView]) {
    let row = |machine: &MachineView| {
        [
            or_dash(Some(&machine.address).filter(|address| !address.is_empty())),
            format!("{:?}", machine.state).to_lowercase(),
            or_dash(machine.node.as_ref()),
            or_dash(machine.lifecycle),
            or_dash(machine.zone.as_ref()),
            list(&machine.reason),
        ]
    };
    table("", ["MACHINE", "STATE", "NODE", "LIFECYCLE", "ZONE", "REASON"], machines.iter().map(row));
}

fn outcome(rollout: &RolloutView) -> String {
    rollout.reason.as_ref().map_or(rollout.state.to_string(), |message| format!("{} ({message})", rollout.state))
}

pub fn history(history: &[RolloutView]) {
    let row = |r: &RolloutView| {
        let summary = r.reason.as_ref().map_or(r.summary.clone(), |message| format!("{} ({message})", r.summary));
        [
            r.revision.to_string(),
            moment(r.created_at),
            r.author.clone(),
            r.state.to_string(),
            r.agent_commit.short(),
            r.nodes.to_string(),
            summary,
        ]
    };
    table("", ["REVISION", "CREATED", "BY", "OUTCOME", "AGENT", "NODES", "SUMMARY"], history.iter().map(row));
}

pub fn rollout(rollout: Option<&RolloutView>) {
    let Some(rollout) = rollout else { return say("No fleet has been applied.") };
    fields([
        ("Revision", Some(format!("{}, {} by {}", rollout.revision, ago(rollout.created_at), rollout.author))),
        ("Summary", Some(rollout.summary.clone())),
        ("State", Some(outcome(rollout))),
        ("Waves begun", Some(rollout.waves.to_string())),
        ("Nodes on it", Some(rollout.nodes.to_string())),
        ("In flight", Some(text::some_of(&rollout.in_flight)).filter(|nodes| !nodes.is_empty())),
        ("To take back", Some(counted(rollout.returning, "node")).filter(|_| rollout.returning > 0)),
        ("Not recovered", Some(text::some_of(&rollout.unrecovered)).filter(|nodes| !nodes.is_empty())),
        ("Waiting for", rollout.waiting_for.clone()),
    ]);
}

pub fn tokens(tokens: &[TokenView]) {
    let row = |t: &TokenView| {
        [
            t.id.clone(),
            t.pool.to_string(),
            moment(t.expires_at),
            t.uses_left.to_string(),
            or_dash(t.name.as_ref()) + if t.replace { " (replaces it)" } else { "" },
            yes_no(t.needs_approval),
            t.author.clone(),
        ]
    };
    table("", ["ID", "POOL", "EXPIRES", "USES", "NAME", "APPROVAL", "BY"], tokens.iter().map(row));
}

pub fn releases(releases: &[ReleaseView]) {
    let row = |r: &ReleaseView| {
        let note = r.failure.as_ref().map(|why| format!("failed on {why}"));
        [
            r.commit.short(),
            r.arch.to_string(),
            r.version.clone(),
            text::bytes(r.size_bytes),
            format!("{:.12}", r.hash),
            yes_no(r.wanted),
            r.nodes.to_string(),
            list(note),
        ]
    };
    table("", ["COMMIT", "ARCH", "VERSION", "SIZE", "HASH", "WANTED", "NODES", "NOTE"], releases.iter().map(row));
}
