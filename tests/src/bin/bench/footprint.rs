//! What an agent costs its machine, beside other daemons, and how quickly it repairs a file.

use std::fs::File;
use std::io::{self, Read};
use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_shared::durable;
use muster_tests::{Agent, Build, Coordinator, PATIENCE};
use nix::unistd::Pid;

use crate::options::Options;
use crate::peers::{Bare, CONTROL, Delivery, Host, NodeExporter, Salt, with_hosts};
use crate::table::{Row, Table, Value};
use crate::usage::{cpu_time, evict, memory};

/// Long enough for the threads that applied the files to end.
const SETTLE: Duration = Duration::from_secs(12);
/// One of the reconciler's sweeps, and two samples.
const IDLE: Duration = Duration::from_secs(60);
const SCRAPES: u32 = 4;
const SMALL: u64 = 6_000_000;

fn total(pids: &[Pid], file: &str, field: &str) -> Value {
    Value::bytes(pids.iter().map(|&pid| memory(pid, file, field)).sum())
}

pub fn measure(build: &Build, table: &Table, options: &Options) {
    let [size, bare] = [build.agent(), options.bare_agent()].map(|path| Value::bytes(path.metadata().unwrap().len()));
    let row = Row::new("agent-binary", "Agent binary, static and stripped", size);
    table.add(row.at_most(Value::bytes(SMALL)).baseline("bare", bare));

    with_hosts(1, |hosts| {
        let coordinator = Coordinator::start_with(build, CONTROL, &[]);
        let files: String = (0..20).map(|n| format!("[[files]]\npath = '/etc/f{n}'\ncontent = 'file {n}'\n")).collect();
        let fleet = format!("name = 'bench'\n[pools.edge]\n{files}");
        coordinator.apply(&fleet);
        let token = coordinator.join_token("edge", &["--name", "edge-1"]);
        evict(&build.agent());
        let agent = hosts[0].inside(|| Agent::start(build, &token));
        coordinator.wait_until_converged(1);

        idle(&agent, hosts, table, options);
        repair(&agent, table);
        take_large_file(&agent, &coordinator, &fleet, table);
    });
}

/// All on one host and in the same minute.
fn idle(agent: &Agent, hosts: &[Host], table: &Table, options: &Options) {
    let bare = Bare::start(&options.bare_agent(), &hosts[0]);
    let exporter = NodeExporter::start(&options.peers, &hosts[0], table);
    let salt = Salt::start(&options.peers, hosts, table);
    Delivery::by_peer(hosts, "from-salt", &|| salt.apply()).change();
    sleep(SETTLE);

    let running = || [agent.pids(), bare.pids(), exporter.pids(), salt.minion()];
    let programs = running();
    assert_eq!(programs[0].len(), 2, "expected a launcher and its child");
    let used = |pids: &[Pid]| pids.iter().copied().map(cpu_time).sum::<Duration>();
    let (before, start) = (programs.each_ref().map(|pids| used(pids)), Instant::now());
    for _ in 0..SCRAPES {
        exporter.scrape();
        sleep(IDLE / SCRAPES);
    }
    assert!(running() == programs && programs.iter().all(|pids| !pids.is_empty()), "processes came or went");
    let cpu = std::array::from_fn(|at| Value::cpu(used(&programs[at]) - before[at], start.elapsed()));
    let [rss, pss] = ["Rss:", "Pss:"].map(|field| programs.each_ref().map(|pids| total(pids, "smaps_rollup", field)));

    let row = |id, figure, [ours, bare, exporter, minion]: [Value; 4]| {
        let row = Row::new(id, figure, ours).baseline("bare", bare);
        row.baseline("node_exporter", exporter).baseline("salt-minion", minion)
    };
    table
        .add(row("agent-idle-memory", "Agent memory when idle (RSS, all processes)", rss).at_most(Value::bytes(SMALL)));
    table.add(row("agent-idle-pss", "Agent memory when idle, with shared pages counted once (PSS)", pss));
    table.add(row("agent-idle-cpu", "Agent CPU when idle", cpu).at_most(Value::cpu(IDLE / 2000, IDLE)));
}

fn take_large_file(agent: &Agent, coordinator: &Coordinator, fleet: &str, table: &Table) {
    let rss = || total(&agent.pids(), "smaps_rollup", "Rss:");
    let (before, large) = (rss(), File::create(coordinator.fleet_dir().join("large")));
    io::copy(&mut File::open("/dev/urandom").unwrap().take(1 << 30), &mut large.unwrap()).unwrap();
    coordinator.try_apply(&format!("{fleet}[[files]]\npath = '/large'\nsource = 'large'\n"), &["--timeout", "5m"]).ok();
    assert_eq!(agent.path("/large").metadata().unwrap().len(), 1 << 30);
    let peak = total(&agent.pids(), "status", "VmHWM:");
    let row = Row::new("agent-peak-memory", "Agent memory while taking a 1 GiB file", peak);
    table.add(row.at_most(Value::bytes(20_000_000)));
    sleep(SETTLE);
    let row = Row::new("agent-memory-after", "Agent memory when idle after a 1 GiB file", rss());
    table.add(row.at_most(Value::bytes(SMALL)).baseline("before", before));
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
