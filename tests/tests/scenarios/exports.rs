//! Records go from real agents to the files of others.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use muster_tests::{Agent, Coordinator, Process, holds_for, repository, wait_for};
use serde_json::{Value, json};

const KNOWN_HOSTS: &str = "/etc/ssh/ssh_known_hosts";
const KEY: &str = "/etc/ssh/ssh_host_ed25519_key.pub";

#[track_caller]
fn wait_for_file(agent: &Agent, path: &str, text: &str) {
    wait_for(&format!("{path} to be {text:?}"), || agent.read(path).as_deref() == Some(text));
}

#[test]
fn the_examples_known_hosts_and_targets_follow_a_join_and_a_leave() {
    let coordinator = Coordinator::start();
    let example = repository().join("examples/exports/fleet.toml");
    let example = example.to_str().unwrap();
    coordinator.run(&["apply", example, "--yes"]).ok();
    let join = |pool, name: &str| {
        let mut agent = Agent::new(coordinator.build());
        agent.write(KEY, format!("ssh-ed25519 KEY-OF-{name}\n"));
        agent.restart_with(&coordinator.join_token(pool, &["--name", name]));
        agent
    };
    let (monitor, web_1) = (join("monitor", "mon"), join("web", "web-1"));
    let follow = |hosts: &[&str], targets: &[&str]| {
        let known: String = hosts.iter().map(|name| format!("{name} ssh-ed25519 KEY-OF-{name}\n")).collect();
        wait_for_file(&monitor, KNOWN_HOSTS, &known);
        wait_for(&format!("the targets {targets:?}"), || {
            let list: Vec<Value> =
                serde_json::from_str(&monitor.read("/etc/prometheus/targets/muster.json").unwrap_or("[]".into()))
                    .unwrap();
            list.iter().map(|group| group["targets"][0].as_str().unwrap()).eq(targets.iter().copied())
        });
        known
    };
    follow(&["mon", "web-1"], &["web-1:9100"]);

    let web_2 = join("web", "web-2");
    let known = follow(&["mon", "web-1", "web-2"], &["web-1:9100", "web-2:9100"]);
    wait_for_file(&web_1, KNOWN_HOSTS, &known);
    assert_eq!(coordinator.run(&["render", example, "web-2", KNOWN_HOSTS]).stdout, known);
    coordinator
        .run(&["render", example, "web-2", "/etc/prometheus/targets/muster.json"])
        .fails(1)
        .says("gives web-2 no file");

    web_2.run(&["export", "set", "ssh-host-key", "extra", "x\n@cert-authority * ssh-ed25519 OTHER"]).ok();
    web_2.run(&["export", "set", "metrics-port", "broken", "no number"]).ok();
    web_2.run(&["export", "set", "metrics-port", "nginx", "9113"]).ok();
    follow(&["mon", "web-1", "web-2"], &["web-1:9100", "web-2:9113", "web-2:9100"]);
    coordinator.run(&["status"]).says("of web-2 is left out");
    coordinator
        .run(&["render", example, "mon", KNOWN_HOSTS])
        .says("warning: export ssh-host-key/extra of web-2 is left out");

    coordinator.run(&["node", "remove", "web-1"]).ok();
    follow(&["mon", "web-2"], &["web-2:9113", "web-2:9100"]);
}

#[test]
fn records_are_collected_listed_and_watched_through_a_restart() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(
        "name = 'test'\n[pools.edge]\n[[collect]]\nfrom = { kinds = ['note'] }\ndirectory = '/notes'\nmode = '0640'\n\
         [[exports]]\nkind = 'said'\nname = 'echo'\ncommand = ['echo', 'hello']",
    );
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    let log = coordinator.fleet_dir().join("watch");
    let watcher = Process::spawn(&mut coordinator.command(&["exports", "watch", "--json", "--kind", "note"]), &log);
    let watched = |wanted: Value| {
        wait_for(&format!("the watcher to print {wanted}"), || {
            fs::read_to_string(&log).unwrap().lines().last().and_then(|line| line.parse().ok()) == Some(wanted.clone())
        })
    };
    watched(json!([]));

    agent.run(&["export", "set", "note", "../../up", "two\nlines"]).ok();
    let path = "/notes/edge-1_note_..%2F..%2Fup";
    wait_for_file(&agent, path, "two\nlines");
    assert_eq!(agent.path(path).metadata().unwrap().permissions().mode() & 0o777, 0o640);
    watched(json!([{ "node": "edge-1", "kind": "note", "name": "../../up", "value": "two\nlines" }]));
    wait_for("the command's output", || {
        let listed =
            coordinator.run(&["exports", "list", "--json", "--pool", "edge", "--node", "edge-1", "--kind", "said"]);
        listed.json() == json!([{ "node": "edge-1", "kind": "said", "name": "echo", "value": "hello" }])
    });
    coordinator.run(&["exports", "list", "--pool", "egde"]).fails(1).says("there is no pool egde");

    coordinator.restart();
    coordinator.run(&["exports", "list"]).says("two lines");
    agent.run(&["export", "remove", "note", "../../up"]).ok();
    watched(json!([]));
    wait_for("the file to go", || agent.read(path).is_none());
    assert_eq!(fs::read_to_string(&log).unwrap().lines().count(), 3);

    watcher.suspend();
    for value in ["1", "2", "3"] {
        agent.run(&["export", "set", "note", "n", value]).ok();
        wait_for_file(&agent, "/notes/edge-1_note_n", value);
    }
    watcher.wake();
    watched(json!([{ "node": "edge-1", "kind": "note", "name": "n", "value": "3" }]));
    assert!(!fs::read_to_string(&log).unwrap().contains(r#""value":"2""#), "a slow watcher skips what is past");
}

#[test]
fn a_reload_that_fails_stops_at_one_node_and_a_circle_is_broken() {
    let coordinator = Coordinator::start();
    let fleet = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]\n[[files]]\npath = '/app'\ntemplate = 'app.j2'\n";
    coordinator.write("app.j2", "<{{ exports() | map(attribute='value') | join }}>");
    let broken = coordinator.fleet_dir().join("broken");
    coordinator.apply(&format!("{fleet}on_change = ['test', '!', '-e', '{}']", broken.display()));
    let agents = ["edge-1", "edge-2"].map(|name| Agent::join(&coordinator, "edge", name));

    fs::write(&broken, "").unwrap();
    agents[1].run(&["export", "set", "word", "w", "bad"]).ok();
    coordinator.wait_for_node("edge-2", "the change to be stopped", |node| {
        node.reason.as_ref().is_some_and(|reason| reason.contains("failed on edge-1, and is kept from this node"))
    });
    assert_eq!(agents[1].read("/app").unwrap(), "<>");
    fs::remove_file(&broken).unwrap();
    agents[1].run(&["export", "set", "word", "w", "good"]).ok();
    agents.iter().for_each(|agent| wait_for_file(agent, "/app", "<good>"));

    coordinator.write("app.j2", "{{ exports(kind='copy') | map(attribute='value') | join }}+");
    let circle = format!("{fleet}[[exports]]\nnodes = ['edge-2']\nkind = 'copy'\nname = 'app'\nfile = '/app'");
    coordinator.try_apply(&circle, &["--at-once", "--wait", "none"]).ok();
    coordinator.wait_for_node("edge-2", "the circle to be found", |node| {
        node.reason.as_ref().is_some_and(|reason| reason.contains("feed their own input"))
    });
    let last = agents[1].read("/app");
    holds_for(Duration::from_millis(300), "the file stays", || agents[1].read("/app") == last);
}
