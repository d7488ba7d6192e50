//! QUIC and TLS as both sides set them up. The ALPN and the certificate profile never change.
//!
//! The coordinator shows a certificate for [`SERVER_NAME`] followed by the fleet's CA. An agent trusts that CA by its
//! fingerprint, so the coordinator's addresses are free to change. A node shows a certificate from the same CA; without
//! one it can only join.

use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use crate::blob::Hash;
use crate::identity::{NodeKey, PublicKey, fingerprint};

pub const ALPN: &[u8] = b"muster/1";
/// Never looked up: `.invalid` cannot exist in the DNS.
pub const SERVER_NAME: &str = "coordinator.muster.invalid";
pub const DEFAULT_PORT: u16 = 7447;
/// Well inside the 30 s after which a NAT may forget a flow.
pub const KEEP_ALIVE: Duration = Duration::from_secs(4);
/// Silence for this long ends a link, and the node is shown as offline.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(13);
/// Streams that an agent may have open: its session, and blob fetches.
pub const MAX_STREAMS: u32 = 8;

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the agent small")]
pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// An agent's side. `identity` is its key and certificate, once it has joined.
pub fn client(ca: Hash, identity: Option<(&NodeKey, &[u8])>) -> Result<quinn::ClientConfig, Error> {
    let provider = crypto();
    let verifier = PinnedCa { ca, algorithms: provider.signature_verification_algorithms };
    let builder = rustls::ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut tls = match identity {
        Some((key, certificate)) => builder.with_client_auth_cert(vec![certificate.to_vec().into()], key.for_tls())?,
        None => builder.with_no_client_auth(),
    };
    tls.alpn_protocols = vec![ALPN.to_vec()];
    tls.resumption = rustls::client::Resumption::disabled();

    let mut transport = transport(0, 2 << 20);
    transport.keep_alive_interval(Some(KEEP_ALIVE));
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).map_err(general)?));
    config.transport_config(Arc::new(transport));
    Ok(config)
}

/// The coordinator's side.
pub fn server(
    ca: CertificateDer<'static>,
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
) -> Result<quinn::ServerConfig, Error> {
    let mut roots = RootCertStore::empty();
    roots.add(ca.clone())?;
    let nodes = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto()).allow_unauthenticated().build();
    let mut tls = rustls::ServerConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(nodes.map_err(general)?)
        .with_single_cert(vec![certificate, ca], key)?;
    tls.alpn_protocols = vec![ALPN.to_vec()];
    tls.send_tls13_tickets = 0;

    let mut config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).map_err(general)?));
    config.transport_config(Arc::new(transport(MAX_STREAMS, 256 << 10)));
    Ok(config)
}

fn transport(incoming_streams: u32, stream_window: u32) -> quinn::TransportConfig {
    let mut transport = quinn::TransportConfig::default();
    transport
        .max_idle_timeout(IDLE_TIMEOUT.try_into().ok())
        .max_concurrent_bidi_streams(incoming_streams.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(stream_window.into())
        // Larger than one stream's, so that a stalled blob cannot starve the session.
        .receive_window((stream_window * 3).into())
        .send_window(6 << 20);
    transport
}

fn general(error: impl ToString) -> Error {
    Error::General(error.to_string())
}

/// A value that both ends of this connection share, and no other connection has.
pub fn binding(connection: &quinn::Connection) -> Result<[u8; 32], Error> {
    let mut binding = [0; 32];
    let exported = connection.export_keying_material(&mut binding, b"EXPORTER-muster-join", b"");
    exported.map(|()| binding).map_err(|_| general("the connection exports no keying material"))
}

/// The key of the peer's verified certificate, if it showed one.
pub fn peer_key(connection: &quinn::Connection) -> Option<PublicKey> {
    let chain = connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
    PublicKey::of_certificate(chain.first()?)
}

#[derive(Debug)]
struct PinnedCa {
    ca: Hash,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedCa {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = chain.iter().find(|ca| fingerprint(ca) == self.ca).ok_or(CertificateError::UnknownIssuer)?;
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone())?;
        let certificate = ParsedCertificate::try_from(certificate)?;
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &certificate,
            &roots,
            chain,
            now,
            self.algorithms.all,
        )?;
        rustls::client::verify_server_name(&certificate, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _certificate: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
