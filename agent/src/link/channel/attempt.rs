//! One handshake with one address over one transport.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use muster_shared::blob::Hash;
use muster_shared::identity::NodeKey;
use muster_shared::names::Endpoint;
use muster_shared::transport::{self, Connection, Ending, HANDSHAKE_TIMEOUT, Transport};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::port::new_endpoint;
use super::{Channel, describe};
use crate::link::resolve::resolve;

/// Room for a dead first name server.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(12);
/// Room for a first packet and a repeat or two. With the longest head start, it ends when the attempt over QUIC does.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2700);

/// The step at which an attempt failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Name,
    Route,
    /// Nothing answered, or the connection was refused.
    Port,
    /// Something answered, but not as this fleet's coordinator.
    Handshake,
}

#[derive(Debug)]
pub struct Shortfall {
    pub stage: Stage,
    pub cause: anyhow::Error,
}

impl Stage {
    fn because(self, cause: impl Into<anyhow::Error>) -> Shortfall {
        Shortfall { stage: self, cause: cause.into() }
    }
}

/// Tries what a name resolves to, one after the other. A failure is that of the attempt which got furthest.
pub async fn try_address(
    address: &Endpoint,
    transport: Transport,
    ca: Hash,
    identity: Option<(&NodeKey, &[u8])>,
) -> Result<Channel, Shortfall> {
    let tls = Arc::new(transport::client_tls(ca, identity).map_err(|error| Stage::Handshake.because(error))?);
    let endpoint = (transport == Transport::Quic).then(new_endpoint).transpose();
    let endpoint = endpoint.context("cannot open a UDP socket").map_err(|error| Stage::Route.because(error))?;
    let mut furthest = Stage::Name.because(anyhow!("the name does not resolve"));
    for target in targets(address).await.map_err(|error| Stage::Name.because(error))? {
        match attempt(transport, endpoint.as_ref(), &tls, target).await {
            Ok(connection) => return Ok(Channel::new(connection, address.clone())),
            Err(shortfall) if shortfall.stage > furthest.stage => furthest = shortfall,
            Err(_) => {}
        }
    }
    Err(furthest)
}

pub async fn targets(address: &Endpoint) -> anyhow::Result<Vec<SocketAddr>> {
    timeout(RESOLVE_TIMEOUT, resolve(address)).await.context("the name server does not answer")?
}

pub async fn attempt(
    transport: Transport,
    endpoint: Option<&quinn::Endpoint>,
    tls: &Arc<rustls::ClientConfig>,
    target: SocketAddr,
) -> Result<Connection, Shortfall> {
    let silence = |protocol| Stage::Port.because(anyhow!("no answer on {protocol} port {}", target.port()));
    let refused = |protocol, ending| {
        Stage::Handshake.because(match ending {
            // The node's certificate has not been judged yet.
            Ending::Rejected => anyhow!("{protocol} port {} is not Muster's", target.port()),
            ending => describe(ending),
        })
    };
    match (transport, endpoint) {
        (Transport::Quic, None) => Err(Stage::Port.because(anyhow!("cannot open a UDP socket"))),
        (Transport::Quic, Some(endpoint)) => {
            check_route(target).map_err(|error| Stage::Route.because(error))?;
            let config = transport::quic_client(tls.clone()).map_err(|error| Stage::Handshake.because(error))?;
            let connecting = endpoint.connect_with(config, target, transport::SERVER_NAME);
            let connected = timeout(HANDSHAKE_TIMEOUT, connecting.map_err(|error| Stage::Route.because(error))?).await;
            connected.map_err(|_| silence("UDP"))?.map(Connection::Quic).map_err(|error| refused("UDP", error.into()))
        }
        (Transport::Tcp, _) => {
            let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(target)).await.map_err(|_| silence("TCP"))?;
            let stream = stream.map_err(|error| match error.kind() {
                io::ErrorKind::ConnectionRefused => {
                    Stage::Port.because(anyhow!("TCP port {} is closed", target.port()))
                }
                _ => Stage::Route.because(error),
            })?;
            let connected = timeout(HANDSHAKE_TIMEOUT, Connection::dial_tcp(stream, tls.clone())).await;
            connected.map_err(|_| silence("TCP"))?.map_err(|error| match error.into() {
                Ending::Reset => Stage::Port.because(anyhow!("TCP port {} hung up", target.port())),
                ending => refused("TCP", ending),
            })
        }
    }
}

/// QUIC would meet a missing route with silence.
fn check_route(target: SocketAddr) -> io::Result<()> {
    let any: SocketAddr =
        if target.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() };
    UdpSocket::bind(any)?.connect(target)
}
