//! The floor for the benchmarks of scale: quinn with mutual TLS and the agent's ciphers and keep-alive, and no more.
//!
//! usage: bare-quinn server DIRECTORY COUNT     says when COUNT are connected; SIGUSR1 sends each a file
//!        bare-quinn clients DIRECTORY COUNT    each has a socket of its own, and answers each file with a report
#![allow(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

use std::collections::HashSet;
use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_shared::transport::{crypto, link_crypto};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use quinn::rustls::server::WebPkiClientVerifier;
use quinn::rustls::{self, RootCertStore};
use quinn::{Endpoint, TransportConfig};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc, watch};

/// A desired state with one file of 1 KiB, and the status that answers it.
const STATE: usize = 1300;
const REPORT: usize = 100;
/// In each process. All at once, they would overflow the server's socket and then back off for minutes.
const HANDSHAKES_AT_ONCE: usize = 100;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [role, directory, count] = &arguments[..] else { panic!("usage: bare-quinn server|clients DIRECTORY COUNT") };
    let (directory, count) = (Path::new(directory), count.parse().unwrap());
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    match role.as_str() {
        "server" => tokio::runtime::Runtime::new().unwrap().block_on(server(directory, count)),
        _ => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(clients(directory, count)),
    }
}

/// Both sides show one self-signed certificate, which costs as much to check as any other.
fn credentials(directory: &Path) -> (Arc<RootCertStore>, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
    let certificate = CertificateDer::from(fs::read(directory.join("certificate")).unwrap());
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    (roots.into(), vec![certificate], fs::read(directory.join("key")).unwrap().try_into().unwrap())
}

fn transport(keep_alive: Option<Duration>) -> Arc<TransportConfig> {
    let mut transport = TransportConfig::default();
    transport.max_concurrent_bidi_streams(8u32.into()).max_concurrent_uni_streams(0u32.into());
    transport.keep_alive_interval(keep_alive).datagram_receive_buffer_size(None);
    transport.into()
}

async fn server(directory: &Path, count: usize) {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let certificate = rcgen::CertificateParams::new(["bare.invalid".to_owned()]).unwrap().self_signed(&key).unwrap();
    fs::write(directory.join("certificate"), certificate.der()).unwrap();
    fs::write(directory.join("key"), key.serialize_der()).unwrap();
    let (roots, chain, key) = credentials(directory);
    let tls = rustls::ServerConfig::builder_with_provider(crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .unwrap()
        .with_client_cert_verifier(WebPkiClientVerifier::builder_with_provider(roots, crypto()).build().unwrap());
    let mut tls = tls.with_single_cert(chain, key).unwrap();
    tls.send_tls13_tickets = 0;
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).unwrap()));
    config.transport_config(transport(None));

    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    setsockopt(&socket, sockopt::RcvBuf, &(8 << 20)).unwrap();
    fs::write(directory.join("address"), socket.local_addr().unwrap().to_string()).unwrap();
    let endpoint = Endpoint::new(Default::default(), Some(config), socket, Arc::new(quinn::TokioRuntime)).unwrap();
    let mut asked = signal(SignalKind::user_defined1()).unwrap();
    let ((rounds, round), (reported, mut reports)) = (watch::channel(()), mpsc::unbounded_channel());
    println!("listening");
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            let (mut round, reported) = (round.clone(), reported.clone());
            tokio::spawn(async move {
                let client = incoming.remote_address();
                let (mut send, mut receive) = incoming.await?.accept_bi().await?;
                loop {
                    receive.read_exact(&mut [0; REPORT]).await?;
                    reported.send(client)?;
                    if round.changed().await.is_err() {
                        return anyhow::Ok(());
                    }
                    send.write_all(&[1; STATE]).await?;
                }
            });
        }
    });
    loop {
        let began = Instant::now();
        let mut heard = HashSet::with_capacity(count);
        while heard.len() < count {
            heard.extend(reports.recv().await);
        }
        println!("all have reported after {} us", began.elapsed().as_micros());
        asked.recv().await;
        rounds.send_replace(());
    }
}

async fn clients(directory: &Path, count: usize) {
    let (roots, chain, key) = credentials(directory);
    let tls = rustls::ClientConfig::builder_with_provider(link_crypto())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .unwrap()
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, key)
        .unwrap();
    let mut config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
    config.transport_config(transport(Some(Duration::from_secs(4))));
    let address: SocketAddr = fs::read_to_string(directory.join("address")).unwrap().parse().unwrap();
    let turns = Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE));
    for _ in 0..count {
        let turns = turns.clone();
        let (endpoint, config) = (Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap(), config.clone());
        tokio::spawn(async move { while attend(&endpoint, config.clone(), address, &turns).await.is_err() {} });
    }
    std::future::pending().await
}

async fn attend(
    endpoint: &Endpoint,
    config: quinn::ClientConfig,
    address: SocketAddr,
    turns: &Semaphore,
) -> anyhow::Result<()> {
    let turn = turns.acquire().await?;
    let (mut send, mut receive) = endpoint.connect_with(config, address, "bare.invalid")?.await?.open_bi().await?;
    drop(turn);
    loop {
        send.write_all(&[1; REPORT]).await?;
        receive.read_exact(&mut [0; STATE]).await?;
    }
}
