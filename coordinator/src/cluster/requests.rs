//! Answers another coordinator.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use muster_shared::transport::{MAX_STREAMS, Reader, Writer};
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::protocol::{self, Answer, Request};
use super::{Cluster, Desk, lock, relayed};
use crate::api::callers::{Incoming, Peer};

/// Streams that the other may have open for commands and blobs. The limit grows by all that each of its lines may open.
const STREAMS: usize = 1024;
const STREAMS_OF_A_LINE: usize = 1 + MAX_STREAMS as usize;

/// A link that another coordinator has made.
struct Guest {
    link: Connection,
    name: Arc<str>,
    /// By the index of their own stream.
    lines: Mutex<HashMap<u64, mpsc::Sender<(Writer, Reader)>>>,
    limit: Mutex<usize>,
}

impl Guest {
    /// After each new line. A guest that has used up its streams can open none to ask for more.
    fn make_room(&self) {
        let (needed, mut limit) = (STREAMS + STREAMS_OF_A_LINE * lock(&self.lines).len(), lock(&self.limit));
        if *limit < needed {
            // quinn announces no step of less than an eighth.
            *limit = needed + needed / 4;
            self.link.set_max_concurrent_bi_streams((*limit as u32).into());
        }
    }
}

impl Cluster {
    /// For a connection that claims to be a coordinator's.
    pub async fn admit(self: Arc<Self>, link: Connection) {
        match self.peers.admit(&link).await {
            Ok(name) => drop(tokio::spawn(self.host(Arc::new(Guest {
                link,
                name: name.into(),
                lines: Mutex::default(),
                limit: Mutex::new(0),
            })))),
            Err(_) => link.close(0u32.into(), b"that is no coordinator of this fleet"),
        }
    }

    async fn host(self: Arc<Self>, guest: Arc<Guest>) {
        guest.make_room();
        while let Ok((send, receive)) = guest.link.accept_bi().await {
            let (cluster, guest) = (self.clone(), guest.clone());
            tokio::spawn(async move {
                if let Err(error) = cluster.answer(&guest, send, receive).await {
                    tracing::debug!("a stream from {} ended: {error:#}", guest.name);
                }
            });
        }
    }

    async fn answer(&self, guest: &Guest, mut send: SendStream, mut receive: RecvStream) -> Result<()> {
        let request =
            protocol::read(&mut receive).await.context("it does not know that request; is it an older build?");
        match decide(&mut send, request, false).await? {
            Request::Line(caller) => {
                let (index, (streams, accepted)) = (send.id().index(), mpsc::channel(relayed::QUEUE));
                let desk = decide(&mut send, self.own_desk().await, false).await?;
                lock(&guest.lines).insert(index, streams);
                guest.make_room();
                let ended =
                    relayed::carry(desk, (caller, guest.name.clone()), accepted, &guest.link, (send, receive)).await;
                lock(&guest.lines).remove(&index);
                ended
            }
            Request::Stream { line } => {
                let line = lock(&guest.lines).get(&line).cloned().context("its line has ended")?;
                line.try_send((Box::new(send), Box::new(receive))).ok().context("its line takes no more")
            }
            Request::Commands(user) => self.hand_to_api(Peer::Socket(user), send, receive).await,
            Request::Http => self.hand_to_api(Peer::Http { relayed_by: Some(guest.name.clone()) }, send, receive).await,
            Request::Inventory => {
                decide(&mut send, self.own_desk().await, true).await?;
                let mut inventory = self.inventory.subscribe();
                loop {
                    let latest = inventory.borrow_and_update().clone();
                    protocol::write(&mut send, &*latest).await?;
                    tokio::select! {
                        changed = inventory.changed() => changed?,
                        _ = send.stopped() => return Ok(()),
                    }
                }
            }
            Request::Hold(blobs) => {
                let held = self.hold(blobs).await;
                decide(&mut send, held, true).await
            }
            Request::Blob(blob) => {
                let file = tokio::fs::File::open(self.blobs.path(blob.hash)).await.context("it does not have the file");
                let file = decide(&mut send, file, true).await?;
                tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(256 << 10, file), &mut send).await?;
                Ok(())
            }
        }
    }

    async fn hand_to_api(&self, peer: Peer, mut send: SendStream, receive: RecvStream) -> Result<()> {
        let desk = decide(&mut send, self.own_desk().await, true).await?;
        let incoming = Incoming { io: Box::new(tokio::io::join(receive, send)), peer };
        desk.commands.send(incoming).ok().context("the term is over")
    }

    /// The others may hear of an election before the winner has read the store.
    async fn own_desk(&self) -> Result<Desk> {
        let mut desk = self.desk.subscribe();
        let opened = timeout(Duration::from_secs(1), desk.wait_for(Option::is_some)).await;
        opened.ok().and_then(|desk| desk.ok()?.clone()).context("it is still reading the store, or fetching files")
    }
}

/// Tells the other of a failure, and of success if that `is_final`.
async fn decide<T>(send: &mut SendStream, result: Result<T>, is_final: bool) -> Result<T> {
    match &result {
        Ok(_) if is_final => protocol::write(send, &Answer::Granted).await?,
        Ok(_) => {}
        Err(error) => protocol::write(send, &Answer::Refused(format!("{error:#}"))).await?,
    }
    result
}
