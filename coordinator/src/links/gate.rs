//! Where agents come in: the UDP and the TCP port, handshakes, and the limits on peers that are not known yet.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::Result;
use muster_shared::text::one_line;
use muster_shared::transport::{self, Connection, HANDSHAKE_TIMEOUT, Pending, Pulse};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::direct::Direct;
use super::port::Port;
use super::slots::Slots;
use super::{Line, lock};

/// Handshakes under way with addresses that may be forged. Beyond these, a peer must first show that it gets packets.
const UNPROVEN: usize = 64;
/// Handshakes under way, from one source and from all.
const HANDSHAKES: (usize, usize) = (256, 1024);
/// How long a handshake that shows no good certificate keeps its place at least, which bounds the rate of those.
const TOLL: Duration = Duration::from_millis(250);
/// The agent gives up soon after this.
const LONGEST_QUEUE: Duration = Duration::from_secs(4);
/// Open connections without a certificate, and how long each may last.
const GUESTS: (usize, usize) = (1024, 2048);
const GUEST_LIFE: Duration = Duration::from_secs(20);
/// TCP connections before their handshake, as far as there are descriptors.
const SOCKETS: usize = 8192;
/// The first byte of a TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;
const STOPPING: &str = "the coordinator is stopping";

type Host = Box<dyn Fn(quinn::Connection) -> Pending<'static, ()> + Send + Sync>;

pub struct Gate {
    endpoint: quinn::Endpoint,
    tls: Mutex<Arc<rustls::ServerConfig>>,
    attend: Box<dyn Fn(Arc<dyn Line>) + Send + Sync>,
    not_tls: Box<dyn Fn(TcpStream, SocketAddr) + Send + Sync>,
    coordinators: std::sync::OnceLock<Host>,
    unproven: Arc<Semaphore>,
    sockets: Slots,
    handshakes: Slots,
    guests: Slots,
    lines: Mutex<Vec<Weak<Direct>>>,
    listeners: Mutex<JoinSet<()>>,
    /// The last peer that broke off its handshake because it does not know the fleet's CA.
    pub distrusted_by: tokio::sync::watch::Sender<Option<IpAddr>>,
}

impl Gate {
    /// Listens on `udp`, and on TCP at the same address. `not_tls` gets the TCP connections that are no agent's.
    pub fn open(
        udp: UdpSocket,
        endpoint: quinn::EndpointConfig,
        tls: rustls::ServerConfig,
        attend: impl Fn(Arc<dyn Line>) + Send + Sync + 'static,
        not_tls: impl Fn(TcpStream, SocketAddr) + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let (address, tls) = (udp.local_addr()?, Arc::new(tls));
        let server = transport::quic_server(tls.clone())?;
        let (port, runtime) = (Port::new(udp)?, Arc::new(quinn::TokioRuntime));
        let sockets = SOCKETS.min(raise_descriptor_limit() / 4);
        let gate = Arc::new(Self {
            endpoint: quinn::Endpoint::new_with_abstract_socket(endpoint, Some(server), port, runtime)?,
            tls: Mutex::new(tls),
            attend: Box::new(attend),
            not_tls: Box::new(not_tls),
            coordinators: Default::default(),
            unproven: Arc::new(Semaphore::new(UNPROVEN)),
            sockets: Slots::new(sockets / 2, sockets),
            handshakes: Slots::new(HANDSHAKES.0, HANDSHAKES.1),
            guests: Slots::new(GUESTS.0, GUESTS.1),
            lines: Mutex::default(),
            listeners: Mutex::default(),
            distrusted_by: Default::default(),
        });
        let mut listeners = JoinSet::new();
        listeners.spawn(gate.clone().listen_on_udp());
        listeners.spawn(gate.clone().listen_on_tcp(address, bind(address)));
        listeners.spawn(gate.clone().sweep());
        *lock(&gate.listeners) = listeners;
        Ok(gate)
    }

