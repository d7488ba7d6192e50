//! Takes connections, and bounds what those without a token can hold and for how long.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use axum::http::{Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::tls::Certificates;
use crate::api::Failure;
use crate::api::callers::{ACCEPT_PAUSE, Io};
use crate::links::slots::{Slot, Slots};

/// Connections that have shown no token: from one source, and from all.
const STRANGERS: (usize, usize) = (64, 256);
const WITH_TOKEN: usize = 1024;
/// For the TLS handshake, and for the head of each request. So it also ends a connection that is idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// After this a connection without a token takes no new request, and its last has [`HEAD_TIMEOUT`] to end.
const STRANGERS_STAY: Duration = Duration::from_secs(30);
const MAX_HEAD: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 22;
const NOT_PLAIN: &str = r#"{"error":"this port speaks TLS; use https://"}"#;

enum Held {
    Stranger { _slot: Slot },
    Known { _permit: OwnedSemaphorePermit },
}

/// A connection's share of the limits.
#[derive(Clone)]
pub struct Place {
    held: Arc<Mutex<Held>>,
    known: Arc<Semaphore>,
}

impl Place {
    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_strangers(&self) -> bool {
        matches!(*self.held(), Held::Stranger { .. })
    }

    /// The connection has shown a token of this fleet. If that is revoked, the leader's refusal closes it.
    pub fn promote(&self) -> Result<(), Failure> {
        if self.is_strangers() {
            let full =
                |_| Failure(StatusCode::SERVICE_UNAVAILABLE, format!("{WITH_TOKEN} connections are open already"));
            *self.held() = Held::Known { _permit: self.known.clone().try_acquire_owned().map_err(full)? };
        }
        Ok(())
    }
}

struct Places {
    strangers: Slots,
    known: Arc<Semaphore>,
}

impl Places {
    fn new() -> Self {
        Self { strangers: Slots::new(STRANGERS.0, STRANGERS.1), known: Arc::new(Semaphore::new(WITH_TOKEN)) }
    }

    fn take(&self, source: IpAddr) -> Option<Place> {
        self.strangers.forget_idle_sources();
        let held = Held::Stranger { _slot: self.strangers.try_take(source)? };
        Some(Place { held: Arc::new(Mutex::new(held)), known: self.known.clone() })
    }
}

pub async fn serve(listener: TcpListener, mut certificates: Option<Certificates>, router: Router) {
    let places = Places::new();
    loop {
        let Ok((stream, remote)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Some(place) = places.take(remote.ip()) else { continue };
        let (tls, router) = (certificates.as_mut().map(Certificates::acceptor), router.clone());
        tokio::spawn(async move {
            let attend = async {
                let io = timeout(HEAD_TIMEOUT, set_up(stream, tls)).await.context("no handshake")??;
                converse(io, place, router).await
            };
            if let Err(error) = attend.await {
                tracing::debug!("an HTTP connection from {remote} ended: {error:#}");
            }
        });
    }
}

async fn set_up(mut stream: TcpStream, tls: Option<TlsAcceptor>) -> Result<Box<dyn Io>> {
    stream.set_nodelay(true)?;
    // A laptop that is closed in mid-request must not keep its place.
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    let Some(tls) = tls else { return Ok(Box::new(stream)) };
    let mut first = [0];
    if stream.peek(&mut first).await? == 1 && first != [TLS_HANDSHAKE] {
        crate::bootstrap::port::request_line(&mut stream).await?;
        let head = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close";
        stream
            .write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{NOT_PLAIN}", NOT_PLAIN.len()).as_bytes())
            .await?;
        bail!("it is not TLS");
    }
    Ok(Box::new(tls.accept(stream).await?))
}

async fn converse(io: Box<dyn Io>, place: Place, router: Router) -> Result<()> {
    let (routes, own) = (TowerToHyperService::new(router), place.clone());
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(own.clone());
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_header_size(MAX_HEAD);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(io), service));
    for stay in [STRANGERS_STAY, HEAD_TIMEOUT] {
        match timeout(stay, connection.as_mut()).await {
            Ok(ended) => return Ok(ended?),
            Err(_) if place.is_strangers() => connection.as_mut().graceful_shutdown(),
            Err(_) => return Ok(connection.await?),
        }
    }
    bail!("it has shown no token")
}

#[cfg(test)]
mod tests {
    use axum::Extension;
    use axum::routing::get;
    use tokio::time::Instant;

    use super::*;

    /// How long a connection lasts that sends this, and then neither sends nor reads.
    async fn seconds_held(sent: &str) -> u64 {
        let stream = async |Extension(place): Extension<Place>| {
            assert!(place.promote().is_ok());
            sleep(Duration::from_secs(3600)).await;
        };
        let router = Router::new().route("/page", get(async || vec![0u8; 1 << 20])).route("/token", get(stream));
        let ((mut near, far), began) = (tokio::io::duplex(4096), Instant::now());
        near.write_all(sent.as_bytes()).await.unwrap();
        let _ = converse(Box::new(far), Places::new().take([127, 0, 0, 1].into()).unwrap(), router).await;
        began.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_connection_with_a_token_can_stay() {
        assert_eq!(seconds_held("").await, 10);
        assert_eq!(seconds_held("GET /page HTTP/1.1\r\nhost:").await, 10);
        assert!(seconds_held("GET /page HTTP/1.1\r\n\r\n").await <= 40);
        assert!(seconds_held("GET /token HTTP/1.1\r\n\r\n").await >= 3600);
    }

    #[test]
    fn strangers_and_holders_of_tokens_have_places_of_their_own() {
        let (places, source) = (Places::new(), IpAddr::from([127, 0, 0, 1]));
        let promoted = || places.take(source).filter(|place| place.promote().is_ok());
        let known = Vec::from_iter(std::iter::from_fn(promoted));
        let strangers = Vec::from_iter(std::iter::from_fn(|| places.take(source)));
        assert_eq!((known.len(), strangers.len()), (WITH_TOKEN, STRANGERS.0));
        assert!(places.take([127, 0, 0, 2].into()).is_some());
    }
}
