//! Self-upgrade, as an operator asks for it.

use muster_tests::{Agent, Build, Candidate, Coordinator, Relay, wait_for};

const FLEET: &str = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]\n";

#[track_caller]
fn wait_until_on(coordinator: &Coordinator, commit: &str) {
    coordinator.wait_for_node("edge-1", &format!("run {commit}"), |node| {
        node.commit == commit && node.online && node.converged
    });
}

#[test]
fn agents_follow_their_coordinator_up_by_a_delta_and_back_down() {
    let (old, new) = (Build::of_commit("old"), Build::of_commit("new"));
    let (relay, mut coordinator) = Relay::with_coordinator(&old);
    coordinator.apply(FLEET);
    let mut agent = Agent::join(&coordinator, "edge", "edge-1");

    coordinator.replace_with(&new);
    wait_until_on(&coordinator, "new");
    let size = new.agent().metadata().unwrap().len();
    assert!(relay.delivered() < size / 20, "{} bytes were sent for a binary of {size}", relay.delivered());
    agent.restart();
    wait_for("the kept agent to be started again", || agent.run(&["status", "--json"]).json()["commit"] == "new");

    coordinator.replace_with(&old);
    wait_until_on(&coordinator, "old");
}

#[test]
fn a_release_that_fails_is_named_by_apply_and_the_node_stays_as_it_was() {
    let coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    let _agent = Agent::join(&coordinator, "edge", "edge-1");
    let wanted = Candidate::faulty("exits").add_to(&coordinator, "60s");
    coordinator.try_apply(&format!("{FLEET}{wanted}"), &[]).fails(1).says("edge-1").says("exited with status 1");
    let node = coordinator.wait_for_node("edge-1", "be online", |node| node.online);
    assert_eq!(node.commit, coordinator.build().commit());
}

#[test]
fn an_agent_that_only_reports_still_upgrades() {
    let coordinator = Coordinator::start();
    let fleet = format!("{FLEET}enforce = false\n[[files]]\npath = '/etc/motd'\ncontent = 'hello'\n");
    coordinator.apply(&fleet);
    let agent = Agent::start(coordinator.build(), &coordinator.join_token("edge", &["--name", "edge-1"]));
    coordinator.wait_for_node("edge-1", "be online", |node| node.online);

    let wanted = Candidate::good("next").add_to(&coordinator, "60s");
    coordinator.try_apply(&format!("{fleet}{wanted}"), &["--wait", "none"]).ok();
    coordinator.wait_for_node("edge-1", "upgrade", |node| node.commit == "next");
    assert_eq!(agent.read("/etc/motd"), None);
}

#[test]
fn with_no_binary_for_it_a_node_keeps_running_and_says_so() {
    let new = Build::of_commit("new");
    std::fs::remove_file(new.agent()).unwrap();
    let coordinator = Coordinator::start_with(&new, "127.0.0.1", &[]);
    coordinator.apply(&format!("{FLEET}[[files]]\npath = '/etc/motd'\ncontent = 'hello'"));
    let agent = Agent::start(&Build::current(), &coordinator.join_token("edge", &[]));
    wait_for("the agent to say so", || agent.run(&["status"]).ok().contains("has no binary of agent new"));
    wait_for("its file", || agent.read("/etc/motd").is_some());
}
