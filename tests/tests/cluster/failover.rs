//! The leader dies or hangs, or etcd loses its quorum.

use std::fs;

use muster_tests::cloud::{Call, Cloud, Moment, Simulator};
use muster_tests::{Agent, Build, Cluster, Coordinator, Etcd, Ran, run_with_input, wait_for, wait_for_some};

use crate::{FLEET, converged, motd};

/// Leases are as short as in production here, so a loaded machine may bring about an election of its own.
#[track_caller]
fn insist(command: impl Fn() -> Ran) -> String {
    wait_for_some("a leader to take a command", || {
        let ran = command();
        (!lacked_a_leader(&ran) && !ran.stderr.contains("two coordinators hold")).then(|| ran.ok())
    })
}

fn lacked_a_leader(ran: &Ran) -> bool {
    ["no coordinator leads", "no longer leads", "did not answer"].iter().any(|words| ran.stderr.contains(words))
}

fn submit(coordinator: &Coordinator, fleet: &str) {
    insist(|| coordinator.try_apply(fleet, &["--wait", "none"]));
}

fn join_at(cluster: &Cluster, number: usize, name: &str) -> Agent {
    let token = insist(|| cluster[number].run(&["join-token", "create", "--pool", "edge", "--name", name]));
    let addresses = vec![cluster[number].address().parse().unwrap()];
    Agent::start(&Build::current(), &muster_shared::token::JoinToken { addresses, ..token.parse().unwrap() }.reveal())
}

/// A cloud whose servers join with the token in their user data, and the fleet file's lines for it.
fn cloud_for(kind: Cloud, coordinator: &Coordinator) -> (Simulator, String) {
    let cloud = Simulator::start(kind);
    cloud.on_boot(|server| {
        let mut lines = server.user_data.as_deref().unwrap().lines().skip_while(|line| !line.ends_with("<<'TOKEN'"));
        Agent::start(&Build::current(), lines.nth(1).unwrap())
    });
    insist(|| run_with_input(&mut coordinator.command(&["secret", "set", "c"]), kind.token()));
    let provider = format!("{}join_address = '{}'\n", cloud.provider("c"), coordinator.address());
    (cloud, provider)
}

fn lose_the_leader_in_mid_rollout_and_mid_create(is_paused: bool) {
    let mut cluster = Cluster::on(Etcd::start(3, &[]), &[]).with(3, &Build::current());
    // This cloud would take a second server of the same name.
    let (cloud, provider) = cloud_for(Cloud::Cloudscale, &cluster[2]);
    submit(&cluster[1], FLEET);
    let agents = [0, 1, 2].map(|number| join_at(&cluster, number, &format!("edge-{number}")));
    converged(&cluster[1], 3);

    // The first wave passes, and the second waits at the gate.
    let marks = tempfile::tempdir().unwrap();
    let script = format!(
        "cd {}; mkdir first || {{ touch second; until test -e gate; do sleep 0.1; done; }}",
        marks.path().display()
    );
    let file = format!(
        "[[files]]\npools = ['edge']\npath = '/etc/motd'\ncontent = 'new'\nvalidate = ['sh', '-c', '{script}', '{{path}}']"
    );
    let waves = "[pools.edge.rollout]\nwaves = [1, 1, '100%']\nsoak = '0s'\n";
    let fleet = |size| format!("{FLEET}{waves}{provider}{}{file}", cloud.pool("web", "c", size));
    let order = cloud.hold(Call::Create, Moment::AfterEffect);
    submit(&cluster[1], &fleet(2));
    order.wait_until_reached();
    wait_for("the second wave", || marks.path().join("second").exists());
    let having = || agents.iter().filter(|agent| agent.read("/etc/motd").is_some()).count();
    assert_eq!(having(), 1);

    let former = cluster.leader(2);
    let other = if former == 2 { 1 } else { 2 };
    if is_paused {
        cluster[former].suspend()
    } else {
        cluster[former].kill()
    }
    wait_for("another leader", || cluster.leader(other) != former);
    fs::write(marks.path().join("gate"), "").unwrap();
    // The cloud's machines know only coordinator 2 until they have joined.
    if former == 2 {
        if is_paused { cluster[former].wake() } else { cluster[former].restart() }
    }
    wait_for("the rollout to reach all", || having() == 3);
    converged(&cluster[other], 5);
    let rollout = || insist(|| cluster[other].run(&["rollout", "status", "--json"]));
    wait_for("the rollout to be done", || {
        serde_json::from_str::<serde_json::Value>(&rollout()).unwrap()["state"] == "done"
    });

    order.release();
    if is_paused {
        cluster[former].wake()
    } else {
        cluster[former].restart()
    }
    cluster.wait_for_members(former, 3);
    converged(&cluster[former], 5);
    assert_eq!((cloud.count(Call::Create), cloud.created(), cloud.servers().len()), (2, 2, 2));
}

