//! Asks a service once how it is.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use muster_shared::desired::Probe;
use muster_shared::names::Endpoint;
use tokio::task::spawn_blocking;

use super::tls::secure;
use crate::host::process::Process;
use crate::host::systemd::UnitState;
use crate::layout::Layout;
use crate::link::resolve::resolve;

/// The most that is read in search of the status line.
const MAX_HEAD: u64 = 16 << 10;
/// So much of an answer is read before hanging up, so that the server logs no reset.
const MAX_DRAINED: u64 = 64 << 10;

pub async fn run(probe: Probe, timeout: Duration, layout: Layout) -> Result<()> {
    let began = Instant::now();
    let targets = match &probe {
        Probe::Tcp(address) | Probe::Http { address, .. } => {
            resolve(address).await.with_context(|| format!("cannot resolve {address}"))?
        }
        Probe::Unit(_) | Probe::Command(_) => Vec::new(),
    };
    spawn_blocking(move || ask(&probe, &targets, (began, timeout), &layout)).await?
}

/// Blocks. `targets` are what the probe's address stands for.
fn ask(probe: &Probe, targets: &[SocketAddr], (began, timeout): (Instant, Duration), layout: &Layout) -> Result<()> {
    match probe {
        Probe::Tcp(address) => Timed::connect(address, targets, began, timeout).map(drop),
        Probe::Http { tls, address, path, status } => {
            let mut stream = Timed::connect(address, targets, began, timeout)?;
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
pub(crate) fn get(mut stream: impl Read + Write, address: &Endpoint, path: &str) -> Result<u16> {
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
    fn connect(address: &Endpoint, targets: &[SocketAddr], began: Instant, timeout: Duration) -> Result<Self> {
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for target in targets {
            match left(began, timeout).and_then(|left| TcpStream::connect_timeout(target, left)) {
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

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::sync::Arc;
    use std::thread;

    use rustls::{ServerConfig, ServerConnection, StreamOwned};

    use super::*;

    fn serve(answer: impl FnOnce(TcpStream) + Send + 'static) -> Endpoint {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string().parse().unwrap();
        thread::spawn(move || answer(listener.accept().unwrap().0));
        address
    }

    fn reply(mut stream: impl Read + Write, answer: &str) {
        let head: Vec<_> =
            BufReader::new(&mut stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
        assert_eq!(head[0], "GET /up%20now%0D%0A?x=1 HTTP/1.1");
        stream.write_all(answer.as_bytes()).and_then(|()| stream.flush()).unwrap();
    }

    fn verdict(probe: Probe, seconds: u64) -> Result<()> {
        crate::daemon::block_on(run(probe, Duration::from_secs(seconds), Layout::new(None)))
    }

    fn http(tls: bool, address: Endpoint, status: Option<u16>, seconds: u64) -> String {
        let probe = Probe::Http { tls, address, path: "/up now\r\n?x=1".into(), status };
        verdict(probe, seconds).map_or_else(|error| format!("{error:#}"), |()| "ok".into())
    }

    #[test]
    fn http_passes_on_the_wanted_status_only() {
        for (answer, status, ending) in [
            ("HTTP/1.1 204 No Content\r\n\r\n", None, "ok"),
            ("HTTP/1.0 302\n\n", None, "ok"),
            ("HTTP/1.1 503 Busy\r\n\r\n", Some(503), "ok"),
            ("HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\nHTTP/1.1 500 Oops\r\n\r\n", None, "answered 500"),
            ("HTTP/1.1 200 OK\r\n\r\n", Some(204), "answered 200, not 204"),
            ("SSH-2.0-OpenSSH 200\r\n", None, "not HTTP"),
            ("", None, "no answer"),
        ] {
            let result = http(false, serve(move |stream| reply(stream, answer)), status, 60);
            assert!(result.ends_with(ending), "{answer:?}: {result}");
        }
    }

    #[test]
    fn https_takes_any_certificate_and_both_versions_of_tls() {
        for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
            let own = rcgen::generate_simple_self_signed(["other.test".to_owned()]).unwrap();
            let key = rustls::pki_types::PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
            let config = ServerConfig::builder_with_provider(muster_shared::transport::crypto());
            let config = config.with_protocol_versions(&[version]).unwrap().with_no_client_auth();
            let config = config.with_single_cert(vec![own.cert.der().clone()], key.into()).unwrap();
            let connection = ServerConnection::new(Arc::new(config)).unwrap();
            let address = serve(|stream| reply(StreamOwned::new(connection, stream), "HTTP/1.1 200 OK\r\n\r\n"));
            assert_eq!(http(true, address, None, 60), "ok");
        }
    }

    #[test]
    fn a_trickle_does_not_outlast_the_timeout() {
        let address = serve(|mut stream| {
            while stream.write_all(b"H").is_ok() {
                thread::sleep(Duration::from_millis(100));
            }
        });
        assert!(http(false, address, None, 1).ends_with("timed out"));
    }

    #[test]
    fn tcp_passes_while_something_listens() {
        let tcp = |address| verdict(Probe::Tcp(address), 60);
        tcp(serve(drop)).unwrap();
        tcp(serve(drop).as_str().replace("127.0.0.1", "localhost").parse().unwrap()).unwrap();
        let bound = tokio::net::TcpSocket::new_v4().unwrap();
        bound.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let error = tcp(bound.local_addr().unwrap().to_string().parse().unwrap()).unwrap_err();
        assert!(error.to_string().contains("refused"), "{error}");
    }
}
