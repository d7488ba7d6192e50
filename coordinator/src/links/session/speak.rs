//! Passes the engine's orders to a node, and a new revision only in its turn.

use std::sync::Arc;

use anyhow::Result;
use muster_shared::desired::{Generation, Resource};
use muster_shared::transport::Writer;
use muster_shared::wire::{self, Message};
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};

use super::Session;
use crate::links::turns::{Queue, Turn};
use crate::links::{Orders, lock};
use crate::plan::render::Rendered;

/// What a session has passed on of its [`Orders`].
#[derive(Default)]
struct Told {
    /// Of the last state that was sent.
    generation: Option<Generation>,
    /// Of that state, or else of the one that the node had stored when it called.
    revision: Option<u64>,
    /// The state that the node has.
    state: Option<Arc<Rendered>>,
    retries: u64,
    reboot: Option<String>,
}

enum Next {
    Orders,
    Turn(Queue),
    End,
}

pub(super) async fn speak(
    session: &Session<'_>,
    welcome: Box<Message>,
    stored_revision: Option<u64>,
    mut send: Writer,
    mut queued: mpsc::Receiver<Box<Message>>,
) -> Result<()> {
    send.prefer();
    Box::pin(wire::open(&mut send, &welcome)).await?;
    drop(welcome);
    let mut orders = session.peer.orders.subscribe();
    orders.mark_changed();
    let mut told = Told { revision: stored_revision, ..Told::default() };
    let mut queueing = None::<oneshot::Receiver<Turn>>;
    loop {
        let turn = tokio::select! {
            changed = orders.changed() => changed.map(|()| None)?,
            Some(turn) = async { Some(queueing.as_mut()?.await) } => {
                queueing = None;
                Some(turn?)
            }
            Some(message) = queued.recv() => {
                Box::pin(wire::write(&mut send, &message)).await?;
                continue;
            }
        };
        let obeying = Box::pin(obey(session, orders.borrow_and_update().clone(), &mut told, turn, &mut send));
        match obeying.await? {
            Next::Orders => {}
            Next::Turn(queue) => {
                let nodes = session.links.sessions().len();
                queueing.get_or_insert_with(|| session.links.turns.ask(queue, nodes));
            }
            Next::End => return Ok(()),
        }
    }
}

/// Sends what is new in `orders`, and says what to wait for.
async fn obey(
    session: &Session<'_>,
    orders: Orders,
    told: &mut Told,
    turn: Option<Turn>,
    send: &mut Writer,
) -> Result<Next> {
    let Session { links, peer, .. } = session;
    if let Some(dismissal) = orders.end {
        if let Some(dismissal) = dismissal {
            wire::write(send, &Message::Dismissed(dismissal)).await?;
            // The agent hangs up when it has read it. If it never does, it is told again when it calls.
            peer.line.closed().await;
        }
        return Ok(Next::End);
    }
    let mut notices = Vec::new();
    peer.orders.send_if_modified(|orders| {
        notices.append(&mut orders.notices);
        false
    });
    for notice in notices {
        wire::write(send, &notice).await?;
    }
    if let Some(state) = orders.state {
        if let Some(header) = orders.header.filter(|header| told.generation != Some(header.generation)) {
            // Only a new revision is put on trial. What follows here waits with it, and so keeps its order.
            if told.revision != Some(header.revision) {
                let has_turn = turn.is_some();
                *lock(&session.turn) = turn.map(|turn| (header.generation, turn));
                if !has_turn {
                    let is_peer = state.resources.iter().any(|resource| matches!(resource, Resource::Keepalived(_)));
                    return Ok(Next::Turn(if is_peer { Queue::VipPeers } else { Queue::Others }));
                }
            }
            (told.generation, told.revision) = (Some(header.generation), Some(header.revision));
            let frames = links.delivery.frames(header, &state, told.state.as_deref(), &links.daemon.blobs)?;
            send.write_all(&frames).await?;
        }
        told.state = Some(state);
    }
    if std::mem::replace(&mut told.retries, orders.retries) < orders.retries {
        wire::write(send, &Message::Retry).await?;
    }
    if let Some(boot_id) = orders.reboot.filter(|boot_id| told.reboot.as_ref() != Some(boot_id)) {
        wire::write(send, &Message::Reboot(boot_id.clone())).await?;
        told.reboot = Some(boot_id);
    }
    Ok(Next::Orders)
}
