//! The certificate that the port shows: the operator's, or one from the fleet's CA. Either may change while it runs.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use muster_shared::names::Endpoint;
use muster_shared::{text, transport};
use ring::digest::{SHA256, digest};
use rustls::SignatureScheme;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use super::Options;
use crate::daemon::{Site, sockets};
use crate::fleet::typed;
use crate::pki::{self, Authority, Tls};

const LARGEST_PEM: u64 = 16 << 20;

enum Source {
    Files { chain: PathBuf, key: PathBuf },
    Fleet { authority: Authority, names: Vec<String> },
}

pub struct Certificates {
    source: Source,
    /// What the source was like when it was last read.
    edition: String,
    acceptor: TlsAcceptor,
}

impl Certificates {
    /// `None` only on loopback.
    pub fn choose(options: &Options, site: &Site, bound: SocketAddr) -> Result<Option<Self>> {
        let source = match options.tls_cert_file.clone().zip(options.tls_key_file.clone()) {
            Some((chain, key)) => Source::Files { chain, key },
            None if bound.ip().to_canonical().is_loopback() => return Ok(None),
            None => Source::Fleet { authority: site.authority.clone(), names: names(options, site, bound)? },
        };
        Ok(Some(Self { edition: source.edition(), acceptor: source.load()?, source }))
    }

    /// For the next handshake. A renewal that has replaced only one of two files so far leaves the old pair in use.
    pub fn acceptor(&mut self) -> TlsAcceptor {
        let edition = self.source.edition();
        if edition != self.edition {
            self.edition = edition;
            match self.source.load() {
                Ok(acceptor) => {
                    self.acceptor = acceptor;
                    tracing::info!("HTTPS has a new certificate");
                }
                Err(error) => tracing::warn!("HTTPS keeps its old certificate: {error:#}"),
            }
        }
        self.acceptor.clone()
    }
}

/// All that this coordinator may be called.
fn names(options: &Options, site: &Site, bound: SocketAddr) -> Result<Vec<String>> {
    let host = |address: &Endpoint| Some(address.as_str().rsplit_once(':')?.0.to_owned());
    let mut names = Vec::from_iter(sockets::own_addresses(bound)?.iter().chain(&site.addresses).filter_map(host));
    names.extend(nix::unistd::gethostname()?.into_string());
    names.extend(["localhost", "127.0.0.1", "::1"].map(str::to_owned));
    let valid = names.iter().chain(&options.http_name).filter_map(|name| super::host(name).ok());
    Ok(Vec::from_iter(BTreeSet::from_iter(valid)))
}

impl Source {
    fn edition(&self) -> String {
        let of_file = |path: &Path| path.metadata().ok().map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()));
        match self {
            Self::Files { chain, key } => format!("{:?}", [of_file(chain), of_file(key)]),
            Self::Fleet { authority, .. } => authority.fingerprint().to_string(),
        }
    }

    fn load(&self) -> Result<TlsAcceptor> {
        let certified = |chain, key| CertifiedKey::from_der(chain, key, &transport::crypto()).map(Arc::new);
        let shown = match self {
            Self::Files { chain, key } => {
                let mismatch = || format!("{} is not the key of {}", key.display(), chain.display());
                let usual = certified(read_chain(chain)?, read_key(key)?).with_context(mismatch)?;
                Shown { usual, without_ed25519: None }
            }
            Self::Fleet { authority, names } => {
                let (Tls { chain, key, .. }, (own, own_key)) = (authority.https(names)?, pki::self_signed(names)?);
                let fingerprint = text::hex(digest(&SHA256, &own).as_ref());
                tracing::info!(
                    "browsers are shown a self-signed certificate with the SHA-256 fingerprint {fingerprint}"
                );
                Shown { usual: certified(chain, key)?, without_ed25519: Some(certified(vec![own], own_key)?) }
            }
        };
        let mut config = rustls::ServerConfig::builder_with_provider(transport::crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(shown));
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(TlsAcceptor::from(Arc::new(config)))
    }
}

#[derive(Debug)]
struct Shown {
    usual: Arc<CertifiedKey>,
    /// For a client that could not verify the fleet's CA.
    without_ed25519: Option<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for Shown {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let lacks_it = !hello.signature_schemes().contains(&SignatureScheme::ED25519);
        Some(self.without_ed25519.as_ref().filter(|_| lacks_it).unwrap_or(&self.usual).clone())
    }
}

fn read_pem(path: &Path) -> Result<String> {
    typed::read_text(path, LARGEST_PEM).with_context(|| format!("cannot read {}", path.display()))
}

fn read_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = read_pem(path)?;
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    let chain = chain.with_context(|| format!("cannot read the certificate in {}", path.display()))?;
    ensure!(!chain.is_empty(), "{} holds no certificate in PEM form", path.display());
    Ok(chain)
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(read_pem(path)?.as_bytes())
        .with_context(|| format!("cannot read an unencrypted key in PEM form from {}", path.display()))
}
