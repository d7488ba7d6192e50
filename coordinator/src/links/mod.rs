//! The coordinator's end of the agents' links. A [`Gate`] makes [`Line`]s, and [`Links`] serves them.

mod delivery;
mod direct;
mod gate;
mod join;
mod line;
mod port;
pub mod rate;
mod session;
pub mod slots;
mod tasks;
pub mod transfer;
mod turns;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use muster_shared::desired::Header;
use muster_shared::identity::PublicKey;
use muster_shared::text::one_line;
use muster_shared::transport::{Pending, Reader, Writer};
use muster_shared::wire::{self, Dismissal, Message, Refusal};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, watch};
use tokio::time::{timeout, timeout_at};

use crate::daemon::Daemon;
use crate::plan::render::Rendered;
pub use gate::Gate;
pub use line::{Caller, Line};
use rate::{Accounts, Rate};
pub use tasks::Tasks;
use transfer::{Transfers, Want};

/// How long a peer may take to say what it wants, and how long a connection with no session is kept.
const PATIENCE: Duration = Duration::from_secs(30);
/// Connections with one key: its session, fresh handshakes, one for each address, and those of a crashed agent.
const MOST_CONNECTIONS: u8 = 16;
/// Streams on a connection before it has a session.
const MOST_REQUESTS: u8 = 4;
/// What a node may ask of the engine. Beyond it, it is read more slowly, and nothing is lost.
const EFFORT: Rate = Rate { interval: Duration::from_millis(20), burst: 1000 };
/// The effort of what goes to the disk. Any other frame counts 1, and each 1 more for every [`BYTES_PER_EFFORT`].
const STORED: u32 = 20;
const EVENT: u32 = 5;
const BYTES_PER_EFFORT: u64 = 16 << 10;
/// An allowance for transfers, apart from reports, so that a node with many files to fetch is still heard.
const FETCHES: Rate = Rate { interval: Duration::from_millis(5), burst: 2000 };

/// What the engine wants of one session. Only the latest counts, so a slow node costs no memory.
#[derive(Clone, Default)]
struct Orders {
    /// What the node may fetch follows from this.
    state: Option<Arc<Rendered>>,
    header: Option<Header>,
    retries: u64,
    /// The boot ID that the machine is to leave behind.
    reboot: Option<String>,
    /// One of each kind at most. The session takes them out.
    notices: Vec<Message>,
    end: Option<Option<Dismissal>>,
}

pub struct Links {
    daemon: Arc<Daemon>,
    sessions: Mutex<HashMap<u64, watch::Sender<Orders>>>,
    last_session: AtomicU64,
    transfers: Transfers,
    delivery: delivery::Delivery,
    turns: turns::Turns,
    connections: Mutex<HashMap<PublicKey, u8>>,
    effort: Accounts<PublicKey>,
    fetches: Accounts<PublicKey>,
    failed_joins: Accounts<IpAddr>,
}

/// One connection. It carries one session at most.
struct Peer {
    line: Arc<dyn Line>,
    /// `None`: it showed no certificate, and can only join.
    key: Option<PublicKey>,
    session: u64,
    orders: watch::Sender<Orders>,
    transfers: Semaphore,
}

impl Links {
    pub fn new(daemon: Arc<Daemon>) -> Arc<Self> {
        Arc::new(Self {
            daemon,
            sessions: Mutex::default(),
            last_session: AtomicU64::new(0),
            transfers: Transfers::default(),
            delivery: Default::default(),
            turns: Default::default(),
            connections: Mutex::default(),
            effort: Accounts::new(EFFORT),
            fetches: Accounts::new(FETCHES),
            failed_joins: Accounts::new(join::FAILURES),
        })
    }

