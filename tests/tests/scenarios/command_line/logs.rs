//! Logs on standard error. The journal needs root, so its test is in `input`.

use std::process::Command;

use muster_tests::{Agent, Build, Coordinator, Process, run, wait_for};
use nix::sys::signal::{Signal, kill};
use serde_json::Value;

/// The level and the message of each line.
#[track_caller]
fn entries(log: &str) -> Vec<(String, String)> {
    let entry = |line: &str| {
        let entry: Value = serde_json::from_str(line).expect(line);
        let text = |field: &str| entry[field].as_str().expect(line).to_owned();
        assert!(humantime::parse_rfc3339(&text("time")).is_ok() && text("target").starts_with("muster"), "{line}");
        (text("level"), text("message"))
    };
    log.lines().map(entry).collect()
}

#[test]
fn every_line_of_a_json_log_is_json_from_the_start_to_the_last_words() {
    let json = ("MUSTER_LOG_FORMAT", "json".to_owned());
    let mut coordinator = Coordinator::new(&Build::current());
    coordinator.environment = vec![json.clone(), ("MUSTER_LOG", "verbose".to_owned())];
    coordinator.restart();
    coordinator.apply("name = 'prod'\n[pools.edge]");
    let mut agent = Agent::new(coordinator.build());
    agent.environment.push(json.clone());
    agent.restart_with(&coordinator.join_token("edge", &[]));
    coordinator.wait_until_converged(1);
    kill(agent.pids()[1], Signal::SIGKILL).unwrap();
    wait_for("the launcher to speak", || agent.log().contains("launcher: agent"));

    // Each directory is in use, so these end at once.
    let mut second_agent = agent.command(&["run"]);
    for second in [coordinator.run(&["serve", "--json"]), run(second_agent.envs([json]))] {
        assert_eq!(entries(&second.fails(1).stderr).last().unwrap().0, "error", "{second}");
    }
    agent.stop();
    coordinator.stop();
    let (of_agent, of_coordinator) = (entries(&agent.log()), entries(&coordinator.log()));
    assert!(of_coordinator[0].0 == "warn" && of_coordinator[0].1.starts_with("MUSTER_LOG is ignored"));
    assert!([of_agent, of_coordinator].iter().all(|log| log.iter().any(|(level, _)| level == "info")));
}

#[test]
fn both_services_carry_on_when_nobody_reads_their_log() {
    let coordinator = Coordinator::new(&Build::current());
    let agent = Agent::new(coordinator.build());
    let unread = |command: &mut Command| {
        let mut shell = Command::new("sh");
        shell.args(["-c", "\"$@\" 2>&1 | true", "sh"]).arg(command.get_program()).args(command.get_args());
        shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?)))).env("MUSTER_LOG", "debug");
        Process::spawn(&mut shell, &coordinator.fleet_dir().join("log"))
    };
    let _serving = unread(&mut coordinator.command(&["serve", "--listen", "127.0.0.1:0"]));
    wait_for("the coordinator to answer", || coordinator.run(&["status"]).succeeded());
    coordinator.apply("name = 'prod'\n[pools.edge]\n[[files]]\npath = '/a'\ncontent = 'a'");
    let _running = unread(agent.command(&["run"]).env("MUSTER_JOIN", coordinator.join_token("edge", &[])));
    coordinator.wait_until_converged(1);
    assert_eq!(agent.read("/a").as_deref(), Some("a"));
}
