//! The stores, and several coordinators on real etcd.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod blobs;
mod conformance;
mod etcd_store;
mod failover;
mod keys;
mod meddler;
mod moving;
mod serving;
mod upgrades;

use muster_tests::{Build, Cluster, Coordinator, Etcd, Node, wait_for_some};

const FLEET: &str = "name = 'test'\nrollout.soak = '0s'\n[pools.edge]\n";
/// For tests in which no leader falls silent. No load on the machine can end it.
const LONG_LEASE: &str = "--etcd-lease=120s";

fn motd(text: &str) -> String {
    format!("{FLEET}[[files]]\npath = '/etc/motd'\ncontent = '{text}'\n")
}

/// Coordinator 0 leads until it is stopped.
fn steady(coordinators: usize) -> Cluster {
    Cluster::on(Etcd::start(1, &[]), &[LONG_LEASE]).with(coordinators, &Build::current())
}

/// Like [`Coordinator::wait_until_converged`], through elections.
#[track_caller]
fn converged(coordinator: &Coordinator, count: usize) -> Vec<Node> {
    wait_for_some(&format!("{count} nodes to converge"), || {
        let nodes = Node::list(&serde_json::from_str(&coordinator.run(&["nodes", "--json"]).stdout).ok()?);
        (nodes.len() == count && nodes.iter().all(|node| node.online && node.converged)).then_some(nodes)
    })
}
