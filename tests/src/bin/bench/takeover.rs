//! How long a fleet is without a leader, when that is killed, paused or stopped.

use std::time::{Duration, Instant};

use muster_tests::{Build, Cluster, Depth, Etcd, SimulatedFleet, run, wait_for};

use crate::table::{Row, Table, Value};

const NODES: usize = 300;
const LEASE: &str = "5";

#[derive(Clone, Copy)]
enum Fate {
    Killed,
    Paused,
    Stopped,
}

/// From a lease's last renewal until etcd has let it go: what no election by lease can beat for a silent leader.
fn bare_lease(etcd: &Etcd) -> Duration {
    let granted = etcd.ctl(&["lease", "grant", LEASE]).ok();
    let (id, start) = (granted.split(' ').nth(1).unwrap(), Instant::now());
    wait_for("the lease to run out", || !etcd.ctl(&["lease", "list"]).ok().contains(id));
    start.elapsed()
}

/// Until another coordinator has stored a change, and until it has every node's link.
fn take_over(cluster: &mut Cluster, fate: Fate) -> (Duration, Duration) {
    let leader = cluster.leader(0);
    let (other, start) = ((leader + 1) % 3, Instant::now());
    match fate {
        Fate::Killed => cluster[leader].kill(),
        Fate::Paused => cluster[leader].suspend(),
        Fate::Stopped => drop(cluster[leader].stop()),
    }
    wait_for("a change", || cluster[other].run(&["join-token", "create", "--pool", "edge"]).succeeded());
    let led = start.elapsed();
    wait_for("all nodes", || cluster[other].status()["nodes"]["online"] == NODES);
    let back = start.elapsed();
    match fate {
        Fate::Paused => cluster[leader].wake(),
        _ => cluster[leader].restart(),
    }
    cluster.wait_for_members(other, 3);
    (led, back)
}

pub fn measure(build: &Build, table: &Table, thorough: bool) {
    let version = run(std::process::Command::new("etcd").arg("--version")).ok();
    table.version("etcd", version.split_whitespace().nth(2).unwrap());
    let mut cluster = Cluster::on(Etcd::start(3, &[]), &[&format!("--etcd-lease={LEASE}s")]).with(3, build);
    cluster[0].apply("name = 'bench'\n[pools.edge]\n");
    let _nodes = SimulatedFleet::join(&cluster[0], "edge", NODES, Depth::Whole);
    cluster[0].wait_until_converged(NODES);

    let rounds = if thorough { 5 } else { 1 };
    for (fate, word) in [(Fate::Killed, "killed"), (Fate::Paused, "paused"), (Fate::Stopped, "stopped")] {
        // The baseline goes between the rounds, because an agent whose last link was short waits longer to dial again.
        let round = |_| (bare_lease(&cluster.etcd), take_over(&mut cluster, fate));
        let (bare, (led, back)): (Vec<_>, (Vec<_>, Vec<_>)) = (0..rounds).map(round).unzip();
        let figure = format!("Another coordinator takes changes after the leader is {word}");
        table.add(
            Row::new(format!("takeover-{word}"), figure, Value::times(led))
                .at_most(Value::millis(10_000))
                .also(format!("all {NODES} nodes are back"), Value::times(back))
                .baseline("a bare lease runs out", Value::times(bare)),
        );
    }
}
