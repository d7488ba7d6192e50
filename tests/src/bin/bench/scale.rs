//! What 100, 1,000 and 10,000 nodes cost the coordinator, beside bare quinn with as many connections.

mod floor;

use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_shared::report::{Facts, Status};
use muster_shared::wire::{self, Greeting, Message};
use muster_tests::{Build, Coordinator, Depth, ScriptedAgent, SimulatedFleet};
use nix::unistd::Pid;

use crate::table::{Row, Table, Value};
use crate::usage::{cpu_time, memory, time_of};
use floor::Floor;

const LARGEST: usize = 10_000;
const ROUNDS: usize = 3;
/// Each node has these beside the file that changes.
const OTHER_FILES: usize = 10;
const DEAF: usize = 100;
/// Three rounds of keep-alives.
const IDLE: Duration = Duration::from_secs(12);
const PATIENCE: Duration = Duration::from_secs(300);

/// MUSTER_BENCH_NODES, like `100,3000`, chooses other sizes.
pub fn measure(build: &Build, table: &Table, thorough: bool) {
    let sizes = std::env::var("MUSTER_BENCH_NODES").unwrap_or(format!("100,1000,{LARGEST}"));
    for nodes in sizes.split(',').map(|size| size.parse().expect("MUSTER_BENCH_NODES takes numbers")) {
        let floor = Floor::measure(nodes);
        let mut site = Site::start(build, nodes, table);
        site.rest(&floor);
        site.ask();
        site.deliver_to_whole_agents(if nodes < LARGEST || thorough { ROUNDS } else { 1 });
        site.crash(&floor);
        site.deliver_to_links(&floor);
    }
}

/// Gives how long it took.
fn until(what: &str, pause: Duration, is_done: impl Fn() -> bool) -> Duration {
    let began = Instant::now();
    while !is_done() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(pause);
    }
    began.elapsed()
}

/// Resident memory, and the CPU time of an idle while.
fn at_rest(pid: Pid, idle: Duration) -> (u64, Value) {
    let before = cpu_time(pid);
    sleep(idle);
    (memory(pid, "smaps_rollup", "Rss:"), Value::cpu(cpu_time(pid) - before, idle))
}

fn idle_while(nodes: usize) -> Duration {
    if nodes < LARGEST { IDLE / 3 } else { IDLE }
}

fn content(revision: u64) -> String {
    format!("{revision:.>1024}")
}

fn fleet(revision: u64) -> String {
    let others = (0..OTHER_FILES).map(|n| format!("[[files]]\npath = '/etc/f{n}'\ncontent = 'file {n}'\n"));
    let changing = format!("[[files]]\npath = '/etc/changing'\ncontent = '{}'\n", content(revision));
    format!("name = 'bench'\n[pools.edge]\nhostname = 'edge-{{index}}'\n{}{changing}", others.collect::<String>())
}

/// It asks for the agent's binary, which fills all that the coordinator may send it, and reads no more.
fn deaf_node(token: &str, greeting: &Greeting) -> impl Sized + use<> {
    let mut agent = ScriptedAgent::connect(token);
    agent.reconnect_with(&agent.join());
    let mut session = agent.open(&Message::Greeting(greeting.clone()));
    session.send(&Message::Facts(Facts::default()));
    session.send(&Message::Status(Status::default()));
    session.desired();
    let fetch = agent.finish(async {
        let (mut send, receive) = agent.connection.open().await.unwrap();
        wire::open(&mut send, &Message::Fetch((greeting.binary, 0))).await.unwrap();
        (send, receive)
    });
    (agent, session, fetch)
}

/// How long each `apply` took, and how much CPU time the coordinator used for it.
struct Deliveries(Vec<Duration>, Vec<Duration>);

struct Site<'a> {
    crowd: SimulatedFleet,
    coordinator: Coordinator,
    nodes: usize,
    revision: u64,
    empty: u64,
    table: &'a Table,
}

impl<'a> Site<'a> {
    fn start(build: &Build, nodes: usize, table: &'a Table) -> Self {
        let coordinator = Coordinator::start_with(build, "127.0.0.1", &[]);
        coordinator.apply(&fleet(1));
        let empty = memory(coordinator.pid(), "smaps_rollup", "Rss:");
        let crowd = SimulatedFleet::join(&coordinator, "edge", nodes, Depth::Whole);
        let site = Self { crowd, coordinator, nodes, revision: 1, empty, table };
        table.add(site.row("join", "all join", Value::time(site.until_converged())));
        site
    }

    fn row(&self, id: &str, figure: &str, measured: Value) -> Row {
        Row::new(format!("{id}-{}", self.nodes), format!("{} nodes: {figure}", self.nodes), measured)
    }

    /// Only the largest fleet has targets.
    fn add(&self, row: Row, target: impl FnOnce(Row) -> Row) {
        self.table.add(if self.nodes == LARGEST { target(row) } else { row });
    }

