//! Plain HTTP on the agents' TCP port. To anybody, it serves `GET /agent/SHA256` and nothing else.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use muster_shared::blob::Blob;
use muster_shared::transport::Pending;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::digest::digest;
use super::limits::Limits;
use crate::store::blobs::Blobs;
use crate::world::World;

const MAX_HEAD: u64 = 4 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// For each 64 KiB, and for the whole.
const STALL: Duration = Duration::from_secs(30);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(600);

type Agents = Pending<'static, Result<Vec<Blob>>>;

struct Port {
    blobs: Blobs,
    agents: Box<dyn Fn() -> Agents + Send + Sync>,
    limits: Mutex<Limits>,
}

/// The blobs that anybody may fetch.
pub fn agents(world: &World) -> Vec<Blob> {
    // A revision keeps its binary when another build takes that commit's place.
    let in_use = [world.control.stable, world.control.pools_from].map(|number| world.revisions.get(&number));
    let in_use = in_use.into_iter().flatten().flat_map(|revision| revision.agent.binaries.values().copied());
    Vec::from_iter(in_use.chain(world.releases.values().map(|release| release.blob)))
}

/// Takes the connections that are not TLS.
pub fn port(
    blobs: Blobs,
    agents: impl Fn() -> Agents + Send + Sync + 'static,
) -> impl Fn(TcpStream, SocketAddr) + Send + Sync + 'static {
    let port = Arc::new(Port { blobs, agents: Box::new(agents), limits: Mutex::default() });
    move |stream, remote| {
        if port.limits().open(remote.ip()) {
            tokio::spawn(port.clone().attend(stream, remote));
        }
    }
}

impl Port {
    fn limits(&self) -> MutexGuard<'_, Limits> {
        self.limits.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn attend(self: Arc<Self>, stream: TcpStream, remote: SocketAddr) {
        let ended = timeout(TRANSFER_TIMEOUT, self.answer(stream, remote)).await;
        if let Err(error) = ended.unwrap_or_else(|late| Err(late.into())) {
            tracing::debug!("a TCP connection from {remote} ended: {error:#}");
        }
        self.limits().close(remote.ip(), Instant::now());
    }

    async fn answer(&self, mut stream: TcpStream, remote: SocketAddr) -> Result<()> {
        let line = timeout(HEAD_TIMEOUT, request_line(&mut stream)).await??;
        let is_allowed = self.limits().request(remote.ip(), Instant::now());
        let found = match line.split(' ').collect::<Vec<_>>()[..] {
            _ if !is_allowed => Err("429 Too Many Requests\r\nRetry-After: 5"),
            ["GET", path, "HTTP/1.0" | "HTTP/1.1"] => self.find(path).await?.ok_or("404 Not Found"),
            _ => Err("400 Bad Request"),
        };
        let head = |status, size| format!("HTTP/1.1 {status}\r\nContent-Length: {size}\r\nConnection: close\r\n\r\n");
        let blob = match found {
            Ok(blob) => blob,
            Err(status) => return Ok(stream.write_all(head(status, 0).as_bytes()).await?),
        };
        let mut file = tokio::fs::File::open(self.blobs.path(blob.hash)).await?;
        stream.write_all(head("200 OK\r\nContent-Type: application/octet-stream", blob.size).as_bytes()).await?;
        let mut chunk = vec![0; 64 << 10];
        while let count @ 1.. = file.read(&mut chunk).await? {
            timeout(STALL, stream.write_all(&chunk[..count])).await??;
        }
        Ok(stream.shutdown().await?)
    }

    /// The blob store also holds the fleet's files, so only what is known as an agent is looked at.
    async fn find(&self, path: &str) -> Result<Option<Blob>> {
        let Some(wanted) = path.strip_prefix("/agent/").filter(|wanted| wanted.len() == 64) else { return Ok(None) };
        for blob in (self.agents)().await? {
            if digest(&self.blobs, blob.hash).await.is_ok_and(|digest| digest.to_string() == wanted) {
                return Ok(Some(blob));
            }
        }
        Ok(None)
    }
}

/// Reads the whole head, because closing with unread bytes would reset the connection and lose the answer.
pub async fn request_line(stream: &mut (impl tokio::io::AsyncRead + Unpin)) -> Result<String> {
    let mut lines = BufReader::new(stream.take(MAX_HEAD)).lines();
    let first = lines.next_line().await?.unwrap_or_default();
    loop {
        let line = lines.next_line().await?;
        ensure!(line.is_some(), "the request is cut off or too long");
        if line.is_some_and(|line| line.is_empty()) {
            return Ok(first);
        }
    }
}
