//! Whether agents can reach the coordinator, as far as this host can tell.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::{join_all, select_ok};
use muster_shared::blob::Hash;
use muster_shared::checkup::Checkup;
use muster_shared::names::Endpoint;
use muster_shared::text;
use muster_shared::transport::{self, Connection, HANDSHAKE_TIMEOUT, Transport};
use nix::sys::resource::{Resource, getrlimit};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::backup;

/// With more nodes than this, the kernel's usual socket buffers drop packets when all of them call at once.
const LARGE_FLEET: usize = 200;
const AMPLE_BUFFER: u64 = 4 << 20;
/// Beside one for each node, should all of them fall back to TCP.
const SPARE_DESCRIPTORS: u64 = 512;

async fn shake_hands(target: SocketAddr, over: Transport, ca: Hash) -> Result<()> {
    let tls = Arc::new(transport::client_tls(ca, None)?);
    let connect = async {
        anyhow::Ok(match over {
            Transport::Tcp => Connection::dial_tcp(TcpStream::connect(target).await?, tls).await?,
            Transport::Quic => {
                let any: IpAddr =
                    if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
                let endpoint = quinn::Endpoint::client((any, 0).into())?;
                Connection::Quic(
                    endpoint.connect_with(transport::quic_client(tls)?, target, transport::SERVER_NAME)?.await?,
                )
            }
        })
    };
    timeout(HANDSHAKE_TIMEOUT, connect).await.ok().context("no answer")??.close("checked");
    Ok(())
}

/// What keeps each of QUIC and TCP from all of these.
async fn try_both(targets: &[SocketAddr], ca: Hash) -> [Option<String>; 2] {
    let first = async |over| {
        let attempts = targets.iter().map(|target| Box::pin(shake_hands(*target, over, ca)));
        select_ok(attempts).await.err().map(|error| format!("{error:#}"))
    };
    tokio::join!(first(Transport::Quic), first(Transport::Tcp)).into()
}

pub async fn check_listening(bound: SocketAddr, ca: Hash) -> Checkup {
    let mut checkup = Checkup::default();
    let ip = if bound.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { bound.ip() };
    let [quic, tcp] = try_both(&[(ip, bound.port()).into()], ca).await;
    for (protocol, failure, other) in [("UDP", &quic, &tcp), ("TCP", &tcp, &quic)] {
        let next = format!(
            "let {protocol} port {} through this host's firewall, and see that no other program has it",
            bound.port()
        );
        match failure.as_ref().map(|why| format!("{protocol} {bound}: {why}")) {
            None => checkup.ok("listening", &format!("on {protocol} {bound}")),
            Some(message) if other.is_none() => checkup.warn("listening", &message, &next),
            Some(message) => checkup.fault("listening", &message, &next),
        }
    }
    checkup
}

/// `is_reached`: nodes are online, so an address that is silent may only be so from here, as behind a NAT.
pub async fn check_addresses(addresses: &[Endpoint], ca: Hash, is_reached: bool) -> Checkup {
    let each = join_all(addresses.iter().map(|address| check_address(address, ca, is_reached))).await;
    let mut checkup = Checkup(each.into_iter().flat_map(|one| one.0).collect());
    match backup::tied_to_this_host(addresses) {
        Some(why) => checkup.warn("another host", &why, backup::ADVERTISE_A_NAME),
        None => checkup.ok("another host", "agents know an address that is not tied to this host"),
    }
    checkup
}

async fn check_address(address: &Endpoint, ca: Hash, is_reached: bool) -> Checkup {
    let (mut checkup, subject) = (Checkup::default(), format!("address {address}"));
    let found = timeout(2 * HANDSHAKE_TIMEOUT, lookup_host(address.as_str())).await;
    let targets: Vec<_> = found.ok().and_then(Result::ok).into_iter().flatten().take(16).collect();
    if targets.is_empty() {
        checkup.fault(&subject, "the name does not resolve", "mend the DNS record, or --advertise");
        return checkup;
    }
    let open = "see that it leads to this host, and that its port is open for UDP and TCP";
    match try_both(&targets, ca).await {
        failures if failures.iter().flatten().any(|why| why.contains("UnknownIssuer")) => {
            let message = format!("another fleet's coordinator answers at {}", text::some_of(&targets));
            checkup.fault(&subject, &message, "point it at this host, or mend --advertise");
        }
        [None, None] => checkup.ok(&subject, "it answers with this fleet's CA, over QUIC and TCP"),
        [Some(why), None] => checkup.warn(&subject, &format!("only TCP works; QUIC: {why}"), open),
        [None, Some(why)] => checkup.warn(&subject, &format!("only QUIC works; TCP: {why}"), open),
        [Some(quic), Some(tcp)] if is_reached => {
            checkup.warn(&subject, &format!("from here, QUIC: {quic}; TCP: {tcp}"), open)
        }
        [Some(quic), Some(tcp)] => checkup.fault(&subject, &format!("QUIC: {quic}; TCP: {tcp}"), open),
    }
    checkup
}

/// This process's own.
pub fn check_limits(checkup: &mut Checkup, nodes: usize) {
    let read = |name| std::fs::read_to_string(format!("/proc/sys/net/core/{name}")).ok()?.trim().parse::<u64>().ok();
    let buffer = read("rmem_max").zip(read("wmem_max")).map(|(receive, send)| receive.min(send));
    judge_limits(checkup, nodes, buffer, getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft));
}

fn judge_limits(checkup: &mut Checkup, nodes: usize, buffer: Option<u64>, descriptors: u64) {
    let message = format!("{}, for {nodes} node(s)", buffer.map_or("of unknown size".to_owned(), text::bytes));
    match buffer.is_none_or(|buffer| buffer < AMPLE_BUFFER) && nodes > LARGE_FLEET {
        true => checkup.warn(
            "socket buffers",
            &message,
            "sysctl net.core.rmem_max=8388608 net.core.wmem_max=8388608, and restart",
        ),
        false => checkup.ok("socket buffers", &message),
    }
    let message = format!("{descriptors} at most, for {nodes} node(s)");
    match descriptors < nodes as u64 + SPARE_DESCRIPTORS {
        true => checkup.warn("descriptors", &message, "raise LimitNOFILE in the service: each node on TCP takes one"),
        false => checkup.ok("descriptors", &message),
    }
}

#[cfg(test)]
mod tests {
    use muster_shared::checkup::Verdict::{Ok, Warning};

    #[test]
    fn the_kernels_usual_limits_are_enough_only_for_a_small_fleet() {
        for (nodes, buffer, descriptors, verdict) in
            [(20, 212_992, 1024, Ok), (5000, 212_992, 1024, Warning), (5000, 8 << 20, 65_536, Ok)]
        {
            let mut checkup = super::Checkup::default();
            super::judge_limits(&mut checkup, nodes, Some(buffer), descriptors);
            assert_eq!(checkup.0.iter().map(|finding| finding.verdict).collect::<Vec<_>>(), [verdict; 2]);
        }
    }
}
