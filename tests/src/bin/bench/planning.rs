//! How `check` and `plan` grow with the fleet. No machine is contacted, and none exists.

use std::fmt::Write;
use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;
use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_tests::{Build, Coordinator};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::table::{Row, Table, Value};
use crate::usage;

const SIZES: [u32; 2] = [1000, 10_000];
/// Ten times the machines, and a half for the logarithms of sorted maps.
const MOST_GROWTH: f64 = 15.0;
const ROUNDS: usize = 3;
const POOLS: u32 = 10;
const TEMPLATE: &str = "{{ node.name }} at {{ vars.site }}\n{% for lb in pools.lb %}{{ lb.address }}\n{% endfor %}";

/// Each machine has a tag, a `[nodes]` table and a file of its own, and shares files with its rack and with all.
fn fleet(machines: u32, closed: u16, watched: u16) -> String {
    let mut text = format!(
        "name = 'bench'\n[providers.rack]\nkind = 'static'\nbootstrap_key = 'key'\nport = {closed}\n\
         [pools.lb]\nprovider = 'rack'\nhostname = 'lb-{{index}}'\nvars.site = 'front'\n\
         machines = [{{ address = '127.0.0.1', port = {watched} }}, '127.0.0.2']\n\
         [[files]]\npath = '/etc/site'\ntemplate = 'site.j2'\n[[firewall]]\nports = [22]\nfrom = ['lb']\n"
    );
    (0..10).for_each(|file| writeln!(text, "[[files]]\npath = '/etc/all/{file}'\ncontent = '{file}'").unwrap());
    for pool in 0..POOLS {
        let (mut listed, mut tables) = (String::new(), String::new());
        for index in 1..=machines / POOLS {
            let number = pool * machines / POOLS + index;
            let (address, name) = (Ipv4Addr::from_bits(0x7f01_0000 + number), format!("p{pool}-{index}"));
            writeln!(listed, "{{ address = '{address}', tags = ['m{number}', 'rack{}'] }},", number / 10).unwrap();
            writeln!(tables, "[nodes.{name}]\nvars.site = 'site {number}'").unwrap();
            writeln!(tables, "[[files]]\nnodes = ['{name}']\npath = '/etc/own'\ncontent = '{number}'").unwrap();
            if number.is_multiple_of(10) {
                let rack = number / 10;
                writeln!(tables, "[[files]]\ntags = ['rack{rack}']\npath = '/etc/rack/{rack}'\ncontent = ''").unwrap();
            }
        }
        write!(text, "[pools.p{pool}]\nprovider = 'rack'\nhostname = '{{pool}}-{{index}}'\n").unwrap();
        write!(text, "machines = [\n{listed}]\n{tables}").unwrap();
    }
    text
}

struct Cost {
    time: Duration,
    /// Of the command and the coordinator together.
    cpu: Duration,
    memory: u64,
}

fn cost(coordinator: &Coordinator, arguments: &[&str]) -> Cost {
    let used = || {
        let commands = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        let micros = (commands.user_time() + commands.system_time()).num_microseconds();
        Duration::from_micros(micros as u64) + usage::cpu_time(coordinator.pid())
    };
    let (before, start, mut memory) = (used(), Instant::now(), 0);
    let mut child = coordinator.command(arguments).stdout(Stdio::null()).spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        // The last millisecond is missed, in which it only frees memory.
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse().ok());
        memory = memory.max(peak.unwrap_or(0_u64) * 1024);
        sleep(Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success(), "muster {arguments:?} failed");
    Cost { time: start.elapsed(), cpu: used() - before, memory }
}

/// Each figure's id, its words and its value.
fn figures(build: &Build, machines: u32) -> Vec<(String, String, Value)> {
    let coordinator = Coordinator::start_with(build, "127.0.0.1", &[]);
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let watched = TcpListener::bind("127.0.0.1:0").unwrap();
    coordinator.write("key", "-----BEGIN OPENSSH PRIVATE KEY-----\n");
    coordinator.write("site.j2", TEMPLATE);
    coordinator.write("fleet.toml", fleet(machines, closed, watched.local_addr().unwrap().port()));

    // This one also uploads each content, and waits for the disk.
    let start = Instant::now();
    let plan = coordinator.run(&["plan", "fleet.toml", "--json"]).json();
    let mut figures =
        vec![("first-plan".to_owned(), "Time of the first `plan`".to_owned(), Value::time(start.elapsed()))];
    let reached = |subject: &str| -> usize {
        let changes = plan["changes"].as_array().unwrap().iter().filter(|change| change["subject"] == subject);
        changes.map(|change| change["nodes"].as_array().unwrap().len()).sum()
    };
    assert_eq!([reached("file:/etc/own"), reached("file:/etc/site") - 2], [machines as usize; 2]);

    for command in ["check", "plan"] {
        let costs = [(); ROUNDS].map(|()| cost(&coordinator, &[command, "fleet.toml"]));
        let memory = costs.iter().map(|cost| cost.memory).max().unwrap();
        let values = [
            ("time", "Time", Value::times(costs.iter().map(|cost| cost.time))),
            ("cpu", "CPU time", Value::times(costs.iter().map(|cost| cost.cpu))),
            ("memory", "Peak memory", Value::bytes(memory)),
        ];
        figures.extend(
            values.map(|(id, what, value)| (format!("{command}-{id}"), format!("{what} of `{command}`"), value)),
        );
    }
    let peak = Value::bytes(usage::memory(coordinator.pid(), "status", "VmHWM:"));
    figures.push(("plan-coordinator-memory".into(), "Peak memory of the coordinator in `plan`".into(), peak));

    watched.set_nonblocking(true).unwrap();
    assert_eq!(watched.accept().unwrap_err().kind(), ErrorKind::WouldBlock, "a machine was contacted");
    figures
}

pub fn measure(build: &Build, table: &Table) {
    const BASELINE: &str = "1,000 machines";
    let [few, many] = SIZES.map(|machines| figures(build, machines));
    for ((_, _, baseline), (id, figure, value)) in few.into_iter().zip(many) {
        let row = Row::new(format!("{id}-10000"), format!("{figure}, with 10,000 machines"), value);
        table.add(row.baseline(BASELINE, baseline).at_most_times(MOST_GROWTH, BASELINE));
    }
}
