//! The current programs against those of another commit, called old here. `scripts/mixed-versions` builds and runs it.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::process::Command;

use muster_tests::{Agent, Build, Coordinator, run, wait_for};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

/// Uses only what the first release knows. Each change of `/etc/motd` is noted in `/seen`.
fn fleet(motd: &str) -> String {
    format!(
        "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]
         [[files]]\npath = '/etc/motd'\ncontent = '{motd};'\non_change = ['sh', '-c', 'cat etc/motd >>seen']
         [[checks]]\nname = 'motd'\ncommand = ['test', '-e', 'etc/motd']\ninterval = '500ms'\ntimeout = '30s'\nrise = 1\n"
    )
}

fn file(path: &str) -> String {
    format!("[[files]]\npath = '{path}'\ncontent = 'managed'\n")
}

/// The node's ID, once it is well on this build.
#[track_caller]
fn wait_until_on(coordinator: &Coordinator, build: &Build) -> String {
    let what = format!("be healthy and converged on {}", build.commit());
    coordinator
        .wait_for_node("edge-1", &what, |n| n.commit == build.commit() && n.online && n.converged && n.healthy)
        .id
}

fn join(coordinator: &Coordinator, build: &Build) -> Agent {
    let mut agent = Agent::new(build);
    ["/etc/first", "/etc/second"].iter().for_each(|path| agent.write(path, "original"));
    agent.restart_with(&coordinator.join_token("edge", &["--name", "edge-1"]));
    wait_until_on(coordinator, build);
    agent
}

#[test]
fn cargo_installs_the_two_programs_which_know_their_commit_and_run_the_demo() {
    let (installed, commit) = (Build::other(), std::env::var("MUSTER_OTHER_COMMIT").unwrap());
    let directory = installed.agent().with_file_name("");
    assert_eq!(run(Command::new("ls").arg(&directory)).ok(), "muster\nmuster-agent");
    for program in [installed.coordinator(), installed.agent()] {
        // The comma shows that it does not count as dirty.
        run(Command::new(program).arg("--version")).fails(0).says(&format!("{commit},"));
    }
    let mut demo = Command::new("muster");
    demo.arg("demo").current_dir("/").env_clear().env("PATH", directory);
    run(&mut demo).fails(0).says("3 of 3 nodes converged");
}

/// A coordinator manages an agent of another build as it is, and then brings it to its own.
fn manage_and_convert(own: &Build, foreign: &Build) {
    let coordinator = Coordinator::start_with(own, "127.0.0.1", &[]);
    run(coordinator.command(&["release", "add"]).arg(foreign.agent())).ok();
    let pinned = |motd| format!("{}[agent]\ncommit = '{}'\n", fleet(motd), foreign.commit());
    coordinator.apply(&pinned("one"));
    let agent = join(&coordinator, foreign);

    // Too large to ride within the desired state.
    let large = "a line\n".repeat(100_000);
    coordinator.write("large", &large);
    coordinator.apply(&format!("{}[[files]]\npath = '/etc/first'\nsource = 'large'", pinned("two")));
    let id = wait_until_on(&coordinator, foreign);
    assert!(agent.read("/etc/first") == Some(large));
    assert_eq!(agent.read("/etc/hostname").unwrap().trim(), "edge-1");

    coordinator.apply(&format!("{}[[files]]\npath = '/etc/first'\nsource = 'large'", fleet("two")));
    assert_eq!(wait_until_on(&coordinator, own), id);
    coordinator.apply(&fleet("three"));
    assert_eq!(agent.read("/seen").unwrap(), "one;two;three;");
    assert_eq!(agent.read("/etc/first").unwrap(), "original");
}

#[test]
fn the_new_coordinator_manages_an_old_agent_and_brings_it_forward() {
    manage_and_convert(&Build::current(), &Build::other());
}

#[test]
fn the_old_coordinator_manages_a_new_agent_and_takes_it_back() {
    manage_and_convert(&Build::other(), &Build::current());
}

/// Whether `new` says all that `old` does. It may have more fields and more elements.
fn covers(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => old.iter().all(|(field, old)| covers(&new[field], old)),
        (Value::Array(new), Value::Array(old)) => old.iter().all(|old| new.iter().any(|new| covers(new, old))),
        _ => new == old,
    }
}

