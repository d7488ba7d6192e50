//! TLS as both sides set it up, for either transport. The ALPN and the certificate profile never change.
//!
//! The coordinator shows a certificate for [`super::SERVER_NAME`] followed by the fleet's CA. An agent trusts that CA by
//! its fingerprint, so the coordinator's addresses are free to change. A node shows a certificate from the same CA;
//! without one it can only join.

use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::{ALPN, crypto, general};
use crate::blob::Hash;
use crate::identity::{NodeKey, fingerprint};

/// The coordinator's certificates never expire, so they are checked as of 2001, and a node's clock has no say.
const ANY_TIME: Duration = Duration::from_secs(1_000_000_000);

/// An agent's side. `identity` is its key and certificate, once it has joined.
pub fn client_tls(ca: Hash, identity: Option<(&NodeKey, &[u8])>) -> Result<rustls::ClientConfig, Error> {
    let provider = super::link_crypto();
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
    Ok(tls)
}

/// The coordinator's side. It shows `chain`, and takes the certificates of nodes from any of `authorities`.
pub fn server_tls(
    authorities: Vec<CertificateDer<'static>>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<rustls::ServerConfig, Error> {
    let mut roots = RootCertStore::empty();
    authorities.into_iter().try_for_each(|ca| roots.add(ca))?;
    let nodes = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto()).allow_unauthenticated().build();
    let mut tls = rustls::ServerConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(nodes.map_err(general)?)
        .with_single_cert(chain, key)?;
    tls.alpn_protocols = vec![ALPN.to_vec()];
    tls.send_tls13_tickets = 0;
    Ok(tls)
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
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = chain.iter().find(|ca| fingerprint(ca) == self.ca).ok_or(CertificateError::UnknownIssuer)?;
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone())?;
        let certificate = ParsedCertificate::try_from(certificate)?;
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &certificate,
            &roots,
            chain,
            UnixTime::since_unix_epoch(ANY_TIME),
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
