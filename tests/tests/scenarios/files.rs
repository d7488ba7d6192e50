//! Files, from the fleet file to the node's disk.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use muster_tests::{Agent, Coordinator, wait_for};

const FLEET: &str = "name = 'test'\n[pools.edge]\n";

/// Two files of a service that notes what it loads, and refuses the word "bad".
fn service(main: &str, part: &str) -> String {
    let load = "on_change = ['sh', '-c', 'while test -e hang; do sleep 0.05; done; echo $(cat app/*) >>loads; ! grep -r bad app']";
    format!(
        "{FLEET}[[files]]\npath = '/app/main'\ncontent = '{main}'\nvalidate = ['sh', '-c', '! grep -H typo $0', '{{path}}']\n{load}
         [[files]]\npath = '/app/part'\ncontent = '{part}'\n{load}"
    )
}

fn node() -> (Coordinator, Agent) {
    let coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    (coordinator, agent)
}

#[test]
fn files_arrive_whole_stay_without_a_coordinator_and_leave_no_trace() {
    let (mut coordinator, mut agent) = node();
    agent.write("/etc/motd", "the original");
    let binary: Vec<u8> = (0..1_000_000u32).flat_map(|n| n.wrapping_mul(2_654_435_761).to_le_bytes()).collect();
    coordinator.write("site/deep/data.bin", &binary);
    coordinator.apply(&format!(
        "{FLEET}[[files]]\npath = '/etc/motd'\ncontent = 'ours'\nmode = '0640'\n[[files]]\npath = '/srv/site'\nsource = 'site'"
    ));
    assert!(fs::read(agent.path("/srv/site/deep/data.bin")).unwrap() == binary);

    coordinator.stop();
    let identity =
        |agent: &Agent| fs::metadata(agent.path("/srv/site/deep/data.bin")).map(|f| (f.ino(), f.ctime_nsec())).ok();
    let untouched = identity(&agent);
    agent.kill();
    agent.write("/etc/motd", "changed while the agent was down");
    agent.restart();
    wait_for("the content to be put back", || agent.read("/etc/motd").as_deref() == Some("ours"));
    fs::set_permissions(agent.path("/etc/motd"), fs::Permissions::from_mode(0o666)).unwrap();
    wait_for("the mode to be put back", || fs::metadata(agent.path("/etc/motd")).unwrap().mode() & 0o777 == 0o640);
    assert_eq!(identity(&agent), untouched);
    fs::rename(agent.path("/srv"), agent.path("/moved")).unwrap();
    wait_for("the tree to be put back", || {
        fs::read(agent.path("/srv/site/deep/data.bin")).is_ok_and(|read| read == binary)
    });

    coordinator.restart();
    coordinator.wait_until_converged(1);
    coordinator.apply(FLEET);
    assert_eq!(agent.read("/etc/motd").unwrap(), "the original");
    assert!(!agent.path("/srv").exists());
}

#[test]
fn a_bad_change_fails_the_apply_with_its_cause_and_the_service_keeps_the_last_good_files() {
    let (coordinator, agent) = node();
    coordinator.apply(&service("m1", "p1"));

    coordinator.try_apply(&service("typo", "p2"), &[]).fails(1).says("edge-1").says("/app/main:typo");
    assert_eq!(agent.read("/loads").unwrap(), "m1p1\n");

    coordinator.try_apply(&service("m2", "bad"), &[]).fails(1).says("edge-1").says("app/part:bad");
    assert_eq!(agent.read("/loads").unwrap(), "m1p1\nm2bad\nm1p1\n");

    coordinator.apply(&service("m2", "p2"));
    assert_eq!(agent.read("/loads").unwrap(), "m1p1\nm2bad\nm1p1\nm2p2\n");
}

#[test]
fn a_file_that_cannot_be_placed_is_named_and_holds_up_no_other() {
    let coordinator = Coordinator::start();
    coordinator.apply(&format!(
        "{FLEET}[[files]]\npath = '/blocked'\ncontent = 'a'\n[[files]]\npath = '/free'\ncontent = 'b'"
    ));
    let mut agent = Agent::new(coordinator.build());
    agent.write("/blocked/precious", "data");
    agent.restart_with(&coordinator.join_token("edge", &["--name", "edge-1"]));

    coordinator.wait_for_node("edge-1", "name the obstacle", |node| {
        node.reason.as_ref().is_some_and(|reason| reason.contains("/blocked is a directory"))
    });
    assert_eq!([agent.read("/free").unwrap(), agent.read("/blocked/precious").unwrap()], ["b", "data"]);
    fs::rename(agent.path("/blocked"), agent.path("/aside")).unwrap();
    coordinator.wait_until_converged(1);
}

#[test]
fn a_trigger_survives_a_kill_after_the_write() {
    let (coordinator, mut agent) = node();
    coordinator.apply(&service("m1", "p1"));
    agent.write("/hang", "");
    coordinator.try_apply(&service("m2", "p2"), &["--wait", "none"]).ok();
    let is_trigger =
        |pid| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"sh\0-c\0while"));
    wait_for("the trigger to begin", || agent.pids().into_iter().any(is_trigger));
    agent.kill();
    fs::remove_file(agent.path("/hang")).unwrap();
    assert_eq!(agent.read("/loads").unwrap(), "m1p1\n");

    agent.restart();
    wait_for("the trigger to run", || agent.read("/loads").unwrap() == "m1p1\nm2p2\n");
    coordinator.wait_until_converged(1);
}
