//! What an upgrade costs: bytes on the wire, and time without reports.

use std::time::{Duration, SystemTime};

use muster_shared::blob;
use muster_tests::{Agent, Build, Relay, run, wait_for_some};

use crate::table::{Row, Table, Value};

const FLEET: &str = "name = 'bench'\n[rollout]\nsoak = '0s'\n[pools.edge]\n";
const SWITCHES: usize = 10;

/// When the agent last logged a line with this text.
fn logged(agent: &Agent, text: &str) -> Option<SystemTime> {
    let log = agent.log();
    humantime::parse_rfc3339(log.lines().rfind(|line| line.contains(text))?.split(' ').next()?).ok()
}

pub fn measure(old: &Build, new: &Build, table: &Table) {
    let (relay, coordinator) = Relay::with_coordinator(old);
    coordinator.apply(FLEET);
    let mut agent = Agent::join(&coordinator, "edge", "edge-1");
    run(coordinator.command(&["release", "add"]).arg(new.agent())).ok();
    // From the old agent's last confirmed report to the new one's first.
    let switch_to = |build: &Build| -> Duration {
        coordinator.apply(&format!("{FLEET}[agent]\ncommit = '{}'", build.commit()));
        assert_eq!(coordinator.node("edge-1").unwrap().commit, build.commit());
        let (left, back) = (logged(&agent, "switching to agent"), logged(&agent, "has passed its trial"));
        back.unwrap().duration_since(left.unwrap()).unwrap()
    };

    let before = relay.delivered();
    let mut gaps = vec![switch_to(new)];
    let sent = relay.delivered() - before;
    let binary = std::fs::read(new.agent()).unwrap();
    let packed: usize =
        binary.chunks(blob::CHUNK).map(|chunk| blob::pack(chunk).map_or(chunk.len(), |p| p.len())).sum();
    table.add(
        Row::new(
            "upgrade-sent",
            "Sent for an upgrade, of the binary's size",
            Value::percent(sent as f64 * 100.0 / binary.len() as f64),
        )
        .at_most(Value::percent(25.0))
        .also("that is", Value::bytes(sent))
        .baseline("whole", Value::bytes(binary.len() as u64))
        .baseline("compressed", Value::bytes(packed as u64)),
    );

    gaps.extend([old, new].into_iter().cycle().take(SWITCHES - 1).map(switch_to));
    let restarts = (0..SWITCHES).map(|_| {
        let stopped = SystemTime::now();
        agent.restart_with("");
        wait_for_some("the link", || logged(&agent, "connected to")?.duration_since(stopped).ok())
    });
    table.add(
        Row::new("upgrade-gap", "Gap in a node's reports during its upgrade", Value::times(gaps))
            .at_most(Value::millis(1000))
            .baseline("a restart", Value::times(restarts)),
    );
}
