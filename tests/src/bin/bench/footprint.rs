//! What an agent costs its machine, and how quickly it repairs a file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_shared::durable;
use muster_tests::{Agent, Build, Coordinator, PATIENCE};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

use crate::{megabytes, row, spread};

/// Long enough for the threads that applied the files to end.
const SETTLE: Duration = Duration::from_secs(12);
/// One of the reconciler's sweeps, and two samples.
const IDLE: Duration = Duration::from_secs(60);

fn memory(pid: Pid, file: &str, field: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse::<u64>().unwrap() * 1024
}

pub fn measure(build: &Build) {
    row("Binary, static and stripped", &megabytes(build.agent().metadata().unwrap().len()), "6 MB", "");

    let coordinator = Coordinator::start_with(build, "127.0.0.1", &[]);
    let files: String = (0..20).map(|n| format!("[[files]]\npath = '/etc/f{n}'\ncontent = 'file {n}'\n")).collect();
    let fleet = format!("name = 'bench'\n[pools.edge]\n{files}");
    coordinator.apply(&fleet);
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    sleep(SETTLE);
    let [launcher, child] = agent.pids()[..] else { panic!("expected a launcher and its child") };
    let both = |file, field| memory(launcher, file, field) + memory(child, file, field);

    let used = |pid| Duration::from(clock_gettime(clock_getcpuclockid(pid).unwrap()).unwrap());
    let before = used(launcher) + used(child);
    sleep(IDLE);
    let share = (used(launcher) + used(child) - before).as_secs_f64() / IDLE.as_secs_f64();
    let (rss, pss) = (megabytes(both("smaps_rollup", "Rss:")), megabytes(both("smaps_rollup", "Pss:")));
    let own = megabytes(memory(launcher, "smaps_rollup", "Rss:"));
    let floor = format!("the launcher alone: {own}");
    row("Idle RSS, launcher plus agent", &format!("{rss} ({pss} with shared pages counted once)"), "6 MB", &floor);
    row("Idle CPU", &format!("{:.3}% of a core", share * 100.0), "0.05%", "");

    repair(&agent);

    let large = File::create(coordinator.fleet_dir().join("large"));
    io::copy(&mut File::open("/dev/urandom").unwrap().take(1 << 30), &mut large.unwrap()).unwrap();
    coordinator.try_apply(&format!("{fleet}[[files]]\npath = '/large'\nsource = 'large'\n"), &["--timeout", "5m"]).ok();
    assert_eq!(agent.path("/large").metadata().unwrap().len(), 1 << 30);
    row("Peak RSS while taking a 1 GiB file", &megabytes(both("status", "VmHWM:")), "20 MB", &format!("idle: {rss}"));
    sleep(SETTLE);
    row("Idle RSS after that", &megabytes(both("smaps_rollup", "Rss:")), "6 MB", &format!("before: {rss}"));
}

fn repair(agent: &Agent) {
    let (mut repairs, mut writes) = (Vec::new(), Vec::new());
    // Each file once, because the agent slows down for one that somebody keeps changing.
    for n in 0..20 {
        let (path, wanted) = (format!("/etc/f{n}"), Some(format!("file {n}")));
        agent.write(&path, "changed by hand");
        let changed = Instant::now();
        while agent.read(&path) != wanted {
            assert!(changed.elapsed() < PATIENCE, "{path} was not put back");
            sleep(Duration::from_micros(200));
        }
        repairs.push(changed.elapsed());
        sleep(Duration::from_millis(100));

        let began = Instant::now();
        durable::replace(&agent.path("/unmanaged"), b"plain", 0o644).unwrap();
        writes.push(began.elapsed());
    }
    row(
        "A changed file is put back",
        &spread(repairs),
        "100 ms",
        &format!("a bare synced replace: {}", spread(writes)),
    );
}
