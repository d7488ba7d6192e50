//! A follower's end of an agent's link. It passes each stream on to the leader, and sends stored blobs itself.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use muster_shared::transport::{MAX_STREAMS, Reader, Writer};
use muster_shared::wire::{self, Message, Refusal};
use quinn::{Connection, RecvStream, SendStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Cluster;
use super::peers::Asked;
use super::protocol::{self, Request};
use super::roster::Leader;
use super::route::Way;
use crate::links::Line;
use crate::links::transfer::{MOST_OF_ONE_NODE, Transfer, Want};

/// How long an agent may take to say what it wants, and to take in the end of an answer.
const PATIENCE: Duration = Duration::from_secs(30);

impl Cluster {
    pub async fn attend(self: Arc<Self>, line: Arc<dyn Line>) {
        let request = Request::Line(line.caller());
        let way = tokio::select! {
            way = self.way(&request) => way,
            _ = line.closed() => return,
        };
        match way {
            Ok(Way::Here(desk)) => drop(desk.lines.send(line)),
            Ok(Way::There(leader, asked)) => self.relay(&*line, &leader, asked).await,
            Err(why) => {
                let _ = timeout(Duration::from_secs(5), turn_away(&*line, why)).await;
                line.close("no coordinator leads");
            }
        }
    }

    async fn relay(self: Arc<Self>, line: &dyn Line, leader: &Leader, Asked { link, mut send, mut receive }: Asked) {
        let (index, mut streams) = (send.id().index(), JoinSet::new());
        let turns = Arc::new(Semaphore::new(MOST_OF_ONE_NODE));
        let carry = async {
            loop {
                while streams.try_join_next().is_some() {}
                if streams.len() >= MAX_STREAMS as usize {
                    tokio::select! {
                        _ = streams.join_next() => {}
                        _ = line.closed() => break,
                    }
                }
                let Some((writer, reader)) = line.accept().await else { break };
                streams.spawn(self.clone().pass_on((link.clone(), index), turns.clone(), (writer, reader)));
            }
            // The streams stay open until the leader has answered this, so that it knows why they end.
            let _ = protocol::write(&mut send, &line.closed().await).await;
            std::future::pending().await
        };
        let reason = tokio::select! {
            never = carry => never,
            reason = protocol::read::<String>(&mut receive) => reason.ok(),
            () = self.replaced(leader) => None,
        };
        line.close(reason.as_deref().unwrap_or("the leader has changed"));
    }

    async fn pass_on(
        self: Arc<Self>,
        (link, line): (Connection, u64),
        turns: Arc<Semaphore>,
        (mut writer, mut reader): (Writer, Reader),
    ) -> Result<()> {
        let (opening, first) = timeout(PATIENCE, read_opening(&mut reader)).await??;
        let (mut send, mut receive) = link.open_bi().await?;
        protocol::write(&mut send, &Request::Stream { line }).await?;
        if let Message::Fetch((hash, _)) | Message::FetchPacked((hash, _)) = first
            && let Some((want, (file, size))) =
                self.sound_copy(hash).await.and_then(|copy| Some((Want::of(&first)?, copy)))
        {
            // Asked for the blob's empty end, the leader says only whether this node may have it.
            wire::open(&mut send, &Message::Fetch((hash, size))).await?;
            wire::read_hello(&mut receive).await?;
            return match wire::read(&mut receive, wire::MAX_FRAME).await? {
                Some(Message::Sending(_)) => {
                    drop((send, receive));
                    self.transfers.send(&turns, Transfer::of_file(file, size, want)?, writer).await
                }
                Some(refusal @ Message::Refused(_)) => Ok(wire::open(&mut writer, &refusal).await?),
                _ => Ok(()),
            };
        }
        if matches!(first, Message::Greeting(_)) {
            writer.prefer();
            send.set_priority(1)?;
        }
        send.write_all(&opening).await?;
        splice((writer, reader), (send, receive)).await
    }
}

/// The hello and the first frame, as they came and as what they mean.
async fn read_opening(reader: &mut Reader) -> Result<(Vec<u8>, Message)> {
    let mut head = [0; 14];
    reader.read_exact(&mut head).await?;
    let [.., k0, k1, l0, l1, l2, l3] = head;
    let length = u32::from_be_bytes([l0, l1, l2, l3]) as usize;
    ensure!(length <= wire::MAX_FIRST_FRAME, "the first frame is too large");
    let mut body = vec![0; length];
    reader.read_exact(&mut body).await?;
    Ok(([&head[..], &body].concat(), Message::decode(u16::from_be_bytes([k0, k1]), body)?))
}

/// Returns when the leader has said all that it has to say.
async fn splice(
    (mut writer, mut reader): (Writer, Reader),
    (mut send, mut receive): (SendStream, RecvStream),
) -> Result<()> {
    let up = async {
        if tokio::io::copy(&mut reader, &mut send).await.is_ok() {
            let _ = send.finish();
        }
        std::future::pending().await
    };
    let down = async {
        while let Some(chunk) = receive.read_chunk(usize::MAX, true).await.inspect_err(|_| writer.abandon())? {
            writer.write_all(&chunk.bytes).await?;
        }
        anyhow::Ok(writer.shutdown().await?)
    };
    let ended = tokio::select! {
        never = up => never,
        ended = down => ended,
    };
    if ended.is_err() {
        // If the whole line has ended, the leader should hear that first. This task then ends with it.
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    ended
}

/// Any answer shows a node on trial that its network works, so it undoes nothing.
async fn turn_away(line: &dyn Line, reason: String) -> Result<()> {
    if let Some((mut writer, _reader)) = line.accept().await {
        wire::open(&mut writer, &Message::Refused(Refusal { reason, permanent: false })).await?;
        writer.shutdown().await?;
        line.closed().await;
    }
    Ok(())
}
