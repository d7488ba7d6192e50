//! How soon an export is a file on another node, and what it costs the coordinator as the fleet grows.

use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_shared::blob::Hash;
use muster_shared::exports::Record;
use muster_shared::report::Facts;
use muster_shared::wire::{Greeting, Message};
use muster_tests::{Agent, Build, Coordinator, PATIENCE, ScriptedAgent, Stream, wait_for};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::table::{Row, Table, Value};
use crate::usage::cpu_time;

const FLEET: &str = "name = 'bench'\n[pools.real]\n[pools.crowd]\nhostname = 'crowd-{index}'\n\
    [[files]]\nnodes = ['reader']\npath = '/lone'\ntemplate = 'lone.j2'\n\
    [[files]]\nnodes = ['reader']\npath = '/all'\ntemplate = 'all.j2'\n\
    [[collect]]\nnodes = ['reader']\nfrom = { kinds = ['load'], nodes = ['crowd-1'] }\ndirectory = '/load'\n";
/// One node may send twice as many at once. Beyond that the coordinator would slow it down.
const EXPORTS: u32 = 20;
/// Changes this far apart are no burst.
const PAUSE: Duration = Duration::from_millis(700);

/// A node that only exports.
struct Exporter {
    _agent: ScriptedAgent,
    session: Stream,
}

impl Exporter {
    fn join(token: &str, greeting: &Greeting) -> Self {
        let mut agent = ScriptedAgent::connect(token);
        agent.reconnect_with(&agent.join());
        let mut session = agent.open(&Message::Greeting(greeting.clone()));
        session.send(&Message::Facts(Facts::default()));
        let mut exporter = Self { _agent: agent, session };
        exporter.export(0);
        exporter
    }

    /// Returns once the coordinator has stored it.
    fn export(&mut self, load: u32) {
        let record = |kind: &str, value| Record { kind: kind.into(), name: "main".into(), value };
        self.session.send(&Message::Exports(vec![record("key", "k".repeat(80)), record("load", load.to_string())]));
        self.session.send(&Message::Confirm(load.into()));
        while !matches!(self.session.receive(), Message::Confirmed(_)) {}
    }
}

/// From just before `act` until the reader's file ends as it should.
fn time(rounds: usize, reader: &Agent, path: &str, act: impl Fn(&str)) -> Value {
    let times = (0..rounds).map(|_| {
        sleep(PAUSE);
        let start = Instant::now();
        let value = format!("{:.12}", Hash::of(format!("{start:?}").as_bytes()));
        act(&value);
        while !reader.read(path).is_some_and(|text| text.trim_end().ends_with(&value)) {
            assert!(start.elapsed() < PATIENCE, "{path} did not follow");
            sleep(Duration::from_micros(200));
        }
        start.elapsed()
    });
    Value::times(times)
}

pub fn measure(build: &Build, table: &Table, thorough: bool) {
    let rounds = if thorough { 15 } else { 7 };
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let coordinator = Coordinator::start_with(build, "127.0.0.1", &[]);
    let list =
        |kind| format!("{{% for r in exports(kind='{kind}') %}}{{{{ r.node }}}} {{{{ r.value }}}}\n{{% endfor %}}");
    coordinator.write("lone.j2", list("lone"));
    coordinator.write("all.j2", list("key"));
    coordinator.apply(FLEET);
    let [writer, reader] = ["writer", "reader"].map(|name| Agent::join(&coordinator, "real", name));
    let export = |kind: &str, value: &str| drop(writer.run(&["export", "set", kind, "main", value]).ok());

    let applied = time(rounds, &reader, "/applied", |value| {
        coordinator.write(
            "fleet.toml",
            format!("{FLEET}[[files]]\nnodes = ['reader']\npath = '/applied'\ncontent = '{value}'"),
        );
        coordinator.run(&["apply", "--yes", "--at-once", "--wait", "none"]).ok();
    });
    let exported = time(rounds, &reader, "/lone", |value| export("lone", value));
    table.add(
        Row::new("export", "From `muster-agent export set` to the file on another node", exported)
            .at_most(Value::millis(100))
            .baseline("`apply --at-once`", applied),
    );

    let token = coordinator.join_token("crowd", &["--uses", "1000"]);
    let greeting = ScriptedAgent::greeting(&coordinator);
    let used = || cpu_time(coordinator.pid());
    let mut crowd = Vec::new();
    for size in [100, 1000] {
        crowd.resize_with(size, || Exporter::join(&token, &greeting));
        wait_for("every key", || reader.read("/all").unwrap().matches("crowd-").count() == size);
        let mut cost = |load: fn(u32) -> u32| {
            let before = used();
            (1..=EXPORTS).for_each(|round| crowd[0].export(load(round)));
            Value::time((used() - before) / EXPORTS)
        };
        let (changed, same) = (cost(|round| round), cost(|_| EXPORTS));
        wait_for("the last load", || reader.read("/load/crowd-1_load_main") == Some(EXPORTS.to_string()));
        let figure = format!("Coordinator CPU for one export, with {size} exporting nodes");
        table.add(Row::new(format!("export-cpu-{size}"), figure, changed).baseline("the same set again", same));
        let (lone, all) = (
            time(rounds, &reader, "/lone", |value| export("lone", value)),
            time(rounds, &reader, "/all", |value| export("key", value)),
        );
        table.add(
            Row::new(format!("export-{size}"), format!("Export to file, with {size} exporting nodes"), lone)
                .at_most(Value::millis(100))
                .also("a file that lists them all", all),
        );
    }
}
