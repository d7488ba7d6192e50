//! Joining, staying joined and leaving, and the agent's own commands.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use muster_tests::{Agent, Build, Coordinator, Process, run, run_with_input, wait_for};
use serde_json::Value;

const FLEET: &str = "name = 'test'\n[pools.edge]\n[[files]]\npath = '/etc/motd'\ncontent = 'hello'\n";
const IDENTITY: &str = "/var/lib/muster-agent/identity.json";
const TOKEN: &str = "/var/lib/muster-agent/join.json";

fn fleet() -> Coordinator {
    let coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    coordinator
}

fn status(agent: &Agent) -> Value {
    agent.run(&["status", "--json"]).json()
}

#[track_caller]
fn wait_for_motd(agent: &Agent, content: Option<&str>) {
    wait_for(&format!("/etc/motd to be {content:?}"), || agent.read("/etc/motd").as_deref() == content);
}

#[test]
fn a_join_that_is_cut_off_halfway_needs_no_new_token() {
    let coordinator = fleet();
    let mut agent = Agent::new(coordinator.build());
    // The coordinator spends the token's one use, and the agent cannot store the answer.
    let obstacle = agent.path(format!("{IDENTITY}.new"));
    fs::create_dir_all(&obstacle).unwrap();
    agent.restart_with(&coordinator.join_token("edge", &["--uses", "1"]));
    wait_for("the answer to be lost", || agent.log().contains("cannot write"));
    agent.kill();
    assert_eq!((coordinator.nodes().len(), agent.read(IDENTITY)), (1, None));

    fs::remove_dir(obstacle).unwrap();
    agent.restart_with("");
    coordinator.wait_until_converged(1);
    assert_eq!(agent.read(TOKEN), None);
}

#[test]
fn a_spent_token_ends_the_agent_with_the_reason_and_leaves_no_identity() {
    let coordinator = fleet();
    let token = coordinator.join_token("edge", &["--uses", "1"]);
    let _first = Agent::start(coordinator.build(), &token);
    coordinator.wait_until_converged(1);

    let second = Agent::new(coordinator.build());
    for command in ["run", "install"] {
        second.run(&[command, "--join", &token]).fails(1).says("the coordinator refused the join token");
        assert_eq!((second.read(IDENTITY), second.read(TOKEN)), (None, None));
    }
    second.run(&["status"]).says("not running").says("refused the join token");
}

#[test]
fn an_agent_joins_over_ipv6_and_needs_no_coordinator_to_keep_serving() {
    let mut coordinator = Coordinator::start_with(&Build::current(), "[::1]", &[]);
    coordinator.apply(FLEET);
    let mut agent = Agent::join(&coordinator, "edge", "edge-1");
    assert_eq!(status(&agent)["link"], format!("connected to {} over QUIC", coordinator.address()));

    coordinator.kill();
    agent.kill();
    agent.write("/etc/motd", "changed while both were down");
    let stopped = status(&agent);
    assert_eq!((&stopped["running"], &stopped["name"]), (&false.into(), &"edge-1".into()));
    agent.restart_with("");
    wait_for_motd(&agent, Some("hello"));
    coordinator.restart();
    coordinator.wait_until_converged(1);
}

#[test]
fn the_token_leaves_the_process_list_and_a_long_root_holds_one_agent_closed_to_others() {
    let coordinator = fleet();
    let token = coordinator.join_token("edge", &[]);
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().join("deep".repeat(60));
    let agent = |arguments: &[&str]| {
        let mut command = Command::new(coordinator.build().agent());
        command.args(arguments).arg("--root").arg(&root).env("MUSTER_JOIN", &token);
        command
    };
    let log = directory.path().join("log");
    let process = Process::spawn(&mut agent(&["run", "--join", &token]), &log);
    coordinator.wait_until_converged(1);

    let traces = process
        .family()
        .into_iter()
        .flat_map(|pid| ["cmdline", "environ"].map(|file| format!("/proc/{pid}/{file}").into()));
    let traces: Vec<_> =
        traces.chain([log]).map(|path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()).collect();
    assert!(traces.len() == 5 && traces.iter().all(|text| !text.contains(&token)));

    run(&mut agent(&["status"])).says("connected to").says("file:/etc/motd");
    assert_eq!(fs::metadata(root.join("var/lib/muster-agent")).unwrap().permissions().mode() & 0o777, 0o700);
    for command in ["run", "uninstall"] {
        run(&mut agent(&[command])).fails(1).says("already running");
    }
}

