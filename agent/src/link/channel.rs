//! A connection to the coordinator, and how one is made. Nothing else in the agent knows that it is QUIC.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use muster_shared::blob::Hash;
use muster_shared::identity::NodeKey;
use muster_shared::names::Endpoint;
use muster_shared::transport;
use muster_shared::wire::{self, MAX_FRAME, Message};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn6, sockopt};
use quinn::ConnectionError;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::resolve::resolve;

/// Room for a first packet and two repeats.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(6);
/// Room for a dead first name server.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(12);
/// Addresses mostly lead to the same coordinator, so each gets a head start on the next, which saves it handshakes.
const STAGGER: Duration = Duration::from_millis(60);
const MOST_STAGGERS: u32 = 4;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;

#[derive(Debug, thiserror::Error)]
#[error("the coordinator does not accept this node's certificate")]
pub struct CertificateRejected;

#[derive(Clone)]
pub struct Channel {
    connection: quinn::Connection,
    pub address: Endpoint,
}

impl Channel {
    /// Opens a stream, and gives the first frame of the answer, however long that takes.
    pub async fn open(&self, first: &Message) -> Result<(Message, Reader, Writer)> {
        let opened = async {
            let (mut writer, mut reader) = self.connection.open_bi().await?;
            wire::open(&mut writer, first).await?;
            wire::read_hello(&mut reader).await?;
            let mut reader: Reader = Box::new(reader);
            let answer = next_known(&mut reader).await?.context("the coordinator gave no answer")?;
            Ok((answer, reader, Box::new(writer) as Writer))
        };
        opened.await.map_err(|error| self.explain(error))
    }

    /// Like [`Self::open`], for a frame that is answered at once.
    pub async fn ask(&self, first: &Message) -> Result<(Message, Reader, Writer)> {
        timeout(ANSWER_TIMEOUT, self.open(first)).await.context("the coordinator does not answer")?
    }

    /// Puts the end of the connection, if it has ended, in place of the error that followed from it.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        self.connection.close_reason().map_or(error, describe)
    }

    pub fn binding(&self) -> Result<[u8; 32]> {
        Ok(transport::binding(&self.connection)?)
    }

    pub fn close(&self, reason: &[u8]) {
        self.connection.close(0u32.into(), reason);
    }

    pub fn is_closed(&self) -> bool {
        self.connection.close_reason().is_some()
    }
}

/// The next frame that this build knows.
pub async fn next_known(reader: &mut Reader) -> Result<Option<Message>> {
    loop {
        match wire::read(reader, MAX_FRAME).await? {
            Some(Message::Unknown(_)) => {}
            message => return Ok(message),
        }
    }
}

fn describe(error: ConnectionError) -> anyhow::Error {
    let is_tls_alert = |code: quinn::TransportErrorCode| (0x100..0x200).contains(&u64::from(code));
    match error {
        ConnectionError::ConnectionClosed(close) if is_tls_alert(close.error_code) => CertificateRejected.into(),
        ConnectionError::TransportError(error) if error.reason.contains("UnknownIssuer") => {
            anyhow!("it is not this fleet's coordinator: its certificate is from another CA")
        }
        ConnectionError::TransportError(error)
            if ["expired", "not valid yet"].iter().any(|w| error.reason.contains(w)) =>
        {
            anyhow!("this machine's clock or the coordinator's is wrong: {}", error.reason)
        }
        ConnectionError::ApplicationClosed(close) => {
            anyhow!("the coordinator closed the link: {}", String::from_utf8_lossy(&close.reason))
        }
        ConnectionError::TimedOut => anyhow!("the coordinator fell silent"),
        ConnectionError::Reset => anyhow!("the coordinator has restarted, or had given this link up"),
        other => other.into(),
    }
}

/// Makes one connection at a time, each from a new port, so that no firewall or NAT knows it as an old flow.
#[derive(Default)]
pub struct Dialer {
    /// Kept between connections: its large receive buffer costs no memory only while it is fresh from the kernel.
    endpoint: Option<quinn::Endpoint>,
    last_good: Option<Endpoint>,
}

impl Dialer {
    /// Tries all addresses side by side, and takes the first that completes a handshake.
    pub async fn dial(
        &mut self,
        addresses: &[Endpoint],
        ca: Hash,
        identity: Option<(&NodeKey, &[u8])>,
    ) -> Result<Channel> {
        let config = transport::client(ca, identity)?;
        let endpoint = self.rebind().context("cannot open a UDP socket")?;
        let mut addresses = addresses.to_vec();
        addresses.sort_by_key(|address| Some(address) != self.last_good.as_ref());

        let mut attempts = JoinSet::new();
        for (place, address) in (0..).zip(addresses) {
            let (endpoint, config) = (endpoint.clone(), config.clone());
            attempts.spawn(async move {
                sleep(STAGGER * MOST_STAGGERS.min(place)).await;
                let connection = connect(endpoint, config, &address).await.context(address.clone())?;
                Ok(Channel { connection, address })
            });
        }
        let channel = first_success(attempts).await.context("cannot reach the coordinator")?;
        self.last_good = Some(channel.address.clone());
        Ok(channel)
    }

    fn rebind(&mut self) -> io::Result<quinn::Endpoint> {
        let socket = dual_stack_socket().or_else(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))?;
        let handle = socket.try_clone()?;
        let endpoint = match &self.endpoint {
            Some(endpoint) => endpoint.rebind(socket).map(|()| endpoint.clone())?,
            None => quinn::Endpoint::new(Default::default(), None, socket, Arc::new(quinn::TokioRuntime))?,
        };
        // With receive offload, one large transfer would leave 3 MB of that buffer resident for good.
        let _ = socket::setsockopt(&handle, sockopt::UdpGroSegment, &false);
        Ok(self.endpoint.insert(endpoint).clone())
    }
}

fn dual_stack_socket() -> io::Result<UdpSocket> {
    let socket = socket::socket(AddressFamily::Inet6, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    socket::bind(socket.as_raw_fd(), &SockaddrIn6::from(SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, 0, 0, 0)))?;
    Ok(socket.into())
}

async fn connect(
    endpoint: quinn::Endpoint,
    config: quinn::ClientConfig,
    address: &Endpoint,
) -> Result<quinn::Connection> {
    let targets = timeout(RESOLVE_TIMEOUT, resolve(address)).await.context("the name server does not answer")??;
    let mut attempts = JoinSet::new();
    for (place, target) in (0..).zip(targets) {
        let (endpoint, config) = (endpoint.clone(), config.clone());
        attempts.spawn(async move {
            sleep(STAGGER * MOST_STAGGERS.min(place)).await;
            check_route(target)?;
            match timeout(HANDSHAKE_TIMEOUT, endpoint.connect_with(config, target, transport::SERVER_NAME)?).await {
                Ok(connected) => connected.map_err(describe),
                Err(_) => bail!("no answer (is it running, and is UDP port {} open?)", target.port()),
            }
        });
    }
    first_success(attempts).await
}

/// QUIC would meet a missing route with silence.
fn check_route(target: SocketAddr) -> io::Result<()> {
    let any: SocketAddr =
        if target.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() };
    UdpSocket::bind(any)?.connect(target)
}

pub async fn first_success<T: 'static>(mut attempts: JoinSet<Result<T>>) -> Result<T> {
    let mut causes = BTreeSet::new();
    while let Some(attempt) = attempts.join_next().await {
        match attempt? {
            Err(error) if !error.is::<CertificateRejected>() => causes.insert(format!("{error:#}")),
            settled => return settled,
        };
    }
    bail!(Vec::from_iter(causes).join("; "))
}
