//! A UDP relay in front of a coordinator: a stateful firewall, and a meter, for tests without root.

use std::collections::HashMap;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::spawn;
use std::time::Duration;

use crate::{Build, Coordinator};

#[derive(Default)]
struct Shared {
    target: OnceLock<SocketAddr>,
    #[allow(clippy::type_complexity, reason = "it is named once")]
    rule: Mutex<Option<Box<dyn Fn() -> bool + Send>>>,
    delivered: AtomicU64,
    dropped: AtomicBool,
}

pub struct Relay(Arc<Shared>);

impl Relay {
    /// A coordinator that agents know only by the relay's address.
    pub fn with_coordinator(build: &Build) -> (Self, Coordinator) {
        let (front, shared) = (Arc::new(socket()), Arc::new(Shared::default()));
        let coordinator = Coordinator::start_with(build, "127.0.0.1", &[&front.local_addr().unwrap().to_string()]);
        shared.target.set(coordinator.address().parse().unwrap()).unwrap();
        let relay = Self(shared.clone());
        spawn(move || forward(&front, &shared));
        (relay, coordinator)
    }

    /// Drops new flows whenever `rule` holds. Open ones go on, as they do under a bad firewall rule.
    pub fn block_new_flows_when(&self, rule: impl Fn() -> bool + Send + 'static) {
        *self.0.rule.lock().unwrap() = Some(Box::new(rule));
    }

    /// Bytes of UDP payload from the coordinator to agents so far.
    pub fn delivered(&self) -> u64 {
        self.0.delivered.load(Relaxed)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.0.dropped.store(true, Relaxed);
    }
}

fn socket() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBuf, &(4 << 20)).unwrap();
    socket
}

fn receive(socket: &UdpSocket, shared: &Shared, mut take: impl FnMut(&[u8], SocketAddr)) {
    let mut packet = [0; 2048];
    while !shared.dropped.load(Relaxed) {
        if let Ok((length, sender)) = socket.recv_from(&mut packet) {
            take(&packet[..length], sender);
        }
    }
}

fn forward(front: &Arc<UdpSocket>, shared: &Arc<Shared>) {
    let mut flows: HashMap<SocketAddr, Arc<UdpSocket>> = HashMap::new();
    receive(front, shared, |packet, agent| {
        if !flows.contains_key(&agent) && shared.rule.lock().unwrap().as_ref().is_some_and(|blocks| blocks()) {
            return;
        }
        let back = flows.entry(agent).or_insert_with(|| {
            let back = Arc::new(socket());
            let (from, front, shared) = (back.clone(), front.clone(), shared.clone());
            spawn(move || {
                receive(&from, &shared, |packet, _| {
                    shared.delivered.fetch_add(front.send_to(packet, agent).unwrap_or(0) as u64, Relaxed);
                })
            });
            back
        });
        let _ = back.send_to(packet, shared.target.get().unwrap());
    });
}
