use muster_tests::{Agent, Coordinator, wait_for};
use serde_json::json;

use crate::{STATE, coordinator, copy_directory, count_events, deliver, identity, status};

fn clone_of(original: &Agent, coordinator: &Coordinator) -> Agent {
    let mut clone = Agent::new(coordinator.build());
    copy_directory(&original.root(), &clone.root());
    clone.restart();
    clone
}

#[track_caller]
fn wait_for_link(agent: &Agent, text: &str) {
    wait_for(&format!("the link to say {text:?}"), || status(agent)["link"].as_str().unwrap().contains(text));
}

#[test]
fn a_clone_is_shown_kept_out_and_can_become_a_node_of_its_own() {
    let mut coordinator = coordinator();
    let mut original = Agent::join(&coordinator, "edge", "edge-1");
    original.forget_token();
    let before = identity(&original);
    let clone = clone_of(&original, &coordinator);
    wait_for_link(&clone, "the same identity as node edge-1");
    clone.run(&["status"]).says("install --new-identity");
    for command in [&["nodes"][..], &["status"], &["node", "show", "edge-1"]] {
        coordinator.run(command).says("cloned: the machines at 127.0.0.1 and 127.0.0.1 have one identity");
    }
    assert_eq!(coordinator.show("edge-1")["twin"], json!({ "incumbent": "127.0.0.1", "refused": "127.0.0.1" }));
    deliver(&coordinator, "second", &[&original]);

    // The clone is first at the door, both times.
    let knock = || clone.run(&["resume"]).ok();
    original.stop();
    knock();
    coordinator.restart();
    knock();
    original.restart();
    wait_for_link(&original, "connected to");
    deliver(&coordinator, "third", &[&original]);
    assert_eq!(clone.read("/etc/motd").unwrap(), "first");
    assert_eq!(count_events(&coordinator, "two machines have its identity"), 1);

    clone.run(&["install", "--new-identity"]).fails(2).says("token");
    let token = coordinator.join_token("edge", &["--name", "edge-2"]);
    assert!(clone.run(&["install", "--new-identity", "--join", &token]).ok().contains("as edge-2"));
    coordinator.wait_until_converged(2);
    deliver(&coordinator, "fourth", &[&original, &clone]);
    assert_eq!((identity(&original), clone.read("/etc/hostname").unwrap()), (before, "edge-2\n".to_owned()));
}

#[test]
fn a_clone_that_gets_in_while_the_node_is_stalled_is_put_out_again() {
    let coordinator = coordinator();
    let original = Agent::join(&coordinator, "edge", "edge-1");
    original.suspend();
    let clone = clone_of(&original, &coordinator);
    wait_for_link(&clone, "connected to");
    original.wake();
    wait_for("one of them to be refused", || {
        [&original, &clone].iter().any(|one| one.log().contains("the same identity"))
    });
    // On a machine so loaded that the stalled session has timed out, the clone was simply there first.
    let timed_out = count_events(&coordinator, "offline") > 0;
    deliver(&coordinator, "second", &[if timed_out { &clone } else { &original }]);
    assert_eq!(count_events(&coordinator, "two machines have its identity"), 1);
}

#[test]
fn a_machine_that_is_killed_or_loses_power_is_no_clone() {
    let coordinator = coordinator();
    let mut agent = Agent::join(&coordinator, "edge", "edge-1");
    for round in 0..4 {
        agent.kill();
        if round % 2 == 1 {
            // Another directory is another seat, as another boot is.
            let (state, moved) = (agent.path(STATE), agent.path(format!("/old-{round}")));
            std::fs::rename(&state, &moved).unwrap();
            copy_directory(&moved, &state);
        }
        agent.restart();
        wait_for_link(&agent, "connected to");
    }
    deliver(&coordinator, "second", &[&agent]);
    assert!(!agent.log().contains("refused"));
    assert_eq!(count_events(&coordinator, "two machines"), 0);
}
