//! Requests to etcd's JSON gateway, on whichever member answers. Each may arrive twice, or late.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::body::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use muster_shared::{text, transport};
use reqwest::{Certificate, Identity, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Runtime;
use tokio::time::sleep;

use crate::fleet::typed;
use crate::store::{EtcdUrl, Location};

/// How long a member may be silent before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(400);
/// The head start is given once more for each of these in a request, which a member must first read and write.
const BULK: usize = 64 << 10;
const LARGEST_PEM: u64 = 16 << 20;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum EtcdError {
    /// What was asked may have been done.
    #[error("etcd cannot be reached or has no quorum ({0})")]
    Unavailable(String),
    #[error(
        "etcd is out of space (NOSPACE); run `etcdctl compact` and `etcdctl defrag`, or raise its \
         --quota-backend-bytes, and then run `etcdctl alarm disarm`"
    )]
    NoSpace,
    #[error("etcd has compacted that revision")]
    Compacted,
    #[error("etcd refuses: {0}")]
    Refused(String),
}

impl EtcdError {
    /// From a gRPC status.
    fn of(code: u32, message: &str) -> Self {
        let message = text::clip(&text::one_line(message.trim_start_matches("etcdserver: ")), 200);
        match code {
            _ if message.contains("database space exceeded") => Self::NoSpace,
            _ if message.contains("has been compacted") => Self::Compacted,
            _ if message.contains("too many requests") => Self::Unavailable(message),
            _ if message.contains("user name is empty") || message.contains("CommonName") => Self::Refused(format!(
                "{message}; Muster needs an etcd that admits by client certificate alone, without users and roles"
            )),
            1 | 2 | 4 | 13 | 14 => Self::Unavailable(message),
            _ => Self::Refused(message),
        }
    }
}

#[derive(Deserialize)]
struct Status {
    #[serde(alias = "grpc_code")]
    code: u32,
    message: String,
}

/// A line of a streamed answer.
#[derive(Deserialize)]
struct Streamed {
    error: Option<Status>,
}

#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    http: reqwest::Client,
    scheme: &'static str,
    url: EtcdUrl,
    /// The member that answered last.
    preferred: AtomicUsize,
    runtime: &'static Runtime,
}

/// A thread for etcd alone, so that no wave of handshakes can keep a lease from being renewed.
fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let build =
        || tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("etcd").enable_all().build();
    RUNTIME.get_or_init(build).as_ref().map_err(|error| anyhow!("cannot start a thread: {error}"))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let text = typed::read_text(path, LARGEST_PEM);
    text.map(String::into_bytes).with_context(|| format!("cannot read {}", path.display()))
}

fn unavailable(error: reqwest::Error) -> EtcdError {
    let cause = if error.is_timeout() { "no answer".to_owned() } else { anyhow!(error).root_cause().to_string() };
    EtcdError::Unavailable(cause)
}

