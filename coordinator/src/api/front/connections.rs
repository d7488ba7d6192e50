//! Takes connections, and bounds how many anybody can hold, and for how long.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use axum::http::{HeaderValue, Request, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use muster_shared::blob::Hash;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::tls::Certificates;
use crate::api::Failure;
use crate::api::callers::{ACCEPT_PAUSE, Io};
use crate::links::slots::{Slot, Slots};

/// Connections that have shown no token: from one source, and from all.
const STRANGERS: (usize, usize) = (64, 256);
/// Those that have: one token, and any. A revoked token still gets this far, and must not shut the others out.
const WITH_TOKEN: (usize, usize) = (256, 1024);
/// For the TLS handshake, and for the head of each request. So it also ends a connection that is idle.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection ends with its first answer after this, so requests without a token cannot keep a place that one won.
const REUSE: Duration = Duration::from_secs(20);
/// A connection without a token is cut after this, whatever it is doing.
const STRANGERS_STAY: Duration = Duration::from_secs(40);
/// For a caller that takes none of its answer, or that is gone without a word.
const SILENCE: Duration = Duration::from_secs(120);
const MAX_HEAD: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 22;
const NOT_PLAIN: &str = r#"{"error":"this port speaks TLS; use https://"}"#;

enum Held {
    Stranger { _slot: Slot },
    Known { _permits: [OwnedSemaphorePermit; 2] },
}

/// A connection's share of the limits.
#[derive(Clone)]
pub struct Place {
    held: Arc<Mutex<Held>>,
    places: Arc<Places>,
}

impl Place {
    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_strangers(&self) -> bool {
        matches!(*self.held(), Held::Stranger { .. })
    }

    /// The connection has shown a token of this fleet. If that is revoked, the leader's refusal closes it.
    pub fn promote(&self, token: Hash) -> Result<(), Failure> {
        let take = |from: Arc<Semaphore>, most: usize, whose: &str| {
            let full = format!("{most} connections are open with {whose}, which is the most");
            from.try_acquire_owned().map_err(|_| Failure(StatusCode::SERVICE_UNAVAILABLE, full))
        };
        if self.is_strangers() {
            let own = take(self.places.of(token), WITH_TOKEN.0, "this token")?;
            *self.held() = Held::Known { _permits: [own, take(self.places.known.clone(), WITH_TOKEN.1, "tokens")?] };
        }
        Ok(())
    }
}

struct Places {
    strangers: Slots,
    known: Arc<Semaphore>,
    /// Only tokens that this fleet has made get here, so a stranger cannot make it grow.
    by_token: Mutex<BTreeMap<Hash, Arc<Semaphore>>>,
}

impl Places {
    fn new() -> Arc<Self> {
        let (strangers, known) = (Slots::new(STRANGERS.0, STRANGERS.1), Arc::new(Semaphore::new(WITH_TOKEN.1)));
        Arc::new(Self { strangers, known, by_token: Mutex::default() })
    }

    fn take(self: &Arc<Self>, source: IpAddr) -> Option<Place> {
        self.strangers.forget_idle_sources();
        let held = Held::Stranger { _slot: self.strangers.try_take(source)? };
        Some(Place { held: Arc::new(Mutex::new(held)), places: self.clone() })
    }

    fn of(&self, token: Hash) -> Arc<Semaphore> {
        let mut by_token = self.by_token.lock().unwrap_or_else(PoisonError::into_inner);
        by_token.entry(token).or_insert_with(|| Arc::new(Semaphore::new(WITH_TOKEN.0))).clone()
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
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(SILENCE / 2).with_interval(SILENCE / 8))?;
    setsockopt(&stream, sockopt::TcpUserTimeout, &(SILENCE.as_millis() as u32))?;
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
    let (routes, own, began) = (TowerToHyperService::new(router), place.clone(), Instant::now());
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(own.clone());
        let answering = routes.call(request);
        async move {
            let mut response = answering.await?;
            if began.elapsed() > REUSE {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_header_size(MAX_HEAD);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(io), service));
    match timeout(STRANGERS_STAY, connection.as_mut()).await {
        Ok(ended) => Ok(ended?),
        Err(_) if place.is_strangers() => bail!("it has shown no token"),
        Err(_) => Ok(connection.await?),
    }
}

#[cfg(test)]
mod tests {
    use axum::Extension;
    use axum::routing::get;

    use super::*;

    const SOURCE: [u8; 4] = [127, 0, 0, 1];

    /// How long a connection lasts that sends each of these, 9 s apart, and reads nothing.
    async fn seconds_held(sent: &[&str]) -> u64 {
        async fn token(Extension(place): Extension<Place>) {
            assert!(place.promote(Hash([0; 32])).is_ok());
        }
        async fn stream(place: Extension<Place>) {
            token(place).await;
            sleep(Duration::from_secs(3600)).await;
        }
        let router = Router::new().route("/page", get(async || vec![0u8; 1 << 20]));
        let router = router.route("/token", get(token)).route("/stream", get(stream));
        let ((mut near, far), began) = (tokio::io::duplex(64 << 10), Instant::now());
        let send = async {
            for text in sent {
                let _ = near.write_all(text.as_bytes()).await;
                sleep(Duration::from_secs(9)).await;
            }
            std::future::pending::<()>().await
        };
        tokio::select! {
            _ = converse(Box::new(far), Places::new().take(SOURCE.into()).unwrap(), router) => {}
            () = send => {}
        }
        began.elapsed().as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_request_with_a_token_can_stay() {
        assert_eq!(seconds_held(&[]).await, 10);
        assert_eq!(seconds_held(&["GET /page HTTP/1.1\r\n", "host:"]).await, 10);
        assert!(seconds_held(&["GET /page HTTP/1.1\r\n\r\n"]).await <= 40);
        assert!(seconds_held(&["GET /stream HTTP/1.1\r\n\r\n"]).await >= 3600);
        let mut once_known = ["GET /other HTTP/1.1\r\n\r\n"; 100];
        once_known[0] = "GET /token HTTP/1.1\r\n\r\n";
        assert_eq!(seconds_held(&once_known).await, 27);
    }

    #[test]
    fn strangers_and_each_token_have_places_of_their_own() {
        let places = Places::new();
        let promoted = |token: u8| places.take(SOURCE.into()).filter(|place| place.promote(Hash([token; 32])).is_ok());
        let known = [1, 2, 3, 4, 5].map(|token| Vec::from_iter(std::iter::from_fn(|| promoted(token))));
        assert_eq!(known.each_ref().map(Vec::len), [256, 256, 256, 256, 0]);
        let strangers = Vec::from_iter(std::iter::from_fn(|| places.take(SOURCE.into())));
        assert_eq!(strangers.len(), STRANGERS.0);
        assert!(places.take([127, 0, 0, 2].into()).is_some());
    }
}
