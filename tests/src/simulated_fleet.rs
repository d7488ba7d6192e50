//! Many nodes, run by `fleet-simulator`, with their hosts in memory.

use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::build::built;
use crate::coordinator::Coordinator;
use crate::process::{Process, read_log, show_log};

/// Each agent has up to three sockets, and a process may often have only 20,000 files open.
const MOST_IN_A_PROCESS: usize = 5000;

/// How much of the agent each node runs.
#[derive(Clone, Copy)]
pub enum Depth {
    /// The link, the steward and the reconciler, with the handshake that confirms each change.
    Whole,
    /// Only the link: it says at once that it has applied what it is sent.
    Links,
}

pub struct SimulatedFleet {
    processes: Vec<Process>,
    hosts: TempDir,
    agent: PathBuf,
    token: String,
    count: usize,
}

impl SimulatedFleet {
    /// Starts `count` nodes, which join `pool`, 100 at a time from each process. Does not wait for them.
    pub fn join(coordinator: &Coordinator, pool: &str, count: usize, depth: Depth) -> Self {
        let hosts = tempfile::Builder::new().prefix("muster-simulated-").tempdir_in("/dev/shm").unwrap();
        let token = coordinator.join_token(pool, &["--uses", &count.to_string()]);
        let mut fleet = Self { processes: Vec::new(), hosts, agent: coordinator.build().agent(), token, count };
        fleet.restart(depth);
        fleet
    }

    /// The nodes of each process.
    pub fn shares(count: usize) -> impl Iterator<Item = Range<usize>> {
        (0..count).step_by(MOST_IN_A_PROCESS).map(move |first| first..count.min(first + MOST_IN_A_PROCESS))
    }

    /// Kills the nodes, and starts them again with their identities and files.
    pub fn restart(&mut self, depth: Depth) {
        self.processes.clear();
        std::fs::write(self.hosts.path().join("log"), "").unwrap();
        for share in Self::shares(self.count) {
            let mut command = Command::new(built("fleet-simulator"));
            command.arg(if matches!(depth, Depth::Whole) { "whole" } else { "links" });
            command.arg(&self.agent).arg(self.hosts.path()).env("MUSTER_JOIN", &self.token);
            // As under the launcher. Otherwise glibc would clear, and so make resident, each socket's large receive buffer.
            command.env("GLIBC_TUNABLES", "glibc.malloc.mmap_threshold=131072");
            command.args([share.start, share.len()].map(|number| number.to_string()));
            self.processes.push(Process::spawn(&mut command, &self.hosts.path().join("log")));
        }
    }

    /// Whether every node has applied this revision, by its own account.
    pub fn has_taken(&self, revision: u64) -> bool {
        let log = read_log(&self.hosts.path().join("log"));
        assert!(!log.contains("has ended") && !log.contains("panicked"), "{log}");
        log.matches(&format!("all have revision {revision}.")).count() >= self.processes.len()
    }

    /// How many nodes have this content at this path.
    pub fn count_having(&self, path: &str, content: &str) -> usize {
        let file = |number: usize| self.hosts.path().join(number.to_string()).join(path.trim_start_matches('/'));
        (0..self.count)
            .filter(|number| std::fs::read_to_string(file(*number)).is_ok_and(|read| read == content))
            .count()
    }
}

impl Drop for SimulatedFleet {
    fn drop(&mut self) {
        if std::thread::panicking() {
            show_log("the simulator's log", &read_log(&self.hosts.path().join("log")));
        }
    }
}
