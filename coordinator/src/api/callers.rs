//! Connections to the API, each with what is known of its other end.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::connect_info::Connected;
use axum::http::StatusCode;
use axum::serve::{IncomingStream, Listener};
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use super::Failure;

/// After a failed `accept`, which most likely means that no descriptor is left.
pub(super) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Who is at the other end of a Unix socket, as that machine's kernel says.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub is_root: bool,
}

impl User {
    fn of(stream: &UnixStream) -> std::io::Result<Self> {
        let uid = Uid::from_raw(stream.peer_cred()?.uid());
        let known = nix::unistd::User::from_uid(uid).ok().flatten();
        Ok(Self { name: known.map_or_else(|| format!("uid {uid}"), |user| user.name), is_root: uid.is_root() })
    }
}

/// It belongs to the connection, so that nothing in a request can make one pass for the other.
#[derive(Debug, Clone)]
pub enum Peer {
    /// May do anything.
    Socket(User),
    /// May do what the token of each request allows.
    Http {
        /// The coordinator whose port it came to, if that is not the leader.
        relayed_by: Option<Arc<str>>,
    },
}

pub struct Incoming {
    pub io: Box<dyn Io>,
    pub peer: Peer,
}

/// Passes on each connection to the admin socket.
pub async fn accept(listener: UnixListener, hand_over: impl Fn(Incoming)) {
    loop {
        match UnixListener::accept(&listener).await.and_then(|(stream, _)| Ok((User::of(&stream)?, stream))) {
            Ok((user, stream)) => hand_over(Incoming { io: Box::new(stream), peer: Peer::Socket(user) }),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// The connections that have come to this coordinator, or to another.
pub struct Callers(pub mpsc::UnboundedReceiver<Incoming>);

impl Listener for Callers {
    type Io = Box<dyn Io>;
    type Addr = Peer;

    async fn accept(&mut self) -> (Self::Io, Peer) {
        match self.0.recv().await {
            Some(Incoming { io, peer }) => (io, peer),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> std::io::Result<Peer> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

impl Connected<IncomingStream<'_, Callers>> for Peer {
    fn connect_info(stream: IncomingStream<'_, Callers>) -> Self {
        stream.remote_addr().clone()
    }
}

/// Answers the first request with this reason, and hangs up, so that the next one has a new chance.
pub async fn turn_away(incoming: Incoming, why: String) {
    let refuse = move |body: Body| Failure(StatusCode::SERVICE_UNAVAILABLE, why).instead_of(body);
    let service = hyper_util::service::TowerToHyperService::new(Router::<()>::new().fallback(refuse));
    let io = hyper_util::rt::TokioIo::new(incoming.io);
    let serving = hyper::server::conn::http1::Builder::new().serve_connection(io, service);
    let _ = tokio::time::timeout(Duration::from_secs(10), serving).await;
}
