//! A network namespace for each node, on a bridge in that of the calling thread. Nothing has a route out.

use std::fs::File;
use std::process::Command;

use muster_tests::{run, run_with_input};
use nix::sched::{CloneFlags, setns, unshare};

use crate::NODES;

pub const COORDINATOR: &str = "10.78.0.1";

pub struct Lan {
    hub: File,
    nodes: Vec<File>,
}

fn address(node: usize) -> String {
    format!("10.78.0.{}", 10 + node)
}

fn enter_new() -> File {
    unshare(CloneFlags::CLONE_NEWNET).expect("this test makes network namespaces, and needs root");
    File::open("/proc/thread-self/ns/net").unwrap()
}

fn ip(script: &str) {
    run_with_input(Command::new("ip").args(["-batch", "-"]), format!("link set lo up\n{script}\n")).ok();
}

impl Lan {
    /// Moves this thread into the hub for good.
    pub fn new() -> Self {
        let hub = enter_new();
        ip(&format!("link add hub type bridge\naddress add {COORDINATOR}/24 dev hub\nlink set hub up"));
        let path = format!("/proc/{}/fd/{}", std::process::id(), std::os::fd::AsRawFd::as_raw_fd(&hub));
        let node = |node| {
            let (own, address) = (enter_new(), address(node));
            ip(&format!(
                "link add eth0 type veth peer name port{node}\nlink set port{node} netns {path}
                address add {address}/24 dev eth0\nlink set eth0 up"
            ));
            setns(&hub, CloneFlags::CLONE_NEWNET).unwrap();
            ip(&format!("link set port{node} master hub up"));
            own
        };
        let nodes = (0..NODES).map(node).collect();
        Self { hub, nodes }
    }

    /// What `start` runs is on this node.
    pub fn on(&self, node: usize, start: impl FnOnce()) {
        setns(&self.nodes[node], CloneFlags::CLONE_NEWNET).unwrap();
        start();
        setns(&self.hub, CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Silently drops all that passes between the coordinator and the nodes that are `cut`, and UDP for the others.
    pub fn drop_packets(&self, cut: &[usize], without_udp: &[usize]) {
        let chain = |hook: &str, end: &str| {
            let all = cut.iter().map(|node| format!("ip {end} {} drop;", address(*node)));
            let udp = without_udp.iter().map(|node| format!("ip {end} {} ip protocol udp drop;", address(*node)));
            format!("chain {hook} {{ type filter hook {hook} priority 0; {} }};", all.chain(udp).collect::<String>())
        };
        let (input, output) = (chain("input", "saddr"), chain("output", "daddr"));
        run(Command::new("nft")
            .arg(format!("table ip chaos; delete table ip chaos; table ip chaos {{ {input} {output} }}")))
        .ok();
    }
}
