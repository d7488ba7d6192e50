//! Ports that stay free while their program is stopped.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

/// Below those that the kernel gives to clients and to whoever asks for port 0.
const PORTS: Range<u32> = 10_000..20_000;

/// Free over UDP and TCP. The kernel's tables say so: a socket opened to try it could live on in another thread's child.
pub(crate) fn free_port() -> u16 {
    static GIVEN: AtomicU32 = AtomicU32::new(0);
    let read = |table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
    let sockets = ["udp", "udp6", "tcp", "tcp6"].map(read).concat();
    // Each process begins somewhere else.
    let first = std::process::id() % PORTS.end * 997;
    let next = |_| PORTS.start + (first + GIVEN.fetch_add(1, Ordering::Relaxed)) % (PORTS.end - PORTS.start);
    PORTS.map(next).find(|port| !sockets.contains(&format!(":{port:04X} "))).expect("no port is free") as u16
}
