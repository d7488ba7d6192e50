//! The coordinator's end of the agents' links.

mod session;
mod tasks;
mod transfer;

use std::collections::HashMap;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use muster_shared::desired::Header;
use muster_shared::identity::PublicKey;
use muster_shared::transport;
use muster_shared::wire::{self, Dismissal, Join, Joined, Message, Refusal};
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::daemon::Daemon;
use crate::engine::Admission;
use crate::plan::render::Rendered;
pub use tasks::Tasks;
use transfer::{Transfers, Want};

/// How long a peer may take to say what it wants, and how long a connection with no session is kept.
const PATIENCE: Duration = Duration::from_secs(30);

/// What the engine wants of one session. Only the latest counts, so a slow node costs no memory.
#[derive(Clone, Default)]
struct Orders {
    /// What the node may fetch follows from this.
    state: Option<Arc<Rendered>>,
    header: Option<Header>,
    retries: u64,
    /// The boot ID that the machine is to leave behind.
    reboot: Option<String>,
    end: Option<Option<Dismissal>>,
}

pub struct Links {
    endpoint: quinn::Endpoint,
    daemon: Arc<Daemon>,
    sessions: Mutex<HashMap<u64, watch::Sender<Orders>>>,
    last_session: AtomicU64,
    transfers: Transfers,
}

/// One connection. It carries one session at most.
struct Peer {
    connection: Connection,
    /// `None`: it showed no certificate, and can only join.
    key: Option<PublicKey>,
    session: u64,
    orders: watch::Sender<Orders>,
}

impl Links {
    pub fn listen(socket: UdpSocket, daemon: Arc<Daemon>) -> Result<Arc<Self>> {
        let (config, server) = (daemon.authority.endpoint_config()?, daemon.authority.server_config()?);
        let endpoint = quinn::Endpoint::new(config, Some(server), socket, Arc::new(quinn::TokioRuntime))?;
        let links = Arc::new(Self {
            endpoint,
            daemon,
            sessions: Mutex::default(),
            last_session: AtomicU64::new(0),
            transfers: Transfers::default(),
        });
        let accepting = links.clone();
        tokio::spawn(async move {
            while let Some(incoming) = accepting.endpoint.accept().await {
                tokio::spawn(accepting.clone().attend(incoming));
            }
        });
        Ok(links)
    }

    pub async fn close(&self) {
        self.endpoint.close(0u32.into(), b"the coordinator is stopping");
        let _ = timeout(Duration::from_millis(500), self.endpoint.wait_idle()).await;
    }

    pub fn assign(&self, session: u64, state: Arc<Rendered>, header: Option<Header>) {
        self.order(session, |orders| (orders.state, orders.header) = (Some(state), header));
    }

    pub fn retry(&self, session: u64) {
        self.order(session, |orders| orders.retries += 1);
    }

    pub fn reboot(&self, session: u64, boot_id: String) {
        self.order(session, |orders| orders.reboot = Some(boot_id));
    }

    pub fn end(&self, session: u64, dismissal: Option<Dismissal>) {
        self.order(session, |orders| *orders = Orders { end: Some(dismissal), ..Orders::default() });
    }

    fn order(&self, session: u64, change: impl FnOnce(&mut Orders)) {
        if let Some(orders) = self.sessions().get(&session) {
            orders.send_modify(change);
        }
    }

    fn sessions(&self) -> MutexGuard<'_, HashMap<u64, watch::Sender<Orders>>> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn attend(self: Arc<Self>, incoming: quinn::Incoming) {
        let remote = incoming.remote_address();
        let connection = match incoming.await {
            Ok(connection) => connection,
            Err(error) => return tracing::debug!("handshake with {remote} failed: {error}"),
        };
        let session = self.last_session.fetch_add(1, Ordering::Relaxed) + 1;
        let peer = Arc::new(Peer {
            key: transport::peer_key(&connection),
            connection,
            session,
            orders: watch::Sender::default(),
        });
        let mut streams = JoinSet::new();
        let mut deadline = std::pin::pin!(tokio::time::sleep(PATIENCE));
        let mut has_session = false;
        loop {
            tokio::select! {
                accepted = peer.connection.accept_bi() => match accepted {
                    Ok((send, receive)) => drop(streams.spawn(self.clone().answer(peer.clone(), send, receive))),
                    Err(_) => break,
                },
                Some(ended) = streams.join_next() => {
                    if let Ok(Err(error)) = ended {
                        tracing::debug!("a stream from {remote} ended: {error:#}");
                    }
                }
                () = &mut deadline, if !has_session => {
                    has_session = self.sessions().contains_key(&session);
                    if !has_session {
                        peer.connection.close(0u32.into(), b"no session was begun");
                    }
                }
            }
        }
        // The session has yet to tell the engine that it is over.
        streams.detach_all();
    }

    async fn answer(self: Arc<Self>, peer: Arc<Peer>, send: SendStream, mut receive: RecvStream) -> Result<()> {
        let first = timeout(PATIENCE, async {
            wire::read_hello(&mut receive).await?;
            wire::read(&mut receive, wire::MAX_FIRST_FRAME).await
        });
        let first = first.await??.context("the stream was empty")?;
        let refusal = |reason: &str| Message::Refused(Refusal { reason: reason.to_owned(), permanent: false });
        let answer = match (first, peer.key) {
            (Message::Join(join), _) => self.join(&peer, join).await?,
            (_, None) => refusal("a peer without a certificate can only join"),
            (Message::Greeting(greeting), Some(key)) => {
                return session::run(&self, &peer, key, greeting, send, receive).await;
            }
            (Message::Confirm(number), _) => Message::Confirmed(number),
            (other, _) => match Want::of(&other) {
                Some(want) => match self.transfers.open(&self.daemon, &peer, want).await {
                    Ok(transfer) => return transfer.send(send).await,
                    Err(error) => refusal(&format!("{error:#}")),
                },
                None => refusal("this coordinator does not know that request"),
            },
        };
        conclude(send, &answer).await
    }

    async fn join(&self, peer: &Peer, Join { key, proof, secret, hostname }: Join) -> Result<Message> {
        if !key.is_proved_by(&transport::binding(&peer.connection)?, &proof) {
            bail!("the peer does not hold the key that it named");
        }
        Ok(match self.daemon.engine.change(move |engine, now| engine.join(key, secret, &hostname, now)).await? {
            Admission::Admitted(node) => {
                Message::Joined(Joined { certificate: self.daemon.authority.certify(&node, key)?, node })
            }
            Admission::Refused(refusal) => Message::Refused(refusal),
            Admission::Dismissed(dismissal) => Message::Dismissed(dismissal),
        })
    }
}

/// Answers with a single frame.
async fn conclude(mut send: SendStream, answer: &Message) -> Result<()> {
    wire::open(&mut send, answer).await?;
    Ok(send.finish()?)
}
