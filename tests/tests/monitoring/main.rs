//! Muster beside the tools that operators have: real Prometheus, a receiver of webhooks, and real Ansible.
//!
//! They are taken from `PATH`, to which `scripts/test` adds what `scripts/monitoring-tools` installs.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod health;
mod https;
mod inventory;
mod prometheus;
mod receiver;
mod webhooks;

use muster_shared::report::{Address, Facts, Status, VrrpState, VrrpStatus};
use muster_shared::transport::Transport;
use muster_shared::wire::Message;
use muster_tests::{Coordinator, ScriptedAgent, Stream};

/// A node of the pool `edge` that says what the test likes.
struct Peer {
    _agent: ScriptedAgent,
    session: Stream,
}

impl Peer {
    /// Its address is 127.0.0.1, so whoever is told of it stays on this machine.
    fn join(coordinator: &Coordinator, name: &str, kernel: &str) -> Self {
        let (_agent, mut session, _) = ScriptedAgent::enrol(coordinator, name, Transport::Quic);
        let addresses = vec![Address { interface: "eth0".into(), ip: [127, 0, 0, 1].into(), prefix: 8 }];
        session.send(&Message::Facts(Facts { addresses, kernel: kernel.into(), ..Facts::default() }));
        session.flush();
        Self { _agent, session }
    }

    fn report_vrrp(&mut self, instance: &str, state: VrrpState) {
        let vrrp = VrrpStatus {
            instance: instance.into(),
            router_id: Some(1),
            addresses: vec![[127, 0, 0, 100].into()],
            state,
            drainable: false,
            problem: None,
            repairs: 0,
        };
        self.session.send(&Message::Status(Status { vrrp: vec![vrrp], ..Status::default() }));
        self.session.flush();
    }
}
