//! `muster status`.

use muster_shared::names::Commit;

use super::nodes::trouble;
use super::output::{ago, fields, list, say, table};
use super::rollouts::outcome;
use crate::api::views::{Counts, RolloutView, StatusView};

pub fn print(status: &StatusView) {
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

fn counts(nodes: &Counts) -> String {
    format!("{}: {} online, {} healthy, {} converged", nodes.total, nodes.online, nodes.healthy, nodes.converged)
}
