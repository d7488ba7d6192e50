//! Both services' logs in a real journald, which has a `/run`, a `/var/log` and a network of its own.

use std::fs;
use std::process::Command;

use muster_tests::{Agent, Build, Coordinator, Process, run, wait_for, wait_for_some};
use nix::sys::signal::{Signal, kill};
use serde_json::Value;

const JOURNALD: &str = r"set -e
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/log
ip link set lo up
mkdir -p /run/systemd/journal /run/systemd/journald.conf.d
printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\nForwardToWall=no\n' >/run/systemd/journald.conf.d/own.conf
echo 0123456789abcdef0123456789abcdef >/run/machine-id
mount --bind /run/machine-id /etc/machine-id
SYSTEMD_LOG_TARGET=console exec /usr/lib/systemd/systemd-journald";

#[test]
fn under_systemd_entries_reach_the_journal_with_their_program_and_priority() {
    let coordinator = Coordinator::new(&Build::current());
    let (agent, log) = (Agent::new(coordinator.build()), coordinator.fleet_dir().join("log"));
    let journald = Process::spawn(Command::new("unshare").args(["--mount", "--net", "sh", "-c", JOURNALD]), &log);
    wait_for("journald to listen", || {
        fs::read_to_string(format!("/proc/{}/comm", journald.pid())).is_ok_and(|name| name.starts_with("systemd-j"))
            && fs::exists(format!("/proc/{}/root/run/systemd/journal/socket", journald.pid())).unwrap()
    });
    let beside = |program: &str| {
        let mut command = Command::new("nsenter");
        command.args(["--mount", "--net", "--target", &journald.pid().to_string(), program]);
        command
    };
    // As systemd starts a service: its output is a stream to the journal, and a variable names that stream.
    let service = |command: &mut Command| {
        let mut service = beside("systemd-cat");
        let named = "export JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2); exec \"$@\"";
        service.args(["-t", "stream", "sh", "-c", named, "sh"]).arg(command.get_program()).args(command.get_args());
        Process::spawn(service.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?)))), &log)
    };
    let entry = |program: &str, priority: &str| -> Value {
        let matches = [format!("SYSLOG_IDENTIFIER={program}"), format!("PRIORITY={priority}")];
        wait_for_some(&format!("an entry of {program} with priority {priority}"), || {
            serde_json::from_str(run(beside("journalctl").arg("-ojson").args(&matches)).stdout.lines().next()?).ok()
        })
    };

    let serve = || service(&mut coordinator.command(&["serve", "--listen", "127.0.0.1:0"]));
    let _serving = serve();
    wait_for("the coordinator to answer", || coordinator.run(&["status"]).succeeded());
    coordinator.apply("name = 'prod'\n[pools.edge]");
    let running = service(agent.command(&["run"]).env("MUSTER_JOIN", coordinator.join_token("edge", &[])));
    coordinator.wait_until_converged(1);
    for program in ["muster", "muster-agent"] {
        let entry = entry(program, "6");
        assert!(entry["_TRANSPORT"] == "journal" && entry["TARGET"].as_str().unwrap().starts_with("muster"), "{entry}");
    }

    // The launcher, and a service that cannot start, write to the stream.
    kill(running.family()[1], Signal::SIGKILL).unwrap();
    assert!(entry("stream", "4")["MESSAGE"].as_str().unwrap().starts_with("launcher: agent"));
    assert_eq!(serve().wait().code(), Some(1));
    assert!(entry("stream", "3")["MESSAGE"].as_str().unwrap().contains(coordinator.state_dir().to_str().unwrap()));
}
