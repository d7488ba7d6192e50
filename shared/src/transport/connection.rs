//! One connection between an agent and the coordinator, over either transport.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use quinn::ConnectionError;
use rustls::pki_types::{CertificateDer, ServerName};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::pulse::Counts;
use super::{ALPN, BINDING_LABEL, Mux, Outlet, Pending, Reader, SERVER_NAME, Transport, Writer};
use super::{COORDINATOR_WINDOW, GUEST_WINDOW, NODE_WINDOW, WINDOWS};

/// Why a connection is over. Any text in it may be the peer's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Ending {
    #[error("the peer closed the link: {0}")]
    Closed(String),
    #[error("the link was closed")]
    ClosedHere,
    #[error("the peer fell silent")]
    Silent,
    /// See [`super::Condition::Choked`].
    #[error("the network drops large UDP packets")]
    Choked,
    /// The peer is gone, or no longer knows the connection.
    #[error("the link was reset")]
    Reset,
    /// The peer sent a TLS alert.
    #[error("the peer does not accept this side's certificate")]
    Rejected,
    #[error("{0}")]
    Failed(String),
}

impl From<ConnectionError> for Ending {
    fn from(error: ConnectionError) -> Self {
        match error {
            ConnectionError::ApplicationClosed(close) => Self::Closed(String::from_utf8_lossy(&close.reason).into()),
            ConnectionError::ConnectionClosed(close) if (0x100..0x200).contains(&u64::from(close.error_code)) => {
                Self::Rejected
            }
            ConnectionError::LocallyClosed => Self::ClosedHere,
            ConnectionError::TimedOut => Self::Silent,
            ConnectionError::Reset => Self::Reset,
            ConnectionError::TransportError(error) if !error.reason.is_empty() => Self::Failed(error.reason),
            other => Self::Failed(other.to_string()),
        }
    }
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        match (error.kind(), error.get_ref().and_then(|inner| inner.downcast_ref())) {
            (_, Some(rustls::Error::AlertReceived(_))) => Self::Rejected,
            (io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset, _) => Self::Reset,
            _ => Self::Failed(error.to_string()),
        }
    }
}

/// It is closed when its last clone and stream are dropped.
#[derive(Clone)]
pub enum Connection {
    Quic(quinn::Connection),
    Tcp(Mux, Arc<Handshake>),
}

/// What is kept of a handshake over TCP.
pub struct Handshake {
    remote: SocketAddr,
    binding: [u8; 32],
    certificate: Option<Vec<u8>>,
}

impl Handshake {
    fn of<Side>(stream: &TcpStream, tls: &rustls::ConnectionCommon<Side>) -> io::Result<Arc<Self>> {
        if tls.alpn_protocol() != Some(ALPN) {
            return Err(io::Error::other("the peer does not speak Muster's protocol"));
        }
        Ok(Arc::new(Self {
            remote: stream.peer_addr()?,
            binding: tls.export_keying_material([0; 32], BINDING_LABEL, Some(b"")).map_err(io::Error::other)?,
            certificate: tls.peer_certificates().and_then(<[_]>::first).map(|certificate| certificate.to_vec()),
        }))
    }
}

impl Connection {
    /// The agent's handshake.
    pub async fn dial_tcp(stream: TcpStream, tls: Arc<rustls::ClientConfig>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
        let stream = TlsConnector::from(tls).connect(name, stream).await?;
        let handshake = Handshake::of(stream.get_ref().0, stream.get_ref().1)?;
        Ok(Self::Tcp(Mux::client(stream, COORDINATOR_WINDOW), handshake))
    }

    /// The coordinator's handshake.
    pub async fn accept_tcp(stream: TcpStream, tls: Arc<rustls::ServerConfig>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let stream = TlsAcceptor::from(tls).accept(stream).await?;
        let handshake = Handshake::of(stream.get_ref().0, stream.get_ref().1)?;
        let window = if handshake.certificate.is_some() { NODE_WINDOW } else { GUEST_WINDOW };
        Ok(Self::Tcp(Mux::server(stream, window), handshake))
    }

