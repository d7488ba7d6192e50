//! What carries the protocol's streams: QUIC, or where UDP does not get through, TLS over TCP on the same port.

mod connection;
pub(crate) mod mux;
mod pulse;
mod tls;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::Error;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

pub use self::connection::{Connection, Ending};
pub use self::mux::Mux;
pub use self::pulse::{Condition, Pulse};
pub use self::tls::{client_tls, server_tls};
use crate::blob::Hash;
use crate::identity::NodeKey;

pub const ALPN: &[u8] = b"muster/1";
/// Never looked up: `.invalid` cannot exist in the DNS.
pub const SERVER_NAME: &str = "coordinator.muster.invalid";
pub const DEFAULT_PORT: u16 = 7447;
/// Well inside the 30 s after which a NAT may forget a flow.
pub const KEEP_ALIVE: Duration = Duration::from_secs(4);
/// Silence for this long ends a link, and the node is shown as offline.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(13);
/// Room for a first packet and two repeats.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(6);
/// Streams that an agent may have open: its session, and blob fetches.
pub const MAX_STREAMS: u32 = 8;
/// The reason with which a link is closed whose session goes on over another.
pub const MOVING: &str = "moving";

/// What may be unread on one stream: from a peer without a certificate, from a node, and from the coordinator.
const GUEST_WINDOW: u32 = 16 << 10;
const NODE_WINDOW: u32 = 256 << 10;
const COORDINATOR_WINDOW: u32 = 2 << 20;
/// A connection's window over a stream's, so that a stalled blob cannot starve the session.
const WINDOWS: u32 = 3;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[default]
    Quic,
    Tcp,
}

impl std::fmt::Display for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Quic => "QUIC",
            Self::Tcp => "TCP",
        })
    }
}

pub type Pending<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;
pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub type Writer = Box<dyn Outlet>;

/// The sending half of a stream. A shutdown finishes it, and so does a drop.
pub trait Outlet: AsyncWrite + Send + Unpin {
    /// Puts its bytes before those of other streams.
    fn prefer(&mut self);
    /// After a shutdown: waits until the peer has all of it, or never will.
    fn delivered(&mut self) -> Pending<'_, ()>;
    /// Frees what is still unsent.
    fn abandon(&mut self);
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the agent small")]
pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// What an agent offers. A server prefers P-384 wherever it is offered, at several times the cost and a round trip more.
pub fn link_crypto() -> Arc<CryptoProvider> {
    let mut provider = Arc::unwrap_or_clone(crypto());
    provider.kx_groups.retain(|group| group.name() == rustls::NamedGroup::X25519);
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

/// [`client_tls`] over QUIC.
pub fn client(ca: Hash, identity: Option<(&NodeKey, &[u8])>) -> Result<quinn::ClientConfig, Error> {
    quic_client(client_tls(ca, identity)?)
}

/// [`server_tls`] over QUIC.
pub fn server(
    authorities: Vec<CertificateDer<'static>>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<quinn::ServerConfig, Error> {
    quic_server(Arc::new(server_tls(authorities, chain, key)?))
}

pub fn quic_client(tls: impl Into<Arc<rustls::ClientConfig>>) -> Result<quinn::ClientConfig, Error> {
    let mut transport = transport(0, COORDINATOR_WINDOW);
    // Left to wait, the coordinator would wake twice for each keep-alive, and often answer after it had been repeated.
    let mut at_once = quinn::AckFrequencyConfig::default();
    at_once.ack_eliciting_threshold(0u32.into());
    transport.keep_alive_interval(Some(KEEP_ALIVE)).ack_frequency_config(Some(at_once));
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls.into()).map_err(general)?));
    config.transport_config(Arc::new(transport));
    Ok(config)
}

/// A connection takes little until [`Connection::accepted`] has seen a certificate.
pub fn quic_server(tls: Arc<rustls::ServerConfig>) -> Result<quinn::ServerConfig, Error> {
    let mut transport = transport(MAX_STREAMS, NODE_WINDOW);
    transport.receive_window((GUEST_WINDOW * WINDOWS).into());
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).map_err(general)?));
    config.transport_config(Arc::new(transport)).incoming_buffer_size(16 << 10).incoming_buffer_size_total(16 << 20);
    Ok(config)
}

fn transport(incoming_streams: u32, stream_window: u32) -> quinn::TransportConfig {
    let mut transport = quinn::TransportConfig::default();
    transport
        .max_idle_timeout(IDLE_TIMEOUT.try_into().ok())
        .max_concurrent_bidi_streams(incoming_streams.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        // Probes for larger packets would double the packets of a handshake, to save 1% of a transfer's bytes.
        .mtu_discovery_config(None)
        .stream_receive_window(stream_window.into())
        .receive_window((stream_window * WINDOWS).into())
        .send_window((COORDINATOR_WINDOW * WINDOWS).into());
    transport
}

fn general(error: impl ToString) -> Error {
    Error::General(error.to_string())
}

const BINDING_LABEL: &[u8] = b"EXPORTER-muster-join";

/// A value that both ends of this connection share, and no other connection has.
pub fn binding(connection: &quinn::Connection) -> Result<[u8; 32], Error> {
    let mut binding = [0; 32];
    let exported = connection.export_keying_material(&mut binding, BINDING_LABEL, b"");
    exported.map(|()| binding).map_err(|_| general("the connection exports no keying material"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_every_released_agent_relies_on_keeps_its_bytes() {
        assert_eq!((ALPN, SERVER_NAME), (&b"muster/1"[..], "coordinator.muster.invalid"));
        assert_eq!(BINDING_LABEL, b"EXPORTER-muster-join");
    }

    #[test]
    fn an_agent_offers_only_the_cheap_key_exchange() {
        let tls = client_tls(Hash([0; 32]), None).unwrap();
        let offered: Vec<_> = tls.crypto_provider().kx_groups.iter().map(|group| group.name()).collect();
        assert_eq!(offered, [rustls::NamedGroup::X25519]);
    }
}
