//! `init`, `check`, `plan` and `apply`, and what the coordinator keeps of them.

use std::fs;

use muster_shared::blob::Hash;
use muster_tests::{Agent, Coordinator, wait_for};
use serde_json::json;

fn fleet(motd: &str) -> String {
    format!("name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]\n[[files]]\npath = '/etc/motd'\ncontent = '{motd}'\n")
}

fn revisions(coordinator: &Coordinator) -> usize {
    coordinator.run(&["history", "--json"]).json().as_array().unwrap().len()
}

#[test]
fn init_writes_a_fleet_that_can_be_applied_and_overwrites_nothing() {
    let coordinator = Coordinator::start();
    coordinator.run(&["init"]).ok();
    assert!(coordinator.run(&["check"]).ok().contains("is valid"));
    coordinator.run(&["apply", "--yes"]).ok();

    let path = coordinator.write("fleet.toml", "my work");
    coordinator.run(&["init"]).fails(1).says("fleet.toml");
    assert_eq!(fs::read_to_string(path).unwrap(), "my work");
}

#[test]
fn plan_tells_by_its_status_whether_anything_would_change_and_changes_nothing() {
    let coordinator = Coordinator::start();
    coordinator.apply(&fleet("one"));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    assert!(coordinator.run(&["plan", "--exit-code"]).ok().contains("No changes"));

    coordinator.write("fleet.toml", fleet("two"));
    coordinator.run(&["plan"]).ok();
    coordinator.run(&["plan", "--exit-code"]).fails(3).says("edge-1").says("-one").says("+two");
    assert_eq!((revisions(&coordinator), agent.read("/etc/motd").unwrap().as_str()), (1, "one"));
}

#[test]
fn nothing_is_applied_from_an_invalid_file_or_without_consent() {
    let coordinator = Coordinator::start();
    coordinator.write("fleet.toml", format!("{}mdoe = '0644'\n", fleet("one")));
    for command in [&["check"][..], &["plan", "--exit-code"], &["apply", "--yes"]] {
        coordinator.run(command).fails(2).says("fleet.toml:8").says("mdoe = '0644'").says("mode");
    }
    coordinator.run(&["check", "missing.toml"]).fails(2).says("missing.toml");
    coordinator.run(&["apply", "--no-such-flag"]).fails(2);

    coordinator.write("fleet.toml", fleet("one"));
    coordinator.run(&["apply"]).fails(2).says("--yes");
    assert_eq!(revisions(&coordinator), 0);
}

#[test]
fn a_saved_plan_applies_what_was_planned_unless_it_has_gone_stale() {
    let coordinator = Coordinator::start();
    coordinator.apply(&fleet("one"));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    for plan in ["two", "three"] {
        coordinator.write("fleet.toml", fleet(plan));
        coordinator.run(&["plan", "--out", plan]).ok();
    }

    coordinator.run(&["apply", "--plan", "two", "--yes"]).ok();
    assert_eq!(agent.read("/etc/motd").unwrap(), "two");
    coordinator.run(&["apply", "--plan", "three", "--yes"]).fails(1).says("stale");
    coordinator.run(&["apply", "--plan", "fleet.toml", "--yes"]).fails(2).says("plan --out");
    assert_eq!((revisions(&coordinator), agent.read("/etc/motd").unwrap().as_str()), (2, "two"));
}

#[test]
fn what_was_acknowledged_survives_a_kill_right_after() {
    let mut coordinator = Coordinator::start();
    let crash = |coordinator: &mut Coordinator| {
        coordinator.kill();
        coordinator.restart();
    };
    coordinator.try_apply(&fleet("one"), &["--wait", "none"]).ok();
    crash(&mut coordinator);
    let token = coordinator.join_token("edge", &["--name", "edge-1"]);
    crash(&mut coordinator);
    let mut agent = Agent::start(coordinator.build(), &token);
    coordinator.wait_until_converged(1);
    assert_eq!(agent.read("/etc/motd").unwrap(), "one");

    // Stopped, so that only the coordinator's disk knows of the removal.
    agent.stop();
    coordinator.run(&["node", "remove", "edge-1"]).ok();
    crash(&mut coordinator);
    assert!(coordinator.nodes().is_empty());
    assert_eq!(coordinator.run(&["join-token", "list", "--json"]).json(), json!([]));
    agent.restart();
    wait_for("the removed node to let go of its file", || agent.read("/etc/motd").is_none());
}

#[test]
fn old_contents_leave_the_coordinator_with_their_revisions() {
    let coordinator = Coordinator::start();
    let is_kept = |revision: u32| {
        let hash = Hash::of(format!("version {revision}").as_bytes());
        coordinator.state_dir().join("blobs").join(hash.to_string()).exists()
    };
    let apply = |revision: u32| drop(coordinator.apply(&fleet(&format!("version {revision}"))));
    (1..=20).for_each(apply);
    assert!(is_kept(1));

    (21..=22).for_each(apply);
    wait_for("the two oldest contents to go", || !is_kept(1) && !is_kept(2));
    assert!((3..=22).all(is_kept));
    coordinator.run(&["rollback", "2", "--yes"]).fails(1).says("no revision 2");
    coordinator.run(&["rollback", "3", "--yes"]).ok();
    assert_eq!(Agent::join(&coordinator, "edge", "edge-1").read("/etc/motd").unwrap(), "version 3");
}