    /// For handshakes from now on. Open lines stay.
    pub fn set_tls(&self, tls: rustls::ServerConfig) -> Result<()> {
        let tls = Arc::new(tls);
        self.endpoint.set_server_config(Some(transport::quic_server(tls.clone())?));
        *lock(&self.tls) = tls;
        Ok(())
    }

    /// `host` gets the connections that speak another protocol than the agents'. Each counts as a handshake under way
    /// until it returns.
    pub fn hand_coordinators_to(
        &self,
        host: impl Fn(quinn::Connection) -> Pending<'static, ()> + Send + Sync + 'static,
    ) {
        let _ = self.coordinators.set(Box::new(host));
    }

    /// For dialing other coordinators from the same port.
    pub fn endpoint(&self) -> quinn::Endpoint {
        self.endpoint.clone()
    }

    pub async fn close(&self) {
        lock(&self.listeners).abort_all();
        self.endpoint.close(0u32.into(), STOPPING.as_bytes());
        let lines = self.open_lines();
        lines.iter().for_each(|line| line.close(STOPPING));
        let farewells = async {
            for line in lines {
                line.connection.parted().await;
            }
            self.endpoint.wait_idle().await;
        };
        let _ = timeout(Duration::from_millis(500), farewells).await;
    }

    fn open_lines(&self) -> Vec<Arc<Direct>> {
        let mut lines = lock(&self.lines);
        lines.retain(|line| line.strong_count() > 0);
        lines.iter().filter_map(Weak::upgrade).collect()
    }

    /// One task for all lines, so that an idle one needs no timer.
    async fn sweep(self: Arc<Self>) {
        loop {
            sleep(Pulse::INTERVAL).await;
            [&self.sockets, &self.handshakes, &self.guests].into_iter().for_each(Slots::forget_idle_sources);
            for line in self.open_lines() {
                line.feel_pulse();
            }
        }
    }

    async fn listen_on_udp(self: Arc<Self>) {
        while let Some(incoming) = self.endpoint.accept().await {
            let (gate, ip) = (self.clone(), incoming.remote_address().ip());
            if incoming.remote_address_validated() {
                tokio::spawn(async move {
                    match timeout(LONGEST_QUEUE, gate.handshakes.take(ip)).await {
                        Ok(Some(slot)) => Box::pin(gate.admit(ip, slot, shake_hands(incoming))).await,
                        // The peer repeats its packet.
                        _ => incoming.ignore(),
                    }
                });
            } else if let Ok(slot) = self.unproven.clone().try_acquire_owned() {
                tokio::spawn(async move { gate.admit(ip, slot, shake_hands(incoming)).await });
            } else {
                let _ = incoming.retry();
            }
        }
    }

    /// Most fleets need only UDP, so a coordinator that cannot have the port says so and goes on.
    async fn listen_on_tcp(self: Arc<Self>, address: SocketAddr, mut bound: io::Result<TcpListener>) {
        if let Err(error) = &bound {
            tracing::warn!(
                "cannot listen on TCP {address} ({error}); until that works, agents need UDP, and no new cloud server \
                 can fetch its agent"
            );
        }
        let listener = loop {
            match bound {
                Ok(listener) => break listener,
                Err(_) => sleep(Duration::from_secs(2)).await,
            }
            bound = bind(address);
        };
        loop {
            match listener.accept().await {
                Ok((stream, remote)) => {
                    if let Some(socket) = self.sockets.try_take(remote.ip()) {
                        tokio::spawn(self.clone().sort(stream, remote, socket));
                    }
                }
                // Out of descriptors, most likely.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn sort(self: Arc<Self>, stream: TcpStream, remote: SocketAddr, socket: impl Sized) {
        let mut first = [0];
        let Ok(Ok(1)) = timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut first)).await else { return };
        if first != [TLS_HANDSHAKE] {
            return (self.not_tls)(stream, remote);
        }
        let Ok(Some(slot)) = timeout(LONGEST_QUEUE, self.handshakes.take(remote.ip())).await else { return };
        // In a wave, its attempt over QUIC has mostly had its turn by now.
        if stream.ready(Interest::READABLE).await.is_ok_and(|ready| ready.is_read_closed()) {
            return;
        }
        // What waits in the kernel can no longer be overtaken by the session.
        let _ = SockRef::from(&stream).set_tcp_notsent_lowat(64 << 10);
        let tls = lock(&self.tls).clone();
        let handshake = async { Ok(Connection::accept_tcp(stream, tls).await?) };
        Box::pin(self.admit(remote.ip(), (slot, socket), handshake)).await
    }

