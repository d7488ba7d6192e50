//! A connection to the coordinator, and how one is made. Nothing else in the agent knows what carries it.

mod attempt;
mod dialer;
mod port;
mod rival;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use muster_shared::names::Endpoint;
use muster_shared::text::one_line;
use muster_shared::transport::{Condition, Connection, Ending, Pulse, Transport};
pub use muster_shared::transport::{Reader, Writer};
use muster_shared::wire::{self, MAX_FRAME, Message};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub use self::attempt::{Shortfall, Stage, try_address};
pub use self::dialer::Dialer;
use self::dialer::TCP_FIRST;
pub use self::rival::Moving;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("the coordinator does not accept this node's certificate")]
pub struct CertificateRejected;

#[derive(Clone)]
pub struct Channel {
    connection: Connection,
    pub address: Endpoint,
    /// How much it counts against QUIC, for the [`Dialer`] that made it.
    setbacks: Arc<AtomicU32>,
}

impl Channel {
    fn new(connection: Connection, address: Endpoint) -> Self {
        Self { connection, address, setbacks: Arc::default() }
    }

    /// Opens a stream, and gives the first frame of the answer, however long that takes.
    pub async fn open(&self, first: &Message) -> Result<(Message, Reader, Writer)> {
        let opened = async {
            let (mut writer, mut reader) = self.connection.open().await?;
            wire::open(&mut writer, first).await?;
            wire::read_hello(&mut reader).await?;
            let answer = next_known(&mut reader).await?.context("the coordinator gave no answer")?;
            Ok((answer, reader, writer))
        };
        opened.await.map_err(|error| self.explain(error))
    }

    /// Like [`Self::open`], for a frame that is answered at once.
    pub async fn ask(&self, first: &Message) -> Result<(Message, Reader, Writer)> {
        let breakdown = async {
            let mut pulse = Pulse::default();
            while pulse.beat(self.connection.counts()) == Condition::Sound || self.transport() == Transport::Tcp {
                sleep(Pulse::INTERVAL).await;
            }
        };
        tokio::select! {
            answer = timeout(ANSWER_TIMEOUT, self.open(first)) => answer.context("the coordinator does not answer")?,
            () = breakdown => {
                self.setbacks.store(TCP_FIRST, Ordering::Relaxed);
                bail!("no answer over UDP after the handshake")
            }
        }
    }

    /// Puts the end of the connection, if it has ended, in place of the error that followed from it.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let ending = self.connection.ending();
        if ending == Some(Ending::Closed(Ending::Choked.to_string())) {
            self.setbacks.fetch_max(1, Ordering::Relaxed);
        }
        ending.map_or(error, describe)
    }

    /// Whether it ended as all links do when a coordinator stops, restarts or loses its lead. A NAT resets TCP too.
    pub fn has_lost_its_coordinator(&self) -> bool {
        match self.connection.ending() {
            Some(Ending::Closed(reason)) => reason != Ending::Choked.to_string(),
            Some(Ending::Reset) => self.transport() == Transport::Quic,
            _ => false,
        }
    }

    pub fn binding(&self) -> Result<[u8; 32]> {
        Ok(self.connection.binding()?)
    }

    pub fn transport(&self) -> Transport {
        self.connection.transport()
    }

    pub fn close(&self, reason: &[u8]) {
        self.connection.close(reason);
    }

    pub fn is_closed(&self) -> bool {
        self.connection.ending().is_some()
    }
}

impl std::fmt::Display for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} over {}", self.address, self.transport())
    }
}

/// The next frame that this build knows.
pub async fn next_known(reader: &mut Reader) -> Result<Option<Message>> {
    loop {
        match wire::read(reader, MAX_FRAME).await? {
            Some(Message::Unknown(_)) => {}
            message => return Ok(message),
        }
    }
}

fn describe(ending: Ending) -> anyhow::Error {
    match ending {
        Ending::Rejected => CertificateRejected.into(),
        Ending::Failed(why) if why.contains("UnknownIssuer") => {
            anyhow!("it is not this fleet's coordinator: its certificate is from another CA")
        }
        Ending::Closed(reason) => anyhow!("the coordinator closed the link: {}", one_line(&reason)),
        Ending::Silent => anyhow!("the coordinator fell silent"),
        Ending::Reset => anyhow!("the coordinator has restarted, or had given this link up"),
        other => anyhow!(one_line(&other.to_string())),
    }
}

pub async fn first_success<T: 'static>(mut attempts: JoinSet<Result<T>>) -> Result<T> {
    let mut causes = BTreeSet::new();
    while let Some(attempt) = attempts.join_next().await {
        match attempt? {
            Err(error) if !error.is::<CertificateRejected>() => causes.insert(format!("{error:#}")),
            settled => return settled,
        };
    }
    bail!(Vec::from_iter(causes).join("; "))
}
