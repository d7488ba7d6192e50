//! Identity over years: certificates, clocks, CAs, clones and reinstalls, with real binaries on loopback.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod clock;
mod clocks;
mod clones;
mod renewal;
mod rotation;
mod tokens;

use std::path::Path;
use std::process::Command;

use muster_tests::{Agent, Coordinator, run, wait_for};
use serde_json::Value;

const STATE: &str = "/var/lib/muster-agent";

fn fleet(motd: &str) -> String {
    format!("name = 'test'\n[pools.edge]\n[[files]]\npath = '/etc/motd'\ncontent = '{motd}'")
}

fn coordinator() -> Coordinator {
    let coordinator = Coordinator::start();
    coordinator.apply(&fleet("first"));
    coordinator
}

/// Shows that these agents obey the coordinator.
#[track_caller]
fn deliver(coordinator: &Coordinator, motd: &str, agents: &[&Agent]) {
    coordinator.try_apply(&fleet(motd), &["--at-once"]).ok();
    wait_for("the file to arrive", || agents.iter().all(|agent| agent.read("/etc/motd").as_deref() == Some(motd)));
}

fn identity(agent: &Agent) -> Value {
    serde_json::from_str(&agent.read(format!("{STATE}/identity.json")).unwrap()).unwrap()
}

fn status(agent: &Agent) -> Value {
    agent.run(&["status", "--json"]).json()
}

fn count_events(coordinator: &Coordinator, text: &str) -> usize {
    coordinator.run(&["events", "--limit", "1000"]).ok().matches(text).count()
}

/// Makes `to` a copy of the directory `from`.
fn copy_directory(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    // A running agent may rename a draft away in mid-copy.
    wait_for("a whole copy", || run(Command::new("cp").arg("-aT").args([from, to])).succeeded());
}