#[test]
fn the_new_coordinator_opens_all_that_the_old_one_stored() {
    let (old, new) = (Build::other(), Build::current());
    let mut coordinator = Coordinator::start_with(&old, "127.0.0.1", &[]);
    // Pinned, so that the new coordinator starts no revision of its own.
    let pinned = |motd| format!("{}[agent]\ncommit = '{}'\n", fleet(motd), old.commit());
    coordinator.apply(&pinned("one"));
    let agent = join(&coordinator, &old);
    coordinator.apply(&pinned("two"));
    let id = wait_until_on(&coordinator, &old);
    let token = coordinator.join_token("edge", &["--name", "edge-2"]);
    coordinator.run(&["freeze"]).ok();
    coordinator.try_apply(&pinned("three"), &["--wait", "none"]).ok();
    let lists = [&["events", "--json"][..], &["join-token", "list", "--json"], &["release", "list", "--json"]];
    let before = lists.map(|list| coordinator.run(list).json());

    coordinator.kill();
    coordinator.replace_with(&new);
    for (list, before) in lists.iter().zip(before) {
        let after = coordinator.run(list).json();
        assert!(before[0].is_object() && covers(&after, &before), "{list:?} was {before}, and is {after}");
    }
    let status = coordinator.status();
    assert!(status["frozen_by"].is_string() && status["rollout"]["revision"] == 3, "{status}");

    coordinator.run(&["thaw"]).ok();
    wait_for("the stored rollout to end", || coordinator.status()["rollout"]["state"] == "done");
    assert_eq!(wait_until_on(&coordinator, &old), id);
    assert!(coordinator.run(&["plan", "--exit-code"]).ok().contains("No changes"));
    coordinator.run(&["rollback", "1", "--yes"]).ok();
    assert_eq!(agent.read("/seen").unwrap(), "one;two;three;one;");
    let _latecomer = Agent::start(&old, &token);
    coordinator.wait_until_converged(2);
}

/// With no coordinator, only what the node has stored can tell it what to put back.
#[track_caller]
fn assert_enforces(agent: &Agent, path: &str) {
    agent.write(path, "changed by hand");
    wait_for("the file to be put back", || agent.read(path).as_deref() == Some("managed"));
}

#[test]
fn a_nodes_state_is_read_by_the_new_agent_and_then_by_its_rollback_target() {
    let (old, new) = (Build::other(), Build::current());
    let mut coordinator = Coordinator::start_with(&old, "127.0.0.1", &[]);
    coordinator.apply(&format!("{}{}", fleet("one"), file("/etc/first")));
    let mut agent = join(&coordinator, &old);
    let id = wait_until_on(&coordinator, &old);

    coordinator.replace_with(&new);
    assert_eq!(wait_until_on(&coordinator, &new), id);
    coordinator.apply(&format!("{}{}", fleet("one"), file("/etc/second")));
    assert_eq!(agent.read("/etc/first").unwrap(), "original");

    coordinator.stop();
    wait_for("crashes to bring the old agent back", || {
        let status: Value = serde_json::from_str(&agent.run(&["status", "--json"]).stdout).unwrap_or_default();
        let Some(pid) = status["pid"].as_i64().map(|pid| Pid::from_raw(pid as i32)) else { return false };
        if status["commit"] == new.commit() && agent.pids().contains(&pid) {
            let _ = kill(pid, Signal::SIGKILL);
        }
        status["commit"] == old.commit()
    });
    assert_enforces(&agent, "/etc/second");

    coordinator.restart();
    coordinator.apply(&format!("{}[agent]\ncommit = '{}'\n", fleet("one"), old.commit()));
    assert_eq!(wait_until_on(&coordinator, &old), id);
    assert_eq!(agent.read("/etc/second").unwrap(), "original");
    assert_eq!(agent.read("/seen").unwrap(), "one;");
    assert!(agent.stop().success());
}

#[test]
fn a_new_agent_installed_over_an_old_one_needs_no_coordinator_to_carry_on() {
    let (old, new) = (Build::other(), Build::current());
    let mut coordinator = Coordinator::start_with(&old, "127.0.0.1", &[]);
    coordinator.apply(&format!("{}{}", fleet("one"), file("/etc/first")));
    let mut agent = join(&coordinator, &old);
    let id = wait_until_on(&coordinator, &old);

    coordinator.stop();
    agent.replace_with(&new);
    assert_enforces(&agent, "/etc/first");
    coordinator.replace_with(&new);
    assert_eq!(wait_until_on(&coordinator, &new), id);
    assert_eq!(agent.read("/seen").unwrap(), "one;");
}
