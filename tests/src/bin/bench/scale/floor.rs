//! The same figures of `bare-quinn`.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use muster_tests::{Process, SimulatedFleet, built};
use nix::sys::signal::Signal;

use super::{ROUNDS, at_rest, idle_while, until};
use crate::table::Value;
use crate::usage::cpu_time;

pub struct Floor {
    pub handshakes: Duration,
    pub resident: u64,
    pub idle: Value,
    pub pushes: Vec<Duration>,
    pub push_cpu: Vec<Duration>,
}

impl Floor {
    pub fn measure(connections: usize) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let log = directory.path().join("log");
        let start = |role: &str, count: usize| {
            Process::spawn(
                Command::new(built("bare-quinn")).arg(role).arg(directory.path()).arg(count.to_string()),
                &log,
            )
        };
        let line = |number: usize| {
            let read = || {
                Some(fs::read_to_string(&log).ok()?.split_inclusive('\n').nth(number)?.strip_suffix('\n')?.to_owned())
            };
            until("bare-quinn", Duration::from_millis(2), || read().is_some());
            read().unwrap()
        };
        let server = start("server", connections);
        assert_eq!(line(0), "listening");
        let began = Instant::now();
        let _clients: Vec<_> = SimulatedFleet::shares(connections).map(|share| start("clients", share.len())).collect();
        assert!(line(1).starts_with("all have reported"), "{}", line(1));
        let handshakes = began.elapsed();
        let (resident, idle) = at_rest(server.pid(), idle_while(connections));
        let push = |round| {
            let before = cpu_time(server.pid());
            nix::sys::signal::kill(server.pid(), Signal::SIGUSR1).unwrap();
            let micros = line(2 + round).split(' ').find_map(|word| word.parse().ok()).unwrap();
            (Duration::from_micros(micros), cpu_time(server.pid()) - before)
        };
        let (pushes, push_cpu) = (0..ROUNDS).map(push).unzip();
        Self { handshakes, resident, idle, pushes, push_cpu }
    }
}
