//! A node's side of exports, as a coordinator hears it.

use std::fs;
use std::time::Duration;

use muster_shared::desired::{Command, Resource};
use muster_shared::exports::{ExportSource, ExportSpec, MAX_VALUE};
use muster_shared::report::ResourceState;
use muster_shared::wire::Message;
use muster_tests::{Agent, Build, StandIn, run_with_input};

fn export(name: &str, source: ExportSource) -> Resource {
    Resource::Export(ExportSpec { kind: "k".into(), name: name.into(), source })
}

/// Each set that has arrived, as "name=value name=value".
fn sets(heard: &muster_tests::Script) -> Vec<String> {
    let show = |record: &muster_shared::exports::Record| format!("{}={}", record.name, record.value);
    heard.exports.iter().map(|set| set.iter().map(show).collect::<Vec<_>>().join(" ")).collect()
}

#[track_caller]
fn hears(stand_in: &StandIn, set: &str) {
    stand_in.wait_for(set, |heard| sets(heard).last().is_some_and(|last| last == set));
}

#[track_caller]
fn reports_failure(stand_in: &StandIn, key: &str, cause: &str) {
    stand_in.wait_for(cause, |heard| {
        let mut resources = heard.verdict().into_iter().flat_map(|status| &status.resources);
        resources
            .any(|r| r.key == key && r.state == ResourceState::Failed && r.message.as_ref().unwrap().contains(cause))
    });
}

#[test]
fn the_entries_of_the_fleet_file_are_followed_and_a_restart_publishes_no_part_of_them() {
    let stand_in = StandIn::start();
    let mut agent = Agent::start(&Build::current(), &stand_in.token.reveal());
    let command = Command { program: "cat".into(), arguments: vec!["said".into()] };
    stand_in.want(
        vec![
            stand_in.file("/placed", "p\n"),
            export("command", ExportSource::Command { command, interval: Duration::from_millis(100) }),
            export("late", ExportSource::File("/a/b/late".parse().unwrap())),
            export("value", ExportSource::Value("v".into())),
        ],
        None,
    );
    reports_failure(&stand_in, "export:k/command", "cat exited with status 1: cat: said");
    assert_eq!(sets(&stand_in.script()), ["value=v"], "the values come before the verdict");

    agent.write("/said", "c\n");
    agent.write("/a/b/late", "1");
    hears(&stand_in, "command=c late=1 value=v");
    std::os::unix::fs::symlink("../../placed", agent.path("/a/b/link")).unwrap();
    fs::rename(agent.path("/a/b/link"), agent.path("/a/b/late")).unwrap();
    hears(&stand_in, "command=c late=p\n value=v");
    fs::remove_dir_all(agent.path("/a")).unwrap();
    hears(&stand_in, "command=c value=v");

    fs::remove_file(agent.path("/said")).unwrap();
    // Written in place, it could be read while it is still empty.
    agent.write("/a/b/bytes", [0xff]);
    fs::rename(agent.path("/a/b/bytes"), agent.path("/a/b/late")).unwrap();
    reports_failure(&stand_in, "export:k/late", "UTF-8");
    reports_failure(&stand_in, "export:k/command", "status 1");
    muster_tests::wait_for("the values to be stored", || {
        agent.run(&["export", "list"]).ok() == "k\tcommand\tc\nk\tvalue\tv"
    });
    agent.run(&["export", "set", "k", "value", "mine"]).fails(1).says("the fleet file exports k/value");
    agent.stop();
    stand_in.script().exports.clear();
    agent.restart();
    hears(&stand_in, "command=c value=v");
    assert_eq!(stand_in.script().exports.len(), 1);

    stand_in.send(Message::ExportsRefused("too many".into()).encode().unwrap());
    reports_failure(&stand_in, "exports", "too many");
    stand_in.want(Vec::new(), None);
    hears(&stand_in, "");
}

#[test]
fn programs_export_side_by_side_and_with_the_agent_down_and_a_bad_change_leaves_the_old_set() {
    let stand_in = StandIn::start();
    stand_in.want(Vec::new(), None);
    let mut agent = Agent::start(&Build::current(), &stand_in.token.reveal());
    hears(&stand_in, "");
    let mut programs =
        ["a", "b", "c", "d"].map(|name| agent.command(&["export", "set", "k", name, "-1"]).spawn().unwrap());
    assert!(programs.iter_mut().all(|program| program.wait().unwrap().success()));
    hears(&stand_in, "a=-1 b=-1 c=-1 d=-1");

    let feed = |agent: &Agent, words: &[&str], input: &str| run_with_input(&mut agent.command(words), input);
    let many = |count, size| {
        let record = |name: u32| serde_json::json!({"kind": "k", "name": name.to_string(), "value": "x".repeat(size)});
        serde_json::Value::from_iter((0..count).map(record)).to_string()
    };
    let replace = ["export", "replace", "k"];
    stand_in.script().exports.clear();
    agent.run(&["export", "set", "k", "a", "-1"]).ok();
    agent.run(&["export", "set", "", "a", "1"]).fails(1).says("cannot be empty");
    feed(&agent, &["export", "set", "k", "a", "-"], &"x".repeat(MAX_VALUE + 1)).fails(1).says("65536 bytes");
    feed(&agent, &replace, &many(1001, 1)).fails(1).says("1000 records");
    feed(&agent, &replace, &many(9, MAX_VALUE)).fails(1).says("bytes together");
    feed(&agent, &["export", "replace", "other"], &many(1, 1)).fails(1).says("does not name");
    feed(&agent, &replace, &many(2, 1)).ok();
    hears(&stand_in, "0=x 1=x");
    assert_eq!(stand_in.script().exports.len(), 1);

    agent.kill();
    agent.run(&["export", "remove", "k", "0"]).ok();
    feed(&agent, &["export", "set", "k", "../y", "-"], "two\nlines\n").ok();
    agent.restart();
    hears(&stand_in, "../y=two\nlines 1=x");
}
