//! A node that answers each desired state with a report that the test chooses.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use muster_shared::report::{
    Address, CheckState, CheckStatus, Disk, Facts, Received, Sample, Status, Upgrade, VrrpState, VrrpStatus,
};
use muster_shared::wire::{Assembler, Message};
use muster_tests::{Coordinator, ScriptedAgent};

pub const VIP: &str = "10.77.0.100";

pub struct Puppet {
    reports: Option<mpsc::Sender<Status>>,
    thread: Option<JoinHandle<()>>,
}

impl Puppet {
    /// Its address is 10.77.0.`host`, and `text` stands wherever its facts and samples have room for some.
    pub fn join(coordinator: &Coordinator, pool: &str, name: &str, host: u8, text: &str) -> Self {
        let mut agent = ScriptedAgent::connect(&coordinator.join_token(pool, &["--name", name]));
        agent.reconnect_with(&agent.join());
        let mut session = agent.open(&Message::Greeting(ScriptedAgent::greeting(coordinator)));
        assert!(matches!(session.receive(), Message::Welcome(_)));
        let addresses = vec![Address { interface: "eth0".into(), ip: [10, 77, 0, host].into(), prefix: 24 }];
        let facts = Facts { os: text.into(), cpus: 4, memory_bytes: 8 << 30, addresses, ..Facts::default() };
        let disks = vec![Disk { mount: text.into(), total_bytes: 80 << 30, available_bytes: 50 << 30 }];
        let sample = Sample { uptime_seconds: 90_000, load: [1.5, 1.25, 1.0], memory_available_bytes: 6 << 30, disks };
        for message in [Message::Facts(facts), Message::Sample(sample), Message::Upgrade(Upgrade::default())] {
            session.send(&message);
        }

        let (reports, chosen) = mpsc::channel();
        let thread = thread::spawn(move || {
            let (mut assembler, mut status, mut said) = (Assembler::default(), Status::default(), None);
            loop {
                if said.as_ref() != Some(&status) {
                    session.send(&Message::Status(status.clone()));
                    said = Some(status.clone());
                }
                session.send(&Message::Confirm(1));
                for message in std::iter::repeat_with(|| session.receive()).take_while(|m| *m != Message::Confirmed(1))
                {
                    if let Some(desired) = assembler.push(message).unwrap() {
                        let (generation, digest) = (desired.header.generation, desired.header.digest);
                        status.about = Some(Received { generation, digest });
                    }
                }
                match chosen.recv_timeout(Duration::from_millis(200)) {
                    Ok(report) => status = Status { about: status.about, ..report },
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return drop(agent),
                }
            }
        });
        coordinator.wait_for_node(name, "report", |node| node.healthy);
        Self { reports: Some(reports), thread: Some(thread) }
    }

    pub fn report(&self, status: Status) {
        self.reports.as_ref().unwrap().send(status).unwrap();
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        self.reports = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

pub fn failing(check: &str, message: &str) -> Status {
    let check = CheckStatus { name: check.parse().unwrap(), state: CheckState::Failing, message: Some(message.into()) };
    Status { checks: vec![check], ..Status::default() }
}

pub fn peer(state: VrrpState) -> Status {
    let (instance, addresses) = ("front".into(), vec![VIP.parse().unwrap()]);
    let vrrp =
        VrrpStatus { instance, router_id: Some(51), addresses, state, drainable: true, problem: None, repairs: 0 };
    Status { vrrp: vec![vrrp], ..Status::default() }
}
