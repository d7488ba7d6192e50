//! Connections to the API, each with the user behind it.

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::connect_info::Connected;
use axum::http::{StatusCode, header};
use axum::serve::{IncomingStream, Listener};
use futures_util::StreamExt;
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;

use super::Failure;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Who is at the other end of a Unix socket, as that machine's kernel says.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub is_root: bool,
}

impl User {
    fn of(stream: &UnixStream) -> Option<Self> {
        let uid = Uid::from_raw(stream.peer_cred().ok()?.uid());
        let known = nix::unistd::User::from_uid(uid).ok().flatten();
        Some(Self { name: known.map_or_else(|| format!("uid {uid}"), |user| user.name), is_root: uid.is_root() })
    }
}

pub struct Incoming {
    pub io: Box<dyn Io>,
    pub user: Option<User>,
}

pub enum Callers {
    Socket(UnixListener),
    /// From this coordinator's socket or another's.
    Handed(mpsc::UnboundedReceiver<Incoming>),
}

impl Callers {
    pub async fn next(&mut self) -> Incoming {
        loop {
            match self {
                Self::Socket(listener) => match UnixListener::accept(listener).await {
                    Ok((stream, _)) => return Incoming { user: User::of(&stream), io: Box::new(stream) },
                    // Out of descriptors, most likely.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
                Self::Handed(handed) => match handed.recv().await {
                    Some(incoming) => return incoming,
                    None => std::future::pending().await,
                },
            }
        }
    }
}

#[derive(Clone)]
pub struct LocalUser(pub Option<User>);

impl Listener for Callers {
    type Io = Box<dyn Io>;
    type Addr = Option<User>;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        let Incoming { io, user } = self.next().await;
        (io, user)
    }

    fn local_addr(&self) -> std::io::Result<Self::Addr> {
        Ok(None)
    }
}

impl Connected<IncomingStream<'_, Callers>> for LocalUser {
    fn connect_info(stream: IncomingStream<'_, Callers>) -> Self {
        Self(stream.remote_addr().clone())
    }
}

/// Answers the first request of each caller with this reason, and hangs up, so that the next one has a new chance.
pub async fn turn_away(callers: Callers, why: String) -> std::io::Result<()> {
    let refuse = move |body: Body| async move {
        // A caller that is still sending would not read the answer.
        let mut chunks = body.into_data_stream();
        while let Some(Ok(_)) = chunks.next().await {}
        ([(header::CONNECTION, "close")], Failure(StatusCode::SERVICE_UNAVAILABLE, why))
    };
    axum::serve(callers, Router::new().fallback(refuse)).await
}