    /// The coordinator's end, after a handshake over QUIC.
    pub fn accepted(connection: quinn::Connection) -> Self {
        if connection.peer_identity().is_some() {
            connection.set_receive_window((NODE_WINDOW * WINDOWS).into());
        }
        Self::Quic(connection)
    }

    pub fn transport(&self) -> Transport {
        match self {
            Self::Quic(_) => Transport::Quic,
            Self::Tcp(..) => Transport::Tcp,
        }
    }

    pub fn remote(&self) -> SocketAddr {
        match self {
            Self::Quic(quic) => quic.remote_address(),
            Self::Tcp(_, handshake) => handshake.remote,
        }
    }

    /// See [`super::binding`].
    pub fn binding(&self) -> Result<[u8; 32], rustls::Error> {
        match self {
            Self::Quic(quic) => super::binding(quic),
            Self::Tcp(_, handshake) => Ok(handshake.binding),
        }
    }

    /// The peer's verified certificate, if it showed one.
    pub fn certificate(&self) -> Option<Vec<u8>> {
        match self {
            Self::Quic(quic) => {
                let chain = quic.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
                Some(chain.first()?.to_vec())
            }
            Self::Tcp(_, handshake) => handshake.certificate.clone(),
        }
    }

    /// Waits while [`super::MAX_STREAMS`] are open.
    pub async fn open(&self) -> Result<(Writer, Reader), Ending> {
        match self {
            Self::Quic(quic) => Ok(boxed(quic.open_bi().await?)),
            Self::Tcp(mux, _) => mux.open().await,
        }
    }

    /// A call that is dropped loses no stream.
    pub async fn accept(&self) -> Result<(Writer, Reader), Ending> {
        match self {
            Self::Quic(quic) => Ok(boxed(quic.accept_bi().await?)),
            Self::Tcp(mux, _) => mux.accept().await,
        }
    }

    /// What is still unsent may be lost.
    pub fn close(&self, reason: impl AsRef<[u8]>) {
        match self {
            // quinn would forget why it had ended.
            Self::Quic(quic) if quic.close_reason().is_some() => {}
            Self::Quic(quic) => quic.close(0u32.into(), reason.as_ref()),
            Self::Tcp(mux, _) => mux.close(reason),
        }
    }

    pub fn ending(&self) -> Option<Ending> {
        match self {
            Self::Quic(quic) => quic.close_reason().map(Ending::from),
            Self::Tcp(mux, _) => mux.ending(),
        }
    }

    pub async fn closed(&self) -> Ending {
        match self {
            Self::Quic(quic) => quic.closed().await.into(),
            Self::Tcp(mux, _) => mux.closed().await,
        }
    }

    /// After a close, a process must wait for this before it exits, or the reason may stay unsent. QUIC's is sent by
    /// the endpoint, so there the wait is for that.
    pub async fn parted(&self) {
        if let Self::Tcp(mux, _) = self {
            mux.parted().await;
        }
    }

    /// For a [`super::Pulse`].
    pub fn counts(&self) -> Counts {
        match self {
            Self::Quic(quic) => {
                let stats = quic.stats();
                Counts {
                    heard: stats.udp_rx.bytes,
                    acknowledgements: stats.frame_rx.acks,
                    data_frames: stats.frame_tx.stream,
                    sent_bytes: stats.udp_tx.bytes,
                    lost_bytes: stats.path.lost_bytes,
                }
            }
            // One lost segment holds up all that follows, so a choked link falls silent.
            Self::Tcp(mux, _) => Counts { heard: mux.heard(), ..Counts::default() },
        }
    }
}

fn boxed((send, receive): (quinn::SendStream, quinn::RecvStream)) -> (Writer, Reader) {
    (Box::new(send), Box::new(receive))
}

impl Outlet for quinn::SendStream {
    fn prefer(&mut self) {
        let _ = self.set_priority(1);
    }

    fn delivered(&mut self) -> Pending<'_, ()> {
        let stopped = self.stopped();
        Box::pin(async move { drop(stopped.await) })
    }

    fn abandon(&mut self) {
        let _ = self.reset(0u32.into());
    }
}
