//! Rollouts as an operator sees and steers them. The planner's choices are tested beside it, on fake time.

use std::fs;
use std::process::Command;

use muster_tests::{Agent, Coordinator, Process, run, wait_for};
use serde_json::Value;

/// Each change of `/config` is noted in `/seen`, and does not end while `/hold` exists.
fn fleet(config: &str, soak: &str) -> String {
    format!(
        "name = 'test'\n[rollout]\nwaves = [1, '100%']\nsoak = '{soak}'\n[pools.edge]
         [[files]]\npath = '/config'\ncontent = \"{config}\\n\"
         on_change = ['sh', '-c', 'cat config >>seen; while [ -e hold ]; do sleep 0.05; done']
         [[checks]]\nname = 'app'\ncommand = ['sh', '-c', '! grep bad config']
         interval = '500ms'\ntimeout = '30s'\nfall = 1\nrise = 1"
    )
}

fn two_nodes() -> (Coordinator, [Agent; 2]) {
    let coordinator = Coordinator::start();
    coordinator.apply(&fleet("one", "100ms"));
    let agents = ["edge-1", "edge-2"].map(|name| Agent::join(&coordinator, "edge", name));
    wait_for("both to be healthy", || coordinator.nodes().iter().all(|node| node.healthy));
    (coordinator, agents)
}

/// What each node has had, in order; the node that has had most comes first.
fn seen(agents: &[Agent; 2]) -> [String; 2] {
    let mut seen = agents.each_ref().map(|agent| agent.read("/seen").unwrap_or_default().trim().replace('\n', " "));
    seen.sort_by_key(|seen| std::cmp::Reverse(seen.len()));
    seen
}

fn rollout(coordinator: &Coordinator) -> Value {
    coordinator.run(&["rollout", "status", "--json"]).json()
}

/// The states of all revisions, the oldest first.
fn history(coordinator: &Coordinator) -> Vec<String> {
    let mut history = coordinator.run(&["history", "--json"]).json().as_array().unwrap().clone();
    history.sort_by_key(|rollout| rollout["revision"].as_u64());
    history.iter().map(|rollout| rollout["state"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_failing_check_halts_the_first_wave_and_takes_it_back_and_apply_says_why() {
    let (coordinator, agents) = two_nodes();
    let apply = coordinator.try_apply(&fleet("bad-value", "100ms"), &[]);

    assert_eq!(seen(&agents), ["one bad-value one", "one"]);
    let canary = agents.iter().position(|agent| agent.read("/seen").unwrap().contains("bad")).unwrap() + 1;
    apply.fails(1).says(&format!("edge-{canary}: check app fails")).says("exited with status 1: bad-value");
    assert_eq!(history(&coordinator), ["done", "halted"]);
}

#[test]
fn an_operator_can_freeze_pause_abort_and_roll_back_and_the_trail_says_who_did() {
    let (coordinator, agents) = two_nodes();
    coordinator.run(&["freeze"]).ok();
    coordinator.try_apply(&fleet("two", "100ms"), &["--timeout", "500ms"]).fails(1).says("not done").says("thaw");
    coordinator.run(&["rollout", "pause"]).ok();
    coordinator.run(&["thaw"]).ok();
    let paused = rollout(&coordinator);
    assert!(paused["state"] == "paused" && paused["waves"] == 0, "{paused}");
    assert_eq!(seen(&agents), ["one", "one"]);
    coordinator.run(&["rollout", "resume"]).ok();
    wait_for("the rollout to end", || rollout(&coordinator)["state"] == "done");
    assert_eq!(seen(&agents), ["one two", "one two"]);

    coordinator.try_apply(&fleet("three", "1h"), &["--wait", "none"]).ok();
    wait_for("the first wave to soak", || rollout(&coordinator)["waiting_for"].to_string().contains("soak"));
    coordinator.run(&["rollout", "abort"]).ok();
    wait_for("the first wave to be taken back", || seen(&agents) == ["one two three two", "one two"]);
    coordinator.run(&["rollout", "pause"]).fails(1).says("no rollout to pause");

    coordinator.run(&["rollback", "1", "--yes"]).ok();
    assert_eq!(seen(&agents), ["one two three two one", "one two one"]);
    assert_eq!(history(&coordinator), ["done", "done", "aborted", "done"]);

    let me = run(Command::new("id").arg("-un")).ok();
    let events = coordinator.run(&["events", "--json"]).json();
    let mut mine = events.as_array().unwrap().iter().filter(|event| event["author"] == me.as_str());
    for deed in ["frozen", "revision 2", "paused", "thawed", "resumed", "aborted", "rollback to revision 1"] {
        assert!(mine.any(|event| event["message"].to_string().contains(deed)), "no {deed:?} by {me} in {events}");
    }
}

#[test]
fn a_rollout_and_the_apply_that_waits_for_it_outlive_a_killed_coordinator() {
    let (mut coordinator, agents) = two_nodes();
    agents.iter().for_each(|agent| agent.write("/hold", ""));
    coordinator.write("fleet.toml", fleet("two", "100ms"));
    let log = coordinator.fleet_dir().join("apply.log");
    let mut apply = Process::spawn(&mut coordinator.command(&["apply", "--yes"]), &log);
    let printed = || fs::read_to_string(&log).unwrap();
    wait_for("the first wave", || seen(&agents) == ["one two", "one"] && printed().contains("Plan for fleet"));

    coordinator.kill();
    coordinator.restart();
    assert_eq!(rollout(&coordinator)["state"], "running");
    agents.iter().for_each(|agent| fs::remove_file(agent.path("/hold")).unwrap());

    assert!(apply.wait().success(), "{}", printed());
    assert_eq!(seen(&agents), ["one two", "one two"]);
    assert_eq!(history(&coordinator), ["done", "done"]);
}
