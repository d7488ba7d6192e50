//! Asks a service once how it is. Blocks.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use muster_shared::desired::Probe;
use muster_shared::names::Endpoint;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme, StreamOwned};

use crate::host::process::Process;
use crate::host::systemd::UnitState;
use crate::layout::Layout;

/// The most that is read in search of the status line.
const MAX_HEAD: u64 = 16 << 10;
/// So much of an answer is read before hanging up, so that the server logs no reset.
const MAX_DRAINED: u64 = 64 << 10;

pub fn run(probe: &Probe, timeout: Duration, layout: &Layout) -> Result<()> {
    match probe {
        Probe::Tcp(address) => Timed::connect(address, timeout).map(drop),
        Probe::Http { tls, address, path, status } => {
            let mut stream = Timed::connect(address, timeout)?;
            let answer =
                if *tls { get(secure(&mut stream, address)?, address, path) } else { get(&mut stream, address, path) };
            let answer = answer.with_context(|| format!("GET {path} from {address} failed"))?;
            stream.timeout = stream.timeout.min(stream.began.elapsed() + Duration::from_millis(50));
            let _ = io::copy(&mut stream.take(MAX_DRAINED), &mut io::sink());
            match status {
                Some(wanted) if answer != *wanted => bail!("GET {path} answered {answer}, not {wanted}"),
                None if !(200..400).contains(&answer) => bail!("GET {path} answered {answer}"),
                _ => Ok(()),
            }
        }
        // Looking touches nothing, so a confined agent looks too.
        Probe::Unit(unit) => match UnitState::within(unit.as_str(), timeout)? {
            state if state.is_running() => Ok(()),
            state => bail!("{unit} is {}", state.summary()),
        },
        Probe::Command(command) => {
            Process::new(&command.program, &command.arguments, timeout).in_root(layout).kill_leftovers().run().map(drop)
        }
    }
}

/// The status of the final answer.
fn get(mut stream: impl Read + Write, address: &Endpoint, path: &str) -> Result<u16> {
    let escape = |byte: u8| if byte.is_ascii_graphic() { char::from(byte).to_string() } else { format!("%{byte:02X}") };
    let path: String = path.bytes().map(escape).collect();
    let request =
        format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nUser-Agent: muster-agent\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    stream.flush()?;
    let mut lines = BufReader::new(stream.take(MAX_HEAD)).split(b'\n');
    loop {
        let line = lines.next().context("the connection was closed with no answer")??;
        let status = str::from_utf8(&line).ok().and_then(|line| line.strip_prefix("HTTP/")?.split_whitespace().nth(1));
        match status.and_then(|status| status.parse().ok()).context("the answer is not HTTP")? {
            100 | 102..200 => while !lines.next().transpose()?.unwrap_or_default().trim_ascii().is_empty() {},
            status => return Ok(status),
        }
    }
}

/// A connection with one deadline for everything, so that a trickle of bytes cannot hold it.
struct Timed {
    stream: TcpStream,
    began: Instant,
    timeout: Duration,
}

impl Timed {
    fn connect(address: &Endpoint, timeout: Duration) -> Result<Self> {
        let began = Instant::now();
        let found = address.as_str().to_socket_addrs().with_context(|| format!("cannot resolve {address}"))?;
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for candidate in found {
            match left(began, timeout).and_then(|left| TcpStream::connect_timeout(&candidate, left)) {
                Ok(stream) => return Ok(Self { stream, began, timeout }),
                Err(error) => failure = error,
            }
        }
        Err(anyhow!("cannot connect to {address}: {failure}"))
    }
}

fn left(began: Instant, timeout: Duration) -> io::Result<Duration> {
    timeout.checked_sub(began.elapsed()).filter(|left| !left.is_zero()).ok_or(io::ErrorKind::TimedOut.into())
}

fn name_timeout(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::WouldBlock { io::ErrorKind::TimedOut.into() } else { error }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(left(self.began, self.timeout)?))?;
        self.stream.read(buffer).map_err(name_timeout)
    }
}

impl Write for Timed {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(left(self.began, self.timeout)?))?;
        self.stream.write(buffer).map_err(name_timeout)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn secure<'a>(stream: &'a mut Timed, address: &Endpoint) -> Result<StreamOwned<ClientConnection, &'a mut Timed>> {
    let provider = muster_shared::transport::crypto();
    let anyone = Arc::new(Anyone(provider.signature_verification_algorithms.supported_schemes()));
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(anyone)
        .with_no_client_auth();
    config.resumption = rustls::client::Resumption::disabled();
    let host = address.as_str().rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']']);
    Ok(StreamOwned::new(ClientConnection::new(Arc::new(config), ServerName::try_from(host.to_owned())?)?, stream))
}

/// A check asks whether a service is up, not who it is, and sends it nothing secret.
#[derive(Debug)]
struct Anyone(Vec<SignatureScheme>);

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.clone()
    }
}