    /// Serves a line until it ends, on a task of its own.
    pub fn attend(self: &Arc<Self>, line: Arc<dyn Line>) {
        let (links, key) = (self.clone(), line.caller().key);
        if key.is_some_and(|key| !self.count_in(key)) {
            return line.close("this node has too many connections");
        }
        let session = self.last_session.fetch_add(1, Ordering::Relaxed) + 1;
        let transfers = Semaphore::new(transfer::MOST_OF_ONE_NODE);
        let peer = Arc::new(Peer { line, key, session, orders: watch::Sender::default(), transfers });
        tokio::spawn(async move {
            links.serve(&peer).await;
            key.into_iter().for_each(|key| links.count_out(key));
        });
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

    pub fn tell(&self, session: u64, message: Message) {
        self.order(session, |orders| {
            orders.notices.retain(|unsent| unsent.kind() != message.kind());
            orders.notices.push(message);
        });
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
        lock(&self.sessions)
    }

    fn count_in(&self, key: PublicKey) -> bool {
        let mut connections = lock(&self.connections);
        let count = connections.entry(key).or_default();
        (*count < MOST_CONNECTIONS).then(|| *count += 1).is_some()
    }

    fn count_out(&self, key: PublicKey) {
        let mut connections = lock(&self.connections);
        if let Some(count @ 2..) = connections.remove(&key) {
            connections.insert(key, count - 1);
        }
    }

    /// Waits until the holder of `key` may cause this much effort.
    async fn pace(&self, peer: &Peer, key: PublicKey, effort: u32) -> Result<()> {
        Self::hold(peer, self.effort.spend(key, effort, Instant::now())).await
    }

    async fn hold(peer: &Peer, wait: Duration) -> Result<()> {
        if !wait.is_zero()
            && let Ok(ending) = Box::pin(timeout(wait, peer.line.closed())).await
        {
            bail!(ending);
        }
        Ok(())
    }

    async fn serve(self: &Arc<Self>, peer: &Arc<Peer>) {
        let (deadline, mut requests) = (Instant::now() + PATIENCE, 0);
        loop {
            let accepted = Box::pin(timeout_at(deadline.into(), peer.line.accept())).await;
            let has_session = self.sessions().contains_key(&peer.session);
            match accepted {
                Ok(None) => return,
                Ok(Some(stream)) if has_session || requests < MOST_REQUESTS => self.take_up(peer, stream),
                Err(_) if has_session => break,
                _ => return peer.line.close("no session was begun"),
            }
            requests += u8::from(!has_session);
        }
        while let Some(stream) = peer.line.accept().await {
            self.take_up(peer, stream);
        }
    }

    fn take_up(self: &Arc<Self>, peer: &Arc<Peer>, (send, receive): (Writer, Reader)) {
        let (links, peer) = (self.clone(), peer.clone());
        tokio::spawn(async move {
            if let Err(error) = links.answer(&peer, send, receive).await {
                tracing::debug!("a stream from {} ended: {}", peer.line.remote(), one_line(&format!("{error:#}")));
            }
        });
    }

    async fn answer(&self, peer: &Peer, send: Writer, mut receive: Reader) -> Result<()> {
        // Boxed like the requests below, so that a session's task is no larger than a session needs.
        let first = Box::pin(timeout(PATIENCE, async {
            wire::read_hello(&mut receive).await?;
            wire::read(&mut receive, wire::MAX_FIRST_FRAME).await
        }));
        let first = first.await??.context("the stream was empty")?;
        let answering: Pending<'_, Result<()>> = match (first, peer.key) {
            (Message::Greeting(greeting), Some(key)) => {
                Box::pin(session::run(self, peer, key, greeting.into(), send, receive))
            }
            (request, _) => Box::pin(async move {
                // Dropped any sooner, it would tell the peer to stop sending.
                let _receive = receive;
                tokio::select! {
                    answered = self.request(peer, request, send) => answered,
                    // Nothing stays in a queue for a peer that has gone.
                    ending = peer.line.closed() => bail!(ending),
                }
            }),
        };
        answering.await
    }

    async fn request(&self, peer: &Peer, request: Message, send: Writer) -> Result<()> {
        let answer = match (request, peer.key) {
            (Message::Join(join), _) => join::answer(self, peer, join).await?,
            (_, None) => refusal("a peer without a certificate can only join"),
            (Message::Confirm(number), Some(key)) => {
                self.pace(peer, key, 1).await?;
                match self.daemon.engine.read(move |engine, _| engine.world.seen.by_key.contains_key(&key)).await? {
                    true => Message::Confirmed(number),
                    false => refusal("the coordinator does not know this node"),
                }
            }
            (other, Some(key)) => {
                let (want, pay) =
                    (Want::of(&other), |units| Self::hold(peer, self.fetches.spend(key, units, Instant::now())));
                pay(if matches!(other, Message::FetchDelta(_)) { STORED } else { 1 }).await?;
                match want {
                    Some(want) => match self.transfers.open(&self.daemon, peer, want).await {
                        Ok(transfer) => {
                            pay((transfer.first_chunk() / BYTES_PER_EFFORT) as u32).await?;
                            return self.transfers.send(&peer.transfers, transfer, send).await;
                        }
                        Err(error) => refusal(&format!("{error:#}")),
                    },
                    None => refusal("this coordinator does not know that request"),
                }
            }
        };
        conclude(send, &answer).await
    }
}

fn lock<T>(value: &Mutex<T>) -> MutexGuard<'_, T> {
    value.lock().unwrap_or_else(PoisonError::into_inner)
}

fn refusal(reason: &str) -> Message {
    Message::Refused(Refusal { reason: reason.to_owned(), permanent: false })
}

/// Answers with a single frame.
async fn conclude(mut send: Writer, answer: &Message) -> Result<()> {
    wire::open(&mut send, answer).await?;
    Ok(send.shutdown().await?)
}
