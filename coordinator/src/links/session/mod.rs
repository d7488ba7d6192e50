//! A node's session, from its greeting to its end. Reports come in, and desired states go out.

mod listen;
mod speak;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use muster_shared::blob::Hash;
use muster_shared::desired::Generation;
use muster_shared::identity::PublicKey;
use muster_shared::names::NodeId;
use muster_shared::transport::{Ending, MOVING, Reader, Transport, Writer};
use muster_shared::wire::{Greeting, Message, Welcome};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use self::listen::listen;
use self::speak::speak;
use super::turns::Turn;
use super::{Caller, Links, Peer, STORED, conclude, lock};
use crate::engine::Admission;

/// How long a node whose session is moving to another link counts as online without one.
const MOVE: Duration = Duration::from_secs(10);

/// What the two directions of a session share.
struct Session<'a> {
    links: &'a Links,
    peer: &'a Peer,
    key: PublicKey,
    node: NodeId,
    outbox: mpsc::Sender<Box<Message>>,
    /// It lasts until the node's verdict on the state of this generation.
    turn: Mutex<Option<(Generation, Turn)>>,
}

/// Whatever takes only a moment is boxed, because the rest stays in memory for each node.
pub(super) async fn run(
    links: &Links,
    peer: &Peer,
    key: PublicKey,
    greeting: Box<Greeting>,
    send: Writer,
    receive: Reader,
) -> Result<()> {
    let revision = greeting.stored.as_ref().map(|stored| stored.revision);
    let (node, welcome) = match Box::pin(begin(links, peer, key, greeting)).await? {
        Ok(welcome) => (welcome.node.clone(), Box::new(Message::Welcome(*welcome))),
        Err(refusal) => return Box::pin(conclude(send, &refusal)).await,
    };
    // Boxed, because a channel sets room aside for 32.
    let (outbox, queued) = mpsc::channel(1);
    links.daemon.tasks.open(peer.session, outbox.clone());
    let session = Session { links, peer, key, node, outbox, turn: Mutex::default() };
    let ended = tokio::select! {
        ended = listen(&session, receive) => ended,
        ended = speak(&session, welcome, revision, send, queued) => ended,
        // A node that has stopped reading cannot put off its removal.
        () = async {
            until_ended(peer).await;
            Box::pin(sleep(Duration::from_secs(2))).await;
        } => Ok(()),
    };
    lock(&session.turn).take();
    Box::pin(end(links, peer, session.node, ended)).await
}

async fn until_ended(peer: &Peer) {
    let _ = peer.orders.subscribe().wait_for(|orders| orders.end.is_some()).await;
}

/// Gives the answer to a greeting.
async fn begin(
    links: &Links,
    peer: &Peer,
    key: PublicKey,
    mut greeting: Box<Greeting>,
) -> Result<Result<Box<Welcome>, Box<Message>>> {
    let session = peer.session;
    if greeting.was_refused {
        // A crowd of clones must use up neither the node's allowance nor, by waiting, its connections.
        let crowd = PublicKey::from_bytes(Hash::of(key.as_bytes()).0);
        if !links.effort.spend(crowd, 0, Instant::now()).is_zero() {
            return Ok(Err(Message::Duplicate("many machines have this identity".to_owned()).into()));
        }
        links.effort.spend(crowd, STORED, Instant::now());
    } else {
        links.pace(peer, key, STORED).await?;
    }
    if links.sessions().insert(session, peer.orders.clone()).is_some() {
        bail!("a second session on one connection");
    }
    let Caller { remote, transport, certificate, .. } = peer.line.caller();
    greeting
        .known_as
        .take_if(|place| certificate.and_then(|der| crate::pki::certified_node(&der)).as_ref() != Some(&place.node));
    let admission = links.daemon.engine.greet(key, (session, remote), *greeting).await;
    let welcome = match admission.map(Admission::into_result) {
        // Only now, because a session is told of the coordinators that come up after it has begun.
        Ok(Ok(welcome)) => Welcome { addresses: links.daemon.all_addresses(), ..welcome },
        Ok(Err(refusal)) => {
            links.sessions().remove(&session);
            return Ok(Err(refusal));
        }
        Err(stopping) => return Err(stopping.into()),
    };

    let coordinator = peer.line.coordinator();
    if transport != Transport::default() || coordinator.is_some() {
        let node = welcome.node.clone();
        let noted = links.daemon.engine.note(move |engine, _| {
            if let Some(presence) = engine.world.seen.presence.get_mut(&node).filter(|open| open.session == session) {
                (presence.transport, presence.coordinator) = (transport, coordinator);
            }
        });
        let _ = noted.await;
    }
    Ok(Ok(welcome.into()))
}

/// Tells the engine why the session is over.
async fn end(links: &Links, peer: &Peer, node: NodeId, ended: Result<()>) -> Result<()> {
    let session = peer.session;
    let ending = peer.line.ending();
    peer.line.close("the session is over");
    links.daemon.tasks.close(session);
    if peer.line.is_cut_off() {
        links.sessions().remove(&session);
        let why = ending.map_or_else(String::new, |ending| ending.to_string());
        return Ok(links.daemon.engine.wait_for_stranded(node, session, why).await?);
    }
    let is_closed_for = |why: &str| matches!(&ending, Some(Ending::Closed(reason)) if reason == why);
    // A NAT that has forgotten a TCP flow resets it, and the agent finds out only at its next keep-alive.
    if is_closed_for(MOVING) || matches!(ending, Some(Ending::Choked | Ending::Reset)) {
        // Its next session ends this one, and then nothing has happened.
        let _ = timeout(MOVE, until_ended(peer)).await;
    }
    let planned = is_closed_for("upgrading");
    let why = match (&ending, ended) {
        _ if planned => "its agent is switching binaries".to_owned(),
        _ if is_closed_for("stopping") => "its agent was stopped".to_owned(),
        (Some(Ending::Silent), _) => "its link timed out".to_owned(),
        (Some(Ending::Closed(reason)), _) => format!("its agent closed the link: {reason}"),
        (Some(ending), _) => ending.to_string(),
        (None, Err(error)) => format!("{error:#}"),
        (None, Ok(())) => "its agent ended the session".to_owned(),
    };
    links.sessions().remove(&session);
    Ok(links.daemon.engine.tell(move |engine, now| engine.disconnect(&node, session, &why, planned, now)).await?)
}
