//! One HTTP/1.1 request on a connection of its own. Dropping the call stops it at once. It follows no redirect.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use muster_shared::names::Endpoint;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::link::channel::first_success;
use crate::link::resolve::resolve;

const TIMEOUT: Duration = Duration::from_secs(20);
/// The head start that each address of a name gets on the next.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_REPLY: usize = 1 << 20;
/// Debian and Arch, Red Hat, SUSE, Alpine.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[derive(Debug, PartialEq, Eq)]
pub struct Reply {
    pub status: u16,
    pub retry_after: Option<Duration>,
    pub body: Vec<u8>,
}

pub struct Request<'a> {
    pub method: &'a str,
    pub url: &'a str,
    pub authorization: &'a str,
    pub json: Option<String>,
}

pub async fn send(request: Request<'_>) -> Result<Reply> {
    let named = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    let bundle = named.or_else(|| BUNDLES.into_iter().map(PathBuf::from).find(|path| path.exists()));
    timeout(TIMEOUT, exchange(request, bundle)).await.ok().context("no answer within 20 s")?
}

async fn exchange(Request { method, url, authorization, json }: Request<'_>, bundle: Option<PathBuf>) -> Result<Reply> {
    ensure!(url.bytes().all(|byte| byte.is_ascii_graphic()), "the endpoint has a space or a control character");
    let (is_secure, rest) = match url.split_once("://") {
        Some(("https", rest)) => (true, rest),
        Some(("http", rest)) => (false, rest),
        _ => bail!("the endpoint begins with neither https:// nor http://"),
    };
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (host, port) = (authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')))
        .unwrap_or((authority, if is_secure { "443" } else { "80" }));
    let address = format!("{host}:{port}").parse().ok().context("the endpoint has no valid host and port")?;
    let mut tls = is_secure.then(|| secure(host, bundle)).transpose()?;

    let mut text = format!(
        "{method} /{path} HTTP/1.1\r\nHost: {authority}\r\nUser-Agent: muster-agent\r\nAuthorization: {authorization}\r\n\
         Accept: application/json\r\nConnection: close\r\n"
    );
    text += &match json {
        Some(json) => format!("Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{json}", json.len()),
        None if method == "GET" => "\r\n".to_owned(),
        None => "Content-Length: 0\r\n\r\n".to_owned(),
    };
    let mut stream = connect(&address).await.with_context(|| format!("cannot connect to {address}"))?;
    match &mut tls {
        // It holds this back until the certificate has been verified.
        Some(tls) => tls.writer().write_all(text.as_bytes())?,
        None => stream.write_all(text.as_bytes()).await?,
    }
    let (mut received, mut chunk) = (Vec::new(), vec![0; 8 << 10]);
    loop {
        while let Some(tls) = tls.as_mut().filter(|tls| tls.wants_write()) {
            let mut records = Vec::new();
            tls.write_tls(&mut records)?;
            stream.write_all(&records).await?;
        }
        let count = stream.read(&mut chunk).await?;
        let (mut rest, mut has_ended) = (&chunk[..count], count == 0);
        match &mut tls {
            Some(tls) => {
                while !rest.is_empty() && !has_ended {
                    tls.read_tls(&mut rest)?;
                    has_ended = tls.process_new_packets()?.peer_has_closed();
                    // It ends with "would block", and keeps what it has read.
                    let _ = tls.reader().read_to_end(&mut received);
                }
            }
            None => received.extend(rest),
        }
        ensure!(received.len() <= MAX_REPLY, "the answer is longer than 1 MiB");
        match parse(&received, has_ended)? {
            Some(reply) => return Ok(reply),
            None => ensure!(!has_ended, "the connection was closed before the answer was whole"),
        }
    }
}

async fn connect(address: &Endpoint) -> Result<TcpStream> {
    let mut attempts = JoinSet::new();
    for (place, target) in (0..).zip(resolve(address).await?) {
        attempts.spawn(async move {
            sleep(STAGGER * place).await;
            Ok(TcpStream::connect(target).await?)
        });
    }
    let stream = first_success(attempts).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// The authorities are read each time, so that an idle agent does not hold them.
fn secure(host: &str, bundle: Option<PathBuf>) -> Result<ClientConnection> {
    let bundle = bundle.context("this machine has no CA certificates; install ca-certificates")?;
    let certificates = CertificateDer::pem_file_iter(&bundle);
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        certificates.with_context(|| format!("cannot read {}", bundle.display()))?.map_while(Result::ok),
    );
    let config = ClientConfig::builder_with_provider(muster_shared::transport::crypto())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(ClientConnection::new(Arc::new(config), ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?)?)
}

/// `None` while the answer is not whole.
pub(crate) fn parse(mut rest: &[u8], has_ended: bool) -> Result<Option<Reply>> {
    loop {
        let Some(first) = take_line(&mut rest) else { return Ok(None) };
        let status = first.strip_prefix("http/1.").and_then(|line| line.split(' ').nth(1)?.parse().ok());
        let status: u16 = status.context("the answer is not HTTP")?;
        let (mut length, mut is_chunked, mut retry_after) = (None, false, None);
        loop {
            let Some(line) = take_line(&mut rest) else { return Ok(None) };
            match line.split_once(':').map(|(name, value)| (name, value.trim())) {
                Some(("content-length", value)) => length = Some(value.parse().context("a bad Content-Length")?),
                Some(("transfer-encoding", value)) => is_chunked = value.ends_with("chunked"),
                Some(("retry-after", value)) => retry_after = value.parse().ok().map(Duration::from_secs),
                _ if line.is_empty() => break,
                _ => {}
            }
        }
        let body = match (status, length) {
            (100..200, _) => continue,
            (204 | 304, _) => Some(Vec::new()),
            _ if is_chunked => unchunk(rest)?,
            (_, Some(length)) => rest.split_at_checked(length).map(|(body, _)| body.to_vec()),
            (_, None) => has_ended.then(|| rest.to_vec()),
        };
        return Ok(body.map(|body| Reply { status, retry_after, body }));
    }
}

fn unchunk(mut rest: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while let Some(line) = take_line(&mut rest) {
        let size = usize::from_str_radix(line.split(';').next().unwrap_or_default().trim(), 16);
        let size = size.context("the answer has a bad chunk")?;
        if size == 0 {
            return Ok(Some(body));
        }
        let Some(chunk) = rest.split_off(..size) else { break };
        body.extend(chunk);
        take_line(&mut rest);
    }
    Ok(None)
}

/// In lower case.
fn take_line(rest: &mut &[u8]) -> Option<String> {
    let line = rest.split_off(..=rest.iter().position(|byte| *byte == b'\n')?)?;
    Some(String::from_utf8_lossy(line.trim_ascii()).to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use rustls::{ServerConfig, ServerConnection, StreamOwned};

    use super::*;

    #[test]
    fn an_answer_is_taken_only_when_it_is_whole_however_it_is_framed() {
        let sized = "HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 429 No\r\nRetry-After: 7\r\ncontent-LENGTH: 4\r\n\r\nBody";
        let chunked =
            "HTTP/1.1 429 No\r\nTransfer-Encoding: chunked\r\nRetry-After:7\r\n\r\n1;x=y\r\nB\r\n3\r\nody\r\n0\r\n";
        let whole = Some(Reply { status: 429, retry_after: Some(Duration::from_secs(7)), body: "Body".into() });
        for answer in [sized, chunked].map(str::as_bytes) {
            assert!((0..answer.len()).all(|cut| parse(&answer[..cut], true).unwrap().is_none()));
            assert_eq!(parse(answer, false).unwrap(), whole);
        }
        let unsized_ = b"HTTP/1.0 429 No\r\nRetry-After: 7\r\n\r\nBody";
        assert_eq!((parse(unsized_, false).unwrap(), parse(unsized_, true).unwrap()), (None, whole));
        assert!(parse(b"SSH-2.0\r\n", false).is_err());
        assert!(parse(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nfffffffffffffffff\r\n", false).is_err());
    }

    /// Asks a TLS server for `size` bytes. Gives the result, and whether the server saw the token.
    async fn over_tls(name: &str, is_trusted: bool, size: usize) -> (Result<Reply>, bool) {
        let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap());
        let trusted = if is_trusted { own.cert.der() } else { other.cert.der() };
        let mut bundle = tempfile::NamedTempFile::new().unwrap();
        let base64 = BASE64_STANDARD.encode(trusted);
        writeln!(bundle, "-----BEGIN CERTIFICATE-----\n{base64}\n-----END CERTIFICATE-----").unwrap();
        let config = ServerConfig::builder_with_provider(muster_shared::transport::crypto());
        let config = (config.with_safe_default_protocol_versions().unwrap().with_no_client_auth())
            .with_single_cert(vec![own.cert.der().clone()], own.signing_key.serialize_der().try_into().unwrap());
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}/v1", listener.local_addr().unwrap());
        let server = std::thread::spawn(move || {
            let connection = ServerConnection::new(config.unwrap().into()).unwrap();
            let (mut stream, mut heard) = (StreamOwned::new(connection, listener.accept().unwrap().0), [0; 1000]);
            if stream.read(&mut heard).is_ok() {
                let answer = format!("HTTP/1.1 200 OK\r\nContent-Length: {size}\r\n\r\n{}", "x".repeat(size));
                let _ = stream.write_all(answer.as_bytes()).and_then(|()| stream.flush());
            }
            String::from_utf8_lossy(&heard).contains("Authorization: hush\r\n")
        });
        let request = Request { method: "GET", url: &url, authorization: "hush", json: None };
        (exchange(request, Some(bundle.path().into())).await, server.join().unwrap())
    }

    #[tokio::test]
    async fn the_token_goes_only_to_a_server_with_the_right_certificate_and_its_answer_is_bounded() {
        let (reply, saw_token) = over_tls("127.0.0.1", true, 100_000).await;
        assert!(reply.unwrap().body.len() == 100_000 && saw_token);
        for (name, is_trusted) in [("127.0.0.1", false), ("other.invalid", true)] {
            let (reply, saw_token) = over_tls(name, is_trusted, 1).await;
            assert!(reply.unwrap_err().to_string().contains("certificate") && !saw_token);
        }
        assert!(over_tls("127.0.0.1", true, MAX_REPLY).await.0.unwrap_err().to_string().contains("1 MiB"));
    }
}
