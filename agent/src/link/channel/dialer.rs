//! Races the coordinator's addresses, and at each of them the two transports.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use muster_shared::blob::Hash;
use muster_shared::identity::{NodeKey, random};
use muster_shared::names::Endpoint;
use muster_shared::transport::Transport::{self, Quic, Tcp};
use muster_shared::transport::{self, Connection};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::attempt::{Stage, attempt, targets};
use super::port::new_endpoint;
use super::{Channel, first_success};

/// Addresses mostly lead to the same coordinator, so each gets a head start on the next, which saves it handshakes.
const STAGGER: Duration = Duration::from_millis(60);
const MOST_STAGGERS: u32 = 4;
/// Head starts that let QUIC's first, second or third packet be answered.
const SHORT: Duration = Duration::from_millis(250);
pub const USUAL: Duration = Duration::from_millis(1300);
const LONG: Duration = Duration::from_millis(3300);

/// From this many setbacks on, TCP starts.
pub const TCP_FIRST: u32 = 2;

/// The transport that starts, and how long after it the other one does, if at all.
#[derive(Clone, Copy)]
pub struct Order(pub Transport, pub Option<Duration>);

/// Makes one connection at a time, each from a new port, so that no firewall or NAT knows it as an old flow.
#[derive(Default)]
pub struct Dialer {
    pub(super) endpoint: Option<quinn::Endpoint>,
    last_good: Option<(Endpoint, Transport)>,
    /// The last link has ended, so its address is no better than another.
    pub is_adrift: bool,
    /// So many of the next attempts leave TCP out, if the last link was over QUIC.
    pub quic_alone: u32,
    /// What [`Self::find_better`] found.
    pub(super) ready: Option<Channel>,
    /// Links over QUIC in a row that broke down soon after they were made.
    pub(super) setbacks: u32,
    /// Those of the last channel, which are not counted yet.
    latest: Arc<AtomicU32>,
}

impl Dialer {
    /// Tries all addresses side by side, and takes the first that completes a handshake.
    pub async fn dial(
        &mut self,
        addresses: &[Endpoint],
        ca: Hash,
        identity: Option<(&NodeKey, &[u8])>,
    ) -> Result<Channel> {
        self.setbacks += self.latest.swap(0, Ordering::Relaxed);
        let channel = match self.ready.take().filter(|ready| identity.is_some() && !ready.is_closed()) {
            Some(ready) => ready,
            None => {
                // Where QUIC has worked, silence more likely means a coordinator that is starting, or has a queue.
                let head_start = match self.last_good {
                    None => USUAL,
                    Some((_, Quic)) => LONG,
                    Some((_, Tcp)) => SHORT,
                };
                // With no UDP socket, there is still TCP.
                self.endpoint = new_endpoint().ok();
                let is_alone = self.quic_alone > 0 && self.endpoint.is_some() && head_start == LONG;
                let order = if is_alone { Order(Quic, None) } else { self.order(head_start) };
                self.quic_alone = self.quic_alone.saturating_sub(1);
                self.race(addresses, transport::client_tls(ca, identity)?, order).await?
            }
        };
        (self.last_good, self.is_adrift) = (Some((channel.address.clone(), channel.transport())), false);
        (self.latest, self.quic_alone) = (channel.setbacks.clone(), 0);
        Ok(channel)
    }

    /// Gives up its UDP port, as soon as its last connection has closed.
    pub fn rest(&mut self) {
        self.endpoint = None;
    }

    /// Some networks let a handshake through, and drop what follows.
    pub(super) fn order(&self, head_start: Duration) -> Order {
        if self.setbacks >= TCP_FIRST { Order(Tcp, Some(USUAL)) } else { Order(Quic, Some(head_start)) }
    }

    pub(super) async fn race(
        &self,
        addresses: &[Endpoint],
        tls: rustls::ClientConfig,
        order: Order,
    ) -> Result<Channel> {
        let (mut addresses, tls) = (addresses.to_vec(), Arc::new(tls));
        // By chance, so that nodes spread over several coordinators.
        let first = random().map_or(0, usize::from_le_bytes) % addresses.len().max(1);
        addresses.rotate_left(first);
        let last_good = self.last_good.as_ref().filter(|_| !self.is_adrift);
        if let Some(at) = addresses.iter().position(|one| last_good.is_some_and(|(last, _)| one == last)) {
            addresses[..=at].rotate_right(1);
        }
        let mut attempts = JoinSet::new();
        for (place, address) in (0..).zip(addresses) {
            let (endpoint, tls) = (self.endpoint.clone(), tls.clone());
            attempts.spawn(async move {
                wait(STAGGER * MOST_STAGGERS.min(place)).await;
                connect(endpoint, tls, address.clone(), order).await.context(address)
            });
        }
        first_success(attempts).await.context("cannot reach the coordinator")
    }
}

/// Even a sleep of no length lasts until the timer's next millisecond.
async fn wait(pause: Duration) {
    if !pause.is_zero() {
        sleep(pause).await;
    }
}

async fn connect(
    endpoint: Option<quinn::Endpoint>,
    tls: Arc<rustls::ClientConfig>,
    address: Endpoint,
    order: Order,
) -> Result<Channel> {
    let mut attempts = JoinSet::new();
    for (place, target) in (0..).zip(targets(&address).await?) {
        let (endpoint, tls, address) = (endpoint.clone(), tls.clone(), address.clone());
        attempts.spawn(async move {
            wait(STAGGER * MOST_STAGGERS.min(place)).await;
            Ok(Channel::new(either(endpoint.as_ref(), &tls, target, order).await?, address))
        });
    }
    first_success(attempts).await
}

async fn either(
    endpoint: Option<&quinn::Endpoint>,
    tls: &Arc<rustls::ClientConfig>,
    target: SocketAddr,
    Order(first, head_start): Order,
) -> Result<Connection> {
    let after = |pause, transport| {
        Box::pin(async move {
            wait(pause).await;
            attempt(transport, endpoint, tls, target).await
        })
    };
    let mut one = after(Duration::ZERO, first);
    let Some(head_start) = head_start else { return one.await.map_err(|shortfall| shortfall.cause) };
    let (began, second) = (Instant::now(), if first == Quic { Tcp } else { Quic });
    let mut other = after(head_start, second);
    let (one, other) = tokio::select! {
        ended = &mut one => match ended {
            Ok(connection) => return Ok(connection),
            // The other transport would meet the same route.
            Err(shortfall) if first == Quic && shortfall.stage == Stage::Route => return Err(shortfall.cause),
            // A coordinator that is stopping refuses QUIC. By the end of the head start it would be back, and be met over TCP.
            failed if began.elapsed() < head_start => (failed, after(Duration::ZERO, second).await),
            failed => (failed, other.await),
        },
        ended = &mut other => match ended {
            Ok(connection) => return Ok(connection),
            failed => (one.await, failed),
        },
    };
    match (one, other) {
        (Ok(connection), _) | (_, Ok(connection)) => Ok(connection),
        (Err(one), Err(other)) => {
            let hint =
                if one.stage.max(other.stage) == Stage::Port { " (is it running, and is the port open?)" } else { "" };
            let (one, other) = (format!("{:#}", one.cause), format!("{:#}", other.cause));
            Err(if one == other { anyhow!(one) } else { anyhow!("{one}, and {other}{hint}") })
        }
    }
}
