//! Real agents and a real coordinator, in network namespaces with a bad router between them. They need root.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod fallback;
mod paths;

use muster_shared::identity::random;
use muster_tests::network::{CONTROL, Network};
use muster_tests::{Agent, Build, Coordinator, wait_for};

const FLEET: &str = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]\n";
const NO_UDP: &str = "meta l4proto udp drop";

fn coordinator(network: &Network) -> Coordinator {
    let coordinator = network.coordinator(&Build::current(), &[CONTROL]);
    coordinator.apply(FLEET);
    coordinator
}

/// The node `edge-N` at site N, for each of the first `count`.
fn agents(network: &Network, coordinator: &Coordinator, count: usize) -> Vec<Agent> {
    let start = |site| {
        let token = coordinator.join_token("edge", &["--name", &format!("edge-{site}")]);
        network.site(site).enter(|| Agent::start(coordinator.build(), &token))
    };
    let agents = Vec::from_iter((1..=count).map(start));
    coordinator.wait_until_converged(count);
    agents
}

/// In the order of the nodes' names.
#[track_caller]
fn wait_for_transports(coordinator: &Coordinator, wanted: &[&str]) {
    wait_for(&format!("the nodes to be on {wanted:?}"), || {
        let mut nodes = coordinator.nodes();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        nodes.iter().map(|node| node.json["transport"].as_str().unwrap_or("none")).eq(wanted.iter().copied())
    });
}

/// Gives a fleet file with `/noise`, which does not compress, and that file's content.
fn with_noise(coordinator: &Coordinator, kibibytes: usize) -> (String, Vec<u8>) {
    let content = Vec::from_iter((0..kibibytes).flat_map(|_| random::<1024>().unwrap()));
    coordinator.write("noise", &content);
    (format!("{FLEET}[[files]]\npath = '/noise'\nsource = 'noise'\n"), content)
}

#[track_caller]
fn deliver(coordinator: &Coordinator, agents: &[Agent], kibibytes: usize) {
    let (fleet, content) = with_noise(coordinator, kibibytes);
    coordinator.try_apply(&fleet, &["--at-once"]).ok();
    for agent in agents {
        wait_for("the file", || std::fs::read(agent.path("/noise")).is_ok_and(|found| found == content));
    }
}

fn sessions(agent: &Agent) -> usize {
    agent.log().matches("connected to").count()
}

#[track_caller]
fn assert_never_offline(coordinator: &Coordinator) {
    let events = coordinator.run(&["events"]).ok();
    assert!(!events.contains("online") && !events.contains("offline"), "{events}");
}
