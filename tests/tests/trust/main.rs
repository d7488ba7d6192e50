//! The claims of `docs/security.md`, against a real coordinator on loopback. Those about local users need root.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod floods;
mod impostors;
mod nodes;
mod strangers;
mod terminal;
mod users;

use muster_shared::transport::Transport;
use muster_tests::Coordinator;

const FLEET: &str = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]\n";
const BOTH: [Transport; 2] = [Transport::Quic, Transport::Tcp];

/// The port that is free for UDP may be taken for TCP.
fn start() -> Coordinator {
    let has_both = |coordinator: &Coordinator| {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        sockets.contains(&format!(":{:04X} 00000000:0000 0A", coordinator.port()))
    };
    std::iter::repeat_with(Coordinator::start).take(5).find(has_both).expect("it does not listen on TCP")
}

fn coordinator(more: &str) -> Coordinator {
    let coordinator = start();
    coordinator.apply(&format!("{FLEET}{more}"));
    coordinator
}

fn file(node: &str, content: &str) -> String {
    format!("[[files]]\nnodes = ['{node}']\npath = '/etc/motd'\ncontent = '{content}'\n")
}
