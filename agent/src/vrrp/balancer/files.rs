//! The files of Muster's HAProxy: its unit, its config, and the states that its backends start in.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::sync::Mutex;

use muster_shared::blob::Hash;

use crate::host::lock;
use crate::layout::Layout;
use crate::vrrp::tracks;

pub const UNIT: &str = "muster-balancer.service";
pub const UNIT_FILE: &str = "/etc/systemd/system/muster-balancer.service";
pub const UNIT_TEXT: &str = include_str!("muster-balancer.service");
pub const CONFIG: &str = "/etc/muster-balancer/haproxy.cfg";
/// Has every backend down. Without it HAProxy takes each for up until a check says otherwise.
pub const UNCHECKED: &str = "/etc/muster-balancer/unchecked.state";
pub const RUNTIME: &str = "/run/muster-balancer";

/// The whole config, and the digest by which a worker that runs it is known.
pub fn config(services: &str) -> (String, String) {
    let text = format!(
        "# Written by Muster, which puts back any change.
global
    user haproxy
    group haproxy
    chroot {RUNTIME}
    stats socket {RUNTIME}/worker.sock mode 600 level admin expose-fd listeners
    server-state-file {RUNTIME}/servers.state
    max-spread-checks 1ms
    description DIGEST

{services}"
    );
    let digest = format!("{:.16}", Hash::of(text.as_bytes()));
    (text.replacen("DIGEST", &digest, 1), digest)
}

/// Each line's words, beside the name of the listener that it belongs to.
fn statements(config: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    config.lines().scan("", |listener, line| {
        *listener = line.strip_prefix("listen ").unwrap_or(listener);
        Some((*listener, line.split_whitespace().collect()))
    })
}

pub fn bound_addresses(config: &str) -> impl Iterator<Item = SocketAddr> {
    statements(config)
        .filter_map(|(_, words)| if let ["bind", address, ..] = words[..] { address.parse().ok() } else { None })
}

/// The VIPs that have a service.
pub fn vips(config: &str) -> BTreeSet<String> {
    statements(config).filter_map(|(listener, _)| Some(listener.split_once(':')?.0.to_owned())).collect()
}

pub(super) fn closing_listeners(layout: &Layout) -> Vec<String> {
    let config = fs::read_to_string(layout.locate(CONFIG)).unwrap_or_default();
    let closing = statements(&config).filter(|(_, words)| words.contains(&"on-marked-down"));
    closing.map(|(listener, _)| listener.to_owned()).collect()
}

/// In the form of `show servers state`. HAProxy's own dump would lack the servers that a reload adds.
pub fn states(config: &str, up: &BTreeSet<String>) -> String {
    let line = |(listener, words): (&str, Vec<&str>)| {
        let ["server", name, address, ..] = words[..] else { return None };
        let (port, state) =
            (address.rsplit(':').next()?, if up.contains(&format!("{listener}/{name}")) { 2 } else { 0 });
        // Not in maintenance, weighted as in the config, and with a check that is enabled and has not run yet.
        Some(format!("0 {listener} 0 {name} - {state} 0 1 1 0 1 0 0 6 0 0 0 - {port} -\n"))
    };
    ["1\n".to_owned()].into_iter().chain(statements(config).filter_map(line)).collect()
}

/// For the next reload, whoever asks for it.
pub(super) fn save_states(layout: &Layout, up: BTreeSet<String>) {
    // States for a config that has just been replaced must not overwrite those for the new one.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    if let Ok(config) = fs::read_to_string(layout.locate(CONFIG)) {
        let _ = tracks::write(&layout.locate(RUNTIME).join("servers.state"), &states(&config, &up));
    }
}