#[test]
fn a_leader_is_killed_in_mid_rollout_and_mid_create() {
    lose_the_leader_in_mid_rollout_and_mid_create(false);
}

#[test]
fn a_leader_is_paused_in_mid_rollout_and_mid_create() {
    lose_the_leader_in_mid_rollout_and_mid_create(true);
}

#[test]
fn a_leader_that_was_paused_just_before_an_order_does_not_send_it_when_it_wakes() {
    let cluster = Cluster::on(Etcd::start(1, &[]), &[]).with(2, &Build::current());
    let (cloud, provider) = cloud_for(Cloud::Cloudscale, &cluster[1]);
    // The peers of a VIP are kept apart, so their group is made, and the order follows at once.
    let vip = "[vips.front]\npool = 'web'\nkind = 'floating'\n";
    let group = cloud.hold(Call::CreateGroup, Moment::AfterEffect);
    submit(&cluster[1], &format!("{FLEET}{provider}{}{vip}", cloud.pool("web", "c", 1)));
    group.wait_until_reached();
    let former = cluster.leader(1);
    cluster[former].suspend();
    group.release();
    wait_for("the next leader's order", || cloud.created() == 1);

    cluster[former].wake();
    wait_for("it to step down", || cluster[former].log().contains("no longer leads"));
    cluster.wait_for_members(former, 2);
    assert_eq!(cloud.count(Call::Create), 1);
}

#[test]
fn without_quorum_changes_are_refused_and_nodes_carry_on() {
    let mut cluster = Cluster::on(Etcd::start(3, &[]), &[]).with(2, &Build::current());
    submit(&cluster[0], &motd("one"));
    let agent = join_at(&cluster, 1, "edge-1");
    converged(&cluster[0], 1);
    cluster.etcd.kill(0);
    submit(&cluster[1], &motd("two"));
    wait_for("a change with two members of three", || agent.read("/etc/motd").as_deref() == Some("two"));

    cluster.etcd.kill(1);
    let freeze = cluster[0].run(&["freeze"]);
    assert!(freeze.code == Some(1) && lacked_a_leader(&freeze), "{}", freeze.stderr);
    for number in [0, 1] {
        wait_for("the cause", || cluster[number].run(&["status"]).stderr.contains("has no quorum"));
    }
    cluster[1].try_apply(&motd("three"), &[]).fails(1).says("has no quorum").says("Changes are refused");
    agent.write("/etc/motd", "changed by hand");
    wait_for("the node to mend its file", || agent.read("/etc/motd").as_deref() == Some("two"));

    cluster.etcd.revive(0);
    converged(&cluster[0], 1);
    assert_eq!(agent.read("/etc/motd").unwrap(), "two");
    insist(|| cluster[0].run(&["thaw"]));
    submit(&cluster[1], &motd("four"));
    wait_for("a change afterwards", || agent.read("/etc/motd").as_deref() == Some("four"));
}
