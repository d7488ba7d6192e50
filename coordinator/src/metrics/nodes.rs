//! The nodes, counted by pool and by commit.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_shared::names::{Commit, Name};
use muster_shared::report::{CheckState, ResourceState};

use super::{OTHER, Sheet, label};
use crate::plan::standing::{self, Stage};
use crate::world::{Node, World};

/// Each node says for itself which commit it runs, so there could be as many as nodes.
const MOST_COMMITS: usize = 20;

/// These have a series even while no node is in them, so that a query finds 0 and not nothing.
const STAGES: [Stage; 10] = [
    Stage::Failed,
    Stage::Offline,
    Stage::Unknown,
    Stage::Unapproved,
    Stage::Ahead,
    Stage::Paused,
    Stage::Differs,
    Stage::Working,
    Stage::Queued,
    Stage::Converged,
];

#[derive(Default)]
struct Pool {
    stages: BTreeMap<Stage, usize>,
    online: usize,
    healthy: usize,
    unhealthy: usize,
    missing: usize,
    drained: usize,
    drifted_resources: usize,
    failing_checks: usize,
    first_expiry: Option<i64>,
}

impl Pool {
    fn count(&mut self, world: &World, node: &Node) {
        *self.stages.entry(standing::standing(world, node).stage).or_default() += 1;
        // Whoever has only a token that needs approval must not be able to raise an alarm.
        if !node.approved {
            return;
        }
        self.missing += usize::from(node.is_missing());
        self.drained += usize::from(node.upkeep.drain.is_some());
        self.first_expiry = self.first_expiry.into_iter().chain(node.credential.map(|held| held.expires_at)).min();
        let Some(presence) = world.seen.presence.get(&node.id) else { return };
        self.online += 1;
        let Some(status) = &presence.status else { return };
        self.healthy += usize::from(status.is_healthy());
        self.unhealthy += usize::from(!status.is_healthy() && !node.is_excused());
        self.drifted_resources += status.resources.iter().filter(|one| one.state == ResourceState::Differs).count();
        self.failing_checks += status.checks.iter().filter(|check| check.state == CheckState::Failing).count();
    }
}

pub(super) fn add(sheet: &mut Sheet, world: &World) {
    let listed = || world.fleet().into_iter().flat_map(|fleet| &fleet.pools);
    let mut pools: BTreeMap<&Name, Pool> = listed().map(|(name, _)| (name, Pool::default())).collect();
    for node in world.nodes.values() {
        pools.entry(&node.pool).or_default().count(world, node);
    }
    let stages = pools.iter().flat_map(|(name, pool)| {
        let mut stages = BTreeMap::from(STAGES.map(|stage| (stage, 0)));
        stages.extend(pool.stages.iter().map(|(stage, count)| (*stage, *count)));
        stages.into_iter().map(move |(stage, count)| (vec![label("pool", name), label("state", stage)], count))
    });
    sheet.gauges("nodes", "Nodes by their state; each is in one", stages);
    let mut by_pool = |name, help, value: fn(&Pool) -> usize| {
        sheet.gauges(name, help, pools.iter().map(|(name, pool)| (vec![label("pool", name)], value(pool))));
    };
    by_pool("nodes_online", "Approved nodes that are connected", |pool| pool.online);
    by_pool("nodes_missing", "Nodes that are offline, and not drained, rebooting or leaving", |pool| pool.missing);
    by_pool("nodes_healthy", "Connected nodes that report their checks and VRRP in order", |pool| pool.healthy);
    by_pool("nodes_unhealthy", "Nodes in service whose checks or VRRP are not in order", |pool| pool.unhealthy);
    by_pool("nodes_drained", "Nodes that are drained", |pool| pool.drained);
    by_pool("checks_failing", "Checks that fail", |pool| pool.failing_checks);
    by_pool("resources_drifted", "Resources that differ, and are not put right", |pool| pool.drifted_resources);

    let sizes = listed().filter_map(|(name, pool)| Some((vec![label("pool", name)], pool.size()?)));
    sheet.gauges("pool_size", "The nodes that a pool with a provider should have", sizes);
    let expiries = pools.iter().filter_map(|(name, pool)| Some((vec![label("pool", name)], pool.first_expiry?)));
    sheet.gauges("node_certificate_expiry_timestamp_seconds", "When the first of a pool's certificates ends", expiries);
    add_commits(sheet, world);
}

fn add_commits(sheet: &mut Sheet, world: &World) {
    let wanted = world.goal().map(|(goal, _)| &goal.agent.commit);
    let mut counts: BTreeMap<&Commit, usize> = wanted.map(|commit| (commit, 0)).into_iter().collect();
    for build in world.nodes.values().filter(|node| node.approved).filter_map(|node| node.build.as_ref()) {
        *counts.entry(&build.commit).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(commit, count)| (Some(*commit) != wanted, Reverse(*count)));
    let (named, rest) = counts.split_at(counts.len().min(MOST_COMMITS));
    let others = (!rest.is_empty()).then(|| (OTHER, rest.iter().map(|(_, count)| count).sum::<usize>()));
    let all = named.iter().map(|(commit, count)| (commit.as_str(), *count)).chain(others);
    let all = all.map(|(commit, count)| (vec![label("commit", commit)], count));
    sheet.gauges("nodes_by_commit", "Approved nodes by the commit of their agent", all);
}