#[test]
fn a_pause_outlasts_a_restart_and_ends_on_resume_or_by_itself() {
    let coordinator = fleet();
    let mut agent = Agent::join(&coordinator, "edge", "edge-1");
    agent.run(&["pause", "--for", "1h"]).ok();
    agent.restart();
    agent.write("/etc/motd", "incident");
    wait_for("the difference to be shown", || agent.run(&["status"]).ok().contains("-incident"));
    coordinator.wait_for_node("edge-1", "be shown as paused", |node| {
        node.reason.as_ref().is_some_and(|why| why.contains("paused"))
    });
    assert_eq!(agent.read("/etc/motd").unwrap(), "incident");
    agent.run(&["resume"]).ok();
    wait_for_motd(&agent, Some("hello"));

    agent.run(&["pause", "--for", "1s"]).ok();
    agent.write("/etc/motd", "another incident");
    wait_for_motd(&agent, Some("hello"));
}

#[test]
fn a_removed_node_lets_go_and_stays_idle_until_it_gets_a_new_token() {
    let coordinator = fleet();
    let (online, mut offline) =
        (Agent::join(&coordinator, "edge", "edge-1"), Agent::join(&coordinator, "edge", "edge-2"));
    offline.stop();
    coordinator.run(&["node", "remove", "edge-1"]).ok();
    coordinator.run(&["node", "remove", "edge-2", "--keep-files"]).ok();
    offline.restart_with("");
    for (agent, motd) in [(&online, None), (&offline, Some("hello"))] {
        wait_for("the agent to be idle", || status(agent)["link"].to_string().contains("it needs a token"));
        assert_eq!((agent.read("/etc/motd").as_deref(), agent.read(IDENTITY)), (motd, None));
    }

    online.run(&["install", "--join", &coordinator.join_token("edge", &[])]).says("connected to");
    coordinator.wait_until_converged(1);
    wait_for_motd(&online, Some("hello"));
}

#[test]
fn install_can_be_repeated_keeps_its_fleet_and_is_undone_by_uninstall() {
    let (coordinator, other) = (fleet(), fleet());
    let mut agent = Agent::new(coordinator.build());
    agent.write("/etc/motd", "the original");
    agent.run(&["install"]).fails(2).says("--join");
    agent.run(&["install", "--join", "muster1.cut"]).fails(2).says("cut short");
    agent.run(&["run"]).fails(1).says("has not joined");

    for _ in 0..2 {
        run_with_input(
            &mut agent.command(&["install", "--join-file", "-"]),
            coordinator.join_token("edge", &[]) + "\n",
        )
        .ok();
    }
    agent.run(&["install"]).ok();
    agent.run(&["install", "--join", &other.join_token("edge", &[])]).fails(1).says("another fleet");
    agent.run(&["install", "--defer-join"]).fails(1).says("has an identity already");
    agent.restart();
    coordinator.wait_until_converged(1);
    wait_for_motd(&agent, Some("hello"));

    agent.kill();
    for _ in 0..2 {
        agent.run(&["uninstall"]).ok();
        assert_eq!(agent.read("/etc/motd").unwrap(), "the original");
        for path in ["/usr/local/bin/muster-agent", "/etc/systemd/system/muster-agent.service", "/var/lib/muster-agent"]
        {
            assert!(!agent.path(path).exists(), "{path}");
        }
    }
}

#[test]
fn an_uninstall_that_keeps_files_changes_none() {
    let coordinator = fleet();
    let mut agent = Agent::join(&coordinator, "edge", "edge-1");
    agent.stop();
    agent.run(&["uninstall", "--keep-files"]).ok();
    assert_eq!((agent.read("/etc/motd").unwrap().as_str(), agent.read(IDENTITY)), ("hello", None));
}