impl Gateway {
    pub fn new(location: &Location) -> Result<Self> {
        let url = location.store.clone().context("no etcd was named")?;
        // It fails only if a provider is installed already.
        let _ = Arc::unwrap_or_clone(transport::crypto()).install_default();
        let mut authorities = Vec::new();
        if let Some(path) = &location.etcd_ca {
            authorities = Certificate::from_pem_bundle(&read(path)?).unwrap_or_default();
            ensure!(!authorities.is_empty(), "{} has no certificate in PEM form", path.display());
        }
        let mut http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(5))
            .tls_certs_only(authorities);
        if let Some((certificate, key)) = location.etcd_cert.as_ref().zip(location.etcd_key.as_ref()) {
            let identity = Identity::from_pem(&[read(certificate)?, read(key)?].join(&b'\n')).map_err(|_| {
                anyhow!("{} and {} are not a certificate and its key in PEM form", certificate.display(), key.display())
            });
            http = http.identity(identity?);
        }
        let http = http.build().context("cannot use the certificates for etcd")?;
        let scheme = if location.etcd_ca.is_some() { "https" } else { "http" };
        Ok(Self(Arc::new(Shared { http, scheme, url, preferred: AtomicUsize::new(0), runtime: runtime()? })))
    }

    pub fn url(&self) -> &EtcdUrl {
        &self.0.url
    }

    /// The whole key for one of this fleet's.
    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.0.url.prefix)
    }

    /// Requests are made through this or [`Self::wait`], because a connection lives on the runtime that opened it.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.0.runtime.spawn(work)
    }

    /// Blocks, also within a runtime.
    pub fn wait<T: Send>(&self, work: impl Future<Output = T> + Send) -> T {
        let joined = std::thread::scope(|scope| scope.spawn(|| self.0.runtime.handle().block_on(work)).join());
        joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn request(&self, member: usize, path: &str, body: Bytes) -> RequestBuilder {
        let url = format!("{}://{}/v3/{path}", self.0.scheme, self.0.url.endpoints[member]);
        // With this, a member that is cut off from the quorum says so at once.
        self.0.http.post(url).header("grpc-metadata-hasleader", "true").body(body)
    }

    /// Asks each member once at most, and gives each `patience`.
    pub async fn call<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &Value,
        patience: Duration,
    ) -> Result<T, EtcdError> {
        let body = Bytes::from(body.to_string());
        let head_start = HEAD_START * (1 + body.len() / BULK) as u32;
        let (count, first) = (self.0.url.endpoints.len(), self.0.preferred.load(Ordering::Relaxed));
        let mut members = (first..first + count).map(|member| member % count);
        let (mut attempts, mut causes) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            if let Some(member) = members.next() {
                let request = self.request(member, path, body.clone()).timeout(patience);
                attempts.push(async move { (member, exchange(request).await) });
            }
            tokio::select! {
                biased;
                ended = attempts.next() => match ended {
                    None => return Err(EtcdError::Unavailable(Vec::from_iter(causes).join("; "))),
                    Some((member, Err(EtcdError::Unavailable(cause)))) => {
                        causes.insert(format!("{}: {cause}", self.0.url.endpoints[member]));
                    }
                    Some((member, answer)) => {
                        self.0.preferred.store(member, Ordering::Relaxed);
                        return parse(&answer?);
                    }
                },
                () = sleep(head_start), if members.size_hint().0 > 0 => {}
            }
        }
    }

    /// Reads a streamed answer from the member that answered last, until `enough` gives something for a line of it.
    pub async fn stream<L: DeserializeOwned, T>(
        &self,
        path: &str,
        body: &Value,
        enough: impl Fn(L) -> Option<T>,
    ) -> Result<T, EtcdError> {
        let request = self.request(self.0.preferred.load(Ordering::Relaxed), path, body.to_string().into());
        let (mut response, mut unread) = (request.send().await.map_err(unavailable)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(unavailable)? {
            unread.extend_from_slice(&chunk);
            while let Some(end) = unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = unread.drain(..=end).collect();
                if let Some(error) = streamed_error(&line) {
                    return Err(error);
                }
                if let Some(found) = enough(parse(&line)?) {
                    return Ok(found);
                }
            }
        }
        Err(EtcdError::Unavailable("it ended the stream".to_owned()))
    }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, EtcdError> {
    serde_json::from_slice(json).map_err(|error| EtcdError::Refused(format!("its answer is not etcd's: {error}")))
}

fn streamed_error(line: &[u8]) -> Option<EtcdError> {
    let is_error = line.starts_with(br#"{"error""#);
    let status = is_error.then(|| serde_json::from_slice::<Streamed>(line).ok()?.error).flatten()?;
    Some(EtcdError::of(status.code, &status.message))
}

async fn exchange(request: RequestBuilder) -> Result<Bytes, EtcdError> {
    let response = request.send().await.map_err(unavailable)?;
    let (status, body) = (response.status(), response.bytes().await.map_err(unavailable)?);
    if let Some(error) = streamed_error(&body) {
        return Err(error);
    }
    if status.is_success() {
        return Ok(body);
    }
    Err(match serde_json::from_slice::<Status>(&body) {
        Ok(Status { code, message }) => EtcdError::of(code, &message),
        // A proxy, or something that is not etcd. Another member may do.
        Err(_) => EtcdError::of(2, &format!("HTTP {status}: {}", String::from_utf8_lossy(&body).trim())),
    })
}
