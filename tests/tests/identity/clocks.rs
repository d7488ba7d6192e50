use muster_tests::{Agent, Coordinator, run, wait_for};

use crate::clock::{Clock, YEAR, to_1970};
use crate::renewal::days_left;
use crate::{coordinator, count_events, deliver, fleet, status};

fn join_on(clock: &Clock, coordinator: &Coordinator, name: &str) -> Agent {
    let mut agent = Agent::new(coordinator.build());
    agent.environment = clock.environment();
    agent.restart_with(&coordinator.join_token("edge", &["--name", name]));
    coordinator.wait_for_node(name, "join and converge", |node| node.online && node.converged);
    agent
}

#[track_caller]
fn wait_for_warning(coordinator: &Coordinator, name: &str, text: Option<&str>) {
    coordinator
        .wait_for_node(name, &format!("have the warning {text:?}"), |node| node.json["warnings"][0].as_str() == text);
}

#[test]
fn a_node_with_a_wrong_clock_works_and_is_shown_with_its_offset() {
    let (coordinator, clock, dead) = (coordinator(), Clock::ahead_by(40 * YEAR), Clock::ahead_by(to_1970()));
    let (agent, early) = (join_on(&clock, &coordinator, "edge-1"), join_on(&dead, &coordinator, "edge-2"));
    for command in [&["nodes"][..], &["status"], &["node", "show", "edge-1"]] {
        coordinator.run(command).says("wrong clock: it is 40 years ahead of the coordinator's");
    }
    assert!(coordinator.show("edge-1")["clock_offset_seconds"].as_i64().unwrap().abs_diff(40 * YEAR) < 60);
    agent.run(&["status"]).says("40 years ahead of the coordinator's");
    early.run(&["status"]).says("years behind the coordinator's");
    assert_eq!(coordinator.status()["problems"], serde_json::json!([]));

    clock.set(-20 * YEAR);
    wait_for_warning(&coordinator, "edge-1", Some("wrong clock: it is 20 years behind the coordinator's"));
    deliver(&coordinator, "on time", &[&agent, &early]);
    clock.set(0);
    wait_for_warning(&coordinator, "edge-1", None);
    assert!(!agent.run(&["status"]).ok().contains("the coordinator's"));
    assert_eq!(agent.log().matches("connected to").count(), 1);
}

#[test]
fn a_fleet_that_was_founded_in_1970_works_and_mends_when_the_clock_is_set() {
    let clock = Clock::ahead_by(to_1970());
    let mut coordinator = Coordinator::start();
    coordinator.stop();
    std::fs::remove_dir_all(coordinator.state_dir()).unwrap();
    coordinator.environment = clock.environment();
    coordinator.restart();
    coordinator.apply(&fleet("first"));
    let [one, mut two] = ["edge-1", "edge-2"].map(|name| Agent::join(&coordinator, "edge", name));
    coordinator.run(&["status"]).says("the coordinator's clock is wrong").says("years behind that of 2 of 2");
    let token = coordinator.join_token("edge", &["--name", "edge-3"]);

    clock.set(30 * YEAR);
    coordinator.run(&["status"]).says("30 years ahead of that of 2 of 2");
    wait_for("the agent to hear of it", || one.run(&["status"]).ok().contains("30 years behind the coordinator's"));
    wait_for("certificates of that time", || days_left(&one) > 30 * 365 && days_left(&two) > 30 * 365);
    let three = Agent::start(coordinator.build(), &token);
    coordinator.wait_until_converged(3);
    two.stop();

    clock.set(0);
    assert_eq!(count_events(&coordinator, "the coordinator's clock was set back by 30 years"), 1);
    two.restart();
    wait_for("certificates of the right length", || [&one, &two, &three].map(days_left) == [365; 3]);
    deliver(&coordinator, "on time", &[&one, &two, &three]);
    assert!(!coordinator.run(&["status"]).ok().contains("clock"));
    coordinator.run(&["node", "show", "edge-3"]).says("joined pool edge");
}

#[test]
fn a_start_in_1970_makes_no_token_last_for_decades() {
    let clock = Clock::ahead_by(to_1970());
    let mut coordinator = coordinator();
    let token = coordinator.join_token("edge", &[]);
    coordinator.environment = clock.environment();
    coordinator.restart();
    clock.set(0);
    Agent::new(coordinator.build()).run(&["install", "--join", &token]).fails(1).says("revoked");
    assert_eq!(count_events(&coordinator, "the clock no longer tells which have expired"), 1);
}

#[test]
fn a_pause_is_neither_cut_short_nor_prolonged_by_the_clock() {
    let clock = Clock::ahead_by(0);
    let coordinator = coordinator();
    let mut agent = join_on(&clock, &coordinator, "edge-1");
    let pause = |agent: &Agent, length| run(agent.command(&["pause", "--for", length]).envs(clock.environment())).ok();

    pause(&agent, "1h");
    clock.set(10 * YEAR);
    agent.restart();
    wait_for("a session", || status(&agent)["connected"] == true);
    agent.write("/etc/motd", "by hand");
    coordinator.wait_for_node("edge-1", "show as paused", |node| node.json["state"] == "paused");

    pause(&agent, "2s");
    clock.set(-10 * YEAR);
    wait_for("the pause to end", || agent.read("/etc/motd").as_deref() == Some("first"));
}
