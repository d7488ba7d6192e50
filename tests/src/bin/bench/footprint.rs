//! What an agent costs its machine, and how quickly it repairs a file.

use std::fs::File;
use std::io::{self, Read};
use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_shared::durable;
use muster_tests::{Agent, Build, Coordinator, PATIENCE};

use crate::table::{Row, Table, Value};
use crate::usage::{cpu_time, memory};

/// Long enough for the threads that applied the files to end.
const SETTLE: Duration = Duration::from_secs(12);
/// One of the reconciler's sweeps, and two samples.
const IDLE: Duration = Duration::from_secs(60);

pub fn measure(build: &Build, table: &Table) {
    let (size, limit) = (Value::bytes(build.agent().metadata().unwrap().len()), Value::bytes(6_000_000));
    table.add(Row::new("agent-binary", "Agent binary, static and stripped", size).at_most(limit));

    let coordinator = Coordinator::start_with(build, "127.0.0.1", &[]);
    let files: String = (0..20).map(|n| format!("[[files]]\npath = '/etc/f{n}'\ncontent = 'file {n}'\n")).collect();
    let fleet = format!("name = 'bench'\n[pools.edge]\n{files}");
    coordinator.apply(&fleet);
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    sleep(SETTLE);
    let [launcher, child] = agent.pids()[..] else { panic!("expected a launcher and its child") };
    let both = |file, field| Value::bytes(memory(launcher, file, field) + memory(child, file, field));

    let used = || cpu_time(launcher) + cpu_time(child);
    let before = used();
    sleep(IDLE);
    let (cpu, rss) = (Value::cpu(used() - before, IDLE), both("smaps_rollup", "Rss:"));
    table.add(
        Row::new("agent-idle-memory", "Agent memory when idle", rss)
            .at_most(limit)
            .also("with shared pages counted once", both("smaps_rollup", "Pss:")),
    );
    table.add(Row::new("agent-idle-cpu", "Agent CPU when idle", cpu).at_most(Value::cpu(IDLE / 2000, IDLE)));

    repair(&agent, table);

    let large = File::create(coordinator.fleet_dir().join("large"));
    io::copy(&mut File::open("/dev/urandom").unwrap().take(1 << 30), &mut large.unwrap()).unwrap();
    coordinator.try_apply(&format!("{fleet}[[files]]\npath = '/large'\nsource = 'large'\n"), &["--timeout", "5m"]).ok();
    assert_eq!(agent.path("/large").metadata().unwrap().len(), 1 << 30);
    table.add(
        Row::new("agent-peak-memory", "Agent memory while taking a 1 GiB file", both("status", "VmHWM:"))
            .at_most(Value::bytes(20_000_000)),
    );
    sleep(SETTLE);
    table.add(
        Row::new("agent-memory-after", "Agent memory when idle after a 1 GiB file", both("smaps_rollup", "Rss:"))
            .at_most(limit)
            .baseline("before", rss),
    );
}

fn repair(agent: &Agent, table: &Table) {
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
    table.add(
        Row::new("repair", "A file changed by hand is put back", Value::times(repairs))
            .at_most(Value::millis(100))
            .baseline("a synced write", Value::times(writes)),
    );
}
