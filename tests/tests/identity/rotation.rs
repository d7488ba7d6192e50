use muster_tests::{Agent, Coordinator, wait_for};
use serde_json::{Value, json};

use crate::{coordinator, copy_directory, count_events, deliver, identity, status};

fn ca(coordinator: &Coordinator, command: &str) -> Value {
    coordinator.run(&["ca", command, "--json"]).json()
}

#[track_caller]
fn wait_until_behind(coordinator: &Coordinator, names: &[&str]) {
    wait_for("the nodes to move to the new CA", || ca(coordinator, "status")["behind"] == json!(names));
}

#[test]
fn a_live_fleet_moves_to_a_new_ca_and_then_obeys_the_old_one_no_more() {
    let mut coordinator = coordinator();
    let [mut one, two] = ["edge-1", "edge-2"].map(|name| Agent::join(&coordinator, "edge", name));
    let old_token = coordinator.join_token("edge", &["--name", "edge-3"]);
    let backup = coordinator.fleet_dir().join("backup");
    coordinator.stop();
    copy_directory(&coordinator.state_dir(), &backup);
    coordinator.restart();
    coordinator.wait_until_converged(2);

    let sessions = || [&one, &two].map(|agent| agent.log().matches("connected to").count());
    let before = sessions();
    coordinator.run(&["ca", "rotate"]).says("Take a new backup");
    wait_until_behind(&coordinator, &[]);
    coordinator.run(&["ca", "status"]).says("accepted").says("muster ca retire");
    let retired = ca(&coordinator, "retire");
    let [old, new] = [0, 1].map(|at| &retired["authorities"][at]);
    assert_eq!(json!([old["state"], old["nodes"], new["state"], new["nodes"]]), json!(["retired", 0, "current", 2]));
    deliver(&coordinator, "rotated", &[&one, &two]);
    assert_eq!((sessions(), count_events(&coordinator, "offline")), (before, 0));

    let three = Agent::start(coordinator.build(), &old_token);
    let four = Agent::join(&coordinator, "edge", "edge-4");
    // It is given its first token again, which names the old CA.
    one.restart();
    wait_for("a session", || status(&one)["connected"] == true);
    coordinator.wait_until_converged(4);
    assert!([&one, &two, &three, &four].iter().all(|agent| identity(agent)["ca"] == new["fingerprint"]));

    coordinator.stop();
    copy_directory(&backup, &coordinator.state_dir());
    coordinator.restart();
    wait_for("the old CA to be refused", || status(&one)["link"].as_str().unwrap().contains("another CA"));
    assert_eq!(one.read("/etc/motd").unwrap(), "rotated");

    // The way back, if that backup is all that is left.
    let token = coordinator.join_token("edge", &["--name", "edge-1", "--replace"]);
    assert!(one.run(&["install", "--new-identity", "--join", &token]).ok().contains("as edge-1"));
    assert_eq!(identity(&one)["ca"], old["fingerprint"]);
}

#[test]
fn a_node_that_was_off_through_whole_rotations_and_crashes_comes_back() {
    let mut coordinator = coordinator();
    let [online, mut once, mut often] = ["online", "once", "often"].map(|name| Agent::join(&coordinator, "edge", name));
    often.stop();
    once.stop();
    ca(&coordinator, "rotate");
    coordinator.kill();
    coordinator.restart();
    wait_until_behind(&coordinator, &["often", "once"]);
    ca(&coordinator, "retire");
    coordinator.kill();
    coordinator.restart();

    // As an SSH installation does it: with a token that names a CA which the machine has never seen.
    once.restart_with(&coordinator.join_token("edge", &[]));
    wait_until_behind(&coordinator, &["often"]);

    for _ in 0..5 {
        ca(&coordinator, "rotate");
        ca(&coordinator, "retire");
    }
    coordinator.run(&["ca", "rotate"]).fails(1).says("has missed 6 rotations");
    often.forget_token();
    often.restart();
    wait_until_behind(&coordinator, &[]);
    assert!(often.log().contains("does not accept this node's certificate"));
    ca(&coordinator, "rotate");
    wait_until_behind(&coordinator, &[]);
    coordinator.restart();
    deliver(&coordinator, "eighth", &[&online, &once, &often]);
    coordinator.wait_until_converged(3);
}
