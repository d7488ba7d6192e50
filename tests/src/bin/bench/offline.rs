//! How soon a node that falls silent is shown as offline.

use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_tests::{Agent, Build, Coordinator, PATIENCE};

use crate::table::{Row, Table, Value};

const NODES: u32 = 8;
/// So that the nodes die at different points between two keep-alives.
const STAGGER: Duration = Duration::from_millis(500);
const LOOK: Duration = Duration::from_millis(50);

pub fn measure(build: &Build, table: &Table) {
    let coordinator = Coordinator::start_with(build, "127.0.0.1", &[]);
    coordinator.apply("name = 'bench'\n[pools.edge]\n");
    let names: Vec<String> = (1..=NODES).map(|number| format!("edge-{number}")).collect();
    let agents: Vec<Agent> = names.iter().map(|name| Agent::join(&coordinator, "edge", name)).collect();

    let mut dying = Vec::new();
    // The last to join dies first, just after it has been heard: the worst case.
    for (name, agent) in names.iter().zip(&agents).rev() {
        // A stopped process closes nothing, and its kernel sends no error, as with a machine that has lost power.
        agent.suspend();
        dying.push((name, Instant::now()));
        sleep(STAGGER);
    }
    let mut times = Vec::new();
    while let Some((name, died)) = dying.first() {
        assert!(died.elapsed() < PATIENCE, "{name} is still shown as online");
        let nodes = coordinator.nodes();
        let is_offline = |name: &String| nodes.iter().any(|node| node.name == *name && !node.online);
        times.extend(dying.extract_if(.., |(name, _)| is_offline(name)).map(|(_, died)| died.elapsed()));
        sleep(LOOK);
    }
    let row = Row::new("offline", "A dead node is shown as offline", Value::times(times));
    table.add(row.at_most(Value::millis(15_000)));
}