    async fn admit(&self, ip: IpAddr, slot: impl Sized, handshake: impl Future<Output = Result<Connection>>) {
        let paid_at = Instant::now() + TOLL;
        let line = async { Direct::new(timeout(HANDSHAKE_TIMEOUT, handshake).await??) };
        let line = match line.await {
            Ok(line) => line,
            Err(error) => {
                if says_unknown_ca(&error) {
                    self.distrusted_by.send_replace(Some(ip));
                }
                tracing::debug!("a handshake with {ip} failed: {}", one_line(&error.to_string()));
                return sleep_until(paid_at).await;
            }
        };
        if let (Some(host), Connection::Quic(quic)) = (self.coordinators.get(), &line.connection)
            && protocol(quic).as_deref() != Some(transport::ALPN)
        {
            host(quic.clone()).await;
            return sleep_until(paid_at).await;
        }
        if line.key.is_some() {
            return self.hand_over(line);
        }
        let guest = self.guests.try_take(ip);
        match guest {
            Some(_) => self.hand_over(line.clone()),
            None => line.close("too many machines are joining; this one may try again"),
        }
        sleep_until(paid_at).await;
        drop(slot);
        let _ = timeout(GUEST_LIFE, line.connection.closed()).await;
        line.close("a peer without a certificate cannot stay");
    }

    fn hand_over(&self, line: Arc<Direct>) {
        lock(&self.lines).push(Arc::downgrade(&line));
        (self.attend)(line);
    }
}

fn says_unknown_ca(error: &anyhow::Error) -> bool {
    let alert = rustls::AlertDescription::UnknownCA;
    let over_tcp = error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
    over_tcp == Some(&rustls::Error::AlertReceived(alert))
        || matches!(error.downcast_ref(), Some(quinn::ConnectionError::ConnectionClosed(close))
            if close.error_code == quinn::TransportErrorCode::crypto(alert.into()))
}

fn protocol(connection: &quinn::Connection) -> Option<Vec<u8>> {
    connection.handshake_data()?.downcast::<quinn::crypto::rustls::HandshakeData>().ok()?.protocol
}

async fn shake_hands(incoming: quinn::Incoming) -> Result<Connection> {
    Ok(Connection::accepted(incoming.await?))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    TcpListener::from_std(socket.into())
}

/// Each node on TCP takes a descriptor, and the usual soft limit is 1,024. Gives the limit in force.
fn raise_descriptor_limit() -> usize {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    let wanted = soft.max(hard.min(1 << 20));
    setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn handshakes_that_fail_at_once_still_come_at_a_bounded_rate() {
        let tls =
            rustls::ServerConfig::builder_with_provider(transport::crypto()).with_safe_default_protocol_versions();
        let nothing = Arc::new(rustls::server::ResolvesServerCertUsingSni::new());
        let tls = tls.unwrap().with_no_client_auth().with_cert_resolver(nothing);
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let gate = Gate::open(udp, Default::default(), tls, |_| panic!("admitted"), |_, _| {}).unwrap();
        let (ip, began, mut flood) = (IpAddr::from([127, 0, 0, 1]), Instant::now(), JoinSet::new());
        for gate in std::iter::repeat_n(gate, 4096) {
            flood.spawn(async move {
                let slot = gate.handshakes.take(ip).await.unwrap();
                gate.admit(ip, slot, async { anyhow::bail!("garbage") }).await;
            });
        }
        flood.join_all().await;
        assert_eq!(began.elapsed().as_secs(), 4);
    }
}