    fn until_converged(&self) -> Duration {
        let pause = Duration::from_micros(50) * self.nodes as u32;
        until("all nodes to converge", pause, || self.coordinator.status()["nodes"]["converged"] == self.nodes)
    }

    fn rest(&self, floor: &Floor) {
        let (resident, cpu) = at_rest(self.coordinator.pid(), idle_while(self.nodes));
        let each = |bytes: u64| Value::bytes(bytes / self.nodes as u64);
        let row = self.row("coordinator-memory", "the coordinator's memory", Value::bytes(resident));
        let row = row.also("for each node", each(resident.saturating_sub(self.empty)));
        self.add(row.baseline("bare", Value::bytes(floor.resident)), |row| row.at_most_times(1.5, "bare"));
        let row = self.row("coordinator-idle", "its CPU when idle", cpu).baseline("bare", floor.idle);
        self.add(row, |row| row.at_most(Value::cpu(IDLE / 10, IDLE)));
    }

    fn ask(&self) {
        let time = |arguments: &[&str]| Value::times((0..7).map(|_| time_of(self.coordinator.command(arguments))));
        for (id, command, most) in [("status", &["status"][..], 100), ("nodes", &["nodes", "--json"], 500)] {
            let row = self.row(id, &format!("`muster {}`", command.join(" ")), time(command));
            self.add(row.baseline("`muster --version`", time(&["--version"])), |row| row.at_most(Value::millis(most)));
        }
    }

    fn apply(&mut self, wait: &str) -> Duration {
        self.revision += 1;
        self.coordinator.write("fleet.toml", fleet(self.revision));
        time_of(self.coordinator.command(&["apply", "--yes", "--at-once", "--wait", wait, "--timeout", "5m"]))
    }

    fn deliver(&mut self, rounds: usize) -> Deliveries {
        let round = |_| {
            let before = cpu_time(self.coordinator.pid());
            let taken = (self.apply("all"), cpu_time(self.coordinator.pid()) - before);
            until("the simulator to say so too", Duration::from_millis(1), || self.crowd.has_taken(self.revision));
            taken
        };
        let (times, cpu) = (0..rounds).map(round).unzip();
        Deliveries(times, cpu)
    }

    fn deliver_to_whole_agents(&mut self, rounds: usize) {
        let Deliveries(times, cpu) = self.deliver(rounds);
        assert_eq!(self.crowd.count_having("/etc/changing", &content(self.revision)), self.nodes);
        let resident = memory(self.coordinator.pid(), "smaps_rollup", "Rss:");
        let lost = self.coordinator.run(&["events", "--limit", "5000"]).ok().matches("offline: ").count();
        let row = self.row("apply-whole", "`apply --at-once` of a 1 KiB file, to whole agents", Value::times(times));
        let row = row.also("the coordinator's CPU time", Value::times(cpu));
        let row = row.also("its memory afterwards", Value::bytes(resident));
        self.table.add(row.also("links lost since the join", Value::count(lost as u64)));
    }

    fn crash(&mut self, floor: &Floor) {
        self.coordinator.kill();
        let began = Instant::now();
        self.coordinator.restart();
        self.until_converged();
        let row = self.row("reconnect", "all are back after `kill -9` and a restart", Value::time(began.elapsed()));
        self.add(row.baseline("bare", Value::time(floor.handshakes)), |row| row.at_most(Value::millis(30_000)));
    }

    fn deliver_to_links(&mut self, floor: &Floor) {
        self.crowd.restart(Depth::Links);
        until("the links to be up", Duration::from_millis(50), || self.crowd.has_taken(self.revision));
        self.until_converged();
        let Deliveries(times, cpu) = self.deliver(ROUNDS);
        let time =
            self.row("apply", "`apply --at-once` of a 1 KiB file, to nodes that only answer", Value::times(times));
        let cpu = self.row("apply-cpu", "the coordinator's CPU time for that", Value::times(cpu));
        self.add(time.baseline("bare", Value::times(floor.pushes.clone())), |row| row.at_most_times(2.0, "bare"));
        self.table.add(cpu.baseline("bare", Value::times(floor.push_cpu.clone())));
        self.deliver_beside_the_deaf();
    }

    /// `apply` would wait for those too, so this is the time until all others have the file.
    fn deliver_beside_the_deaf(&mut self) {
        let alone = self.until_taken();
        self.until_converged();
        let token = self.coordinator.join_token("edge", &["--uses", &DEAF.to_string()]);
        let greeting = ScriptedAgent::greeting(&self.coordinator);
        let _deaf: Vec<_> = (0..DEAF).map(|_| deaf_node(&token, &greeting)).collect();
        let beside = self.until_taken();
        let row = self.row("deaf", "the file reaches all, while 100 more have stopped reading", Value::time(beside));
        self.table.add(row.baseline("without them", Value::time(alone)));
    }

    fn until_taken(&mut self) -> Duration {
        let began = Instant::now();
        self.apply("none");
        until("all to take the file", Duration::from_millis(1), || self.crowd.has_taken(self.revision));
        began.elapsed()
    }
}
