//! A node's session: reports come in, and desired states go out.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use muster_shared::blob::Hash;
use muster_shared::desired::{Generation, Header};
use muster_shared::identity::PublicKey;
use muster_shared::names::NodeId;
use muster_shared::transport::{Ending, MOVING, Pending, Reader, Transport, Writer};
use muster_shared::wire::{self, Greeting, Message, Welcome};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::turns::Turn;
use super::{BYTES_PER_EFFORT, Caller, EVENT, Links, Orders, Peer, STORED, conclude, lock};
use crate::engine::{Admission, Engine, Report};
use crate::plan::render::Rendered;
use crate::world::{Now, World};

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
    let (node, welcome) = match Box::pin(begin(links, peer, key, *greeting)).await? {
        Ok(welcome) => (welcome.node.clone(), Box::new(Message::Welcome(*welcome))),
        Err(refusal) => return Box::pin(conclude(send, &refusal)).await,
    };
    // Boxed, because a channel sets room aside for 32.
    let (outbox, queued) = mpsc::channel(1);
    links.daemon.tasks.open(peer.session, outbox.clone());
    let session = Session { links, peer, key, node, outbox, turn: Mutex::default() };
    let ended = tokio::select! {
        ended = listen(&session, receive) => ended,
        ended = speak(&session, welcome, send, queued) => ended,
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
    mut greeting: Greeting,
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
    let (link, addresses) = ((session, remote), links.daemon.all_addresses());
    let admission = links.daemon.engine.greet(key, link, greeting, addresses).await;
    let welcome = match admission.map(Admission::into_result) {
        Ok(Ok(welcome)) => welcome,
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

async fn listen(session: &Session<'_>, receive: Reader) -> Result<()> {
    // Its limit serves as a meter.
    let mut receive = receive.take(u64::MAX);
    loop {
        let heard = match wire::read(&mut receive, wire::MAX_FRAME).await? {
            Some(message) => Box::pin(hear(session, message, u64::MAX - receive.limit())),
            None => return Ok(()),
        };
        receive.set_limit(u64::MAX);
        heard.await?;
    }
}

async fn hear(
    &Session { links, peer, key, ref node, ref outbox, ref turn }: &Session<'_>,
    message: Message,
    bytes: u64,
) -> Result<()> {
    let (engine, session) = (&links.daemon.engine, peer.session);
    let effort = match &message {
        Message::Facts(_) | Message::Exports(_) | Message::Renewed(_) => STORED,
        _ => 1,
    };
    links.pace(peer, key, effort + (bytes / BYTES_PER_EFFORT) as u32).await?;
    let report = match message {
        Message::Facts(facts) => Report::Facts(facts),
        Message::Sample(sample) => Report::Sample(sample),
        Message::Status(status) => {
            let judged = status.about.filter(|_| status.busy.is_none()).map(|about| about.generation);
            lock(turn).take_if(|(sent, _)| judged >= Some(*sent));
            Report::Status(status)
        }
        Message::Upgrade(upgrade) => Report::Upgrade(upgrade),
        Message::Exports(records) => {
            let checked = muster_shared::exports::check_set(&records);
            if let Err(why) = &checked {
                outbox.send(Message::ExportsRefused(why.clone()).into()).await?;
            }
            Report::Exports(checked.map(|()| records))
        }
        Message::Confirm(number) => {
            // Every earlier report has been stored by now.
            return Ok(outbox.send(Message::Confirmed(number).into()).await?);
        }
        Message::TaskDone((number, result)) => {
            links.daemon.tasks.answer(session, number, result);
            return Ok(());
        }
        other => match Report::of_identity(&other) {
            Some(report) => report,
            // From a newer agent.
            None => return Ok(()),
        },
    };
    let (node, report) = (node.clone(), report.tamed());
    // Waiting keeps each node to one place in the engine's queue, however fast it talks.
    if matches!(report, Report::Sample(_)) {
        let remote = peer.line.remote();
        let note = move |engine: &mut Engine, now| {
            engine.follow_link(&node, session, remote);
            engine.report(&node, session, report, now);
        };
        engine.note(note).await?;
    } else {
        let effort = engine.observe(move |engine, now| take_in(engine, &node, session, report, now)).await?;
        links.pace(peer, key, effort).await?;
    }
    Ok(())
}

/// Gives the effort of what a report turned out to store.
fn take_in(engine: &mut Engine, node: &NodeId, session: u64, report: Report, now: Now) -> u32 {
    let stored = |world: &World| {
        let last_event = world.events.last_key_value().map_or(0, |(id, _)| *id);
        (last_event, world.nodes.get(node).map(|node| node.virtual_addresses.clone()))
    };
    let before = stored(&engine.world);
    engine.report(node, session, report, now);
    let after = stored(&engine.world);
    if after == before { 0 } else { STORED + EVENT * after.0.saturating_sub(before.0) as u32 }
}

/// What a session has passed on of its [`Orders`].
#[derive(Default)]
struct Told {
    /// The generation and the revision of the last state that was sent.
    sent: Option<(Generation, u64)>,
    /// The state that the node has.
    state: Option<Arc<Rendered>>,
    retries: u64,
    reboot: Option<String>,
}

enum Next {
    Orders,
    Turn,
    End,
}

async fn speak(
    session: &Session<'_>,
    welcome: Box<Message>,
    mut send: Writer,
    mut queued: mpsc::Receiver<Box<Message>>,
) -> Result<()> {
    send.prefer();
    Box::pin(wire::open(&mut send, &welcome)).await?;
    drop(welcome);
    let mut orders = session.peer.orders.subscribe();
    orders.mark_changed();
    let (mut told, mut queueing) = (Told::default(), None::<Pending<'_, Turn>>);
    loop {
        let turn = tokio::select! {
            changed = orders.changed() => changed.map(|()| None)?,
            Some(turn) = async { Some(queueing.as_mut()?.await) } => {
                queueing = None;
                Some(turn)
            }
            Some(message) = queued.recv() => {
                Box::pin(wire::write(&mut send, &message)).await?;
                continue;
            }
        };
        let obeying = Box::pin(obey(session, orders.borrow_and_update().clone(), &mut told, turn, &mut send));
        match obeying.await? {
            Next::Orders => {}
            Next::Turn => {
                let nodes = session.links.sessions().len();
                queueing.get_or_insert_with(|| Box::pin(session.links.turns.take(nodes)));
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
        let is_unsent = |header: &Header| told.sent.is_none_or(|(generation, _)| generation != header.generation);
        if let Some(header) = orders.header.filter(is_unsent) {
            // Only a new revision is put on trial. What follows here waits with it, and so keeps its order.
            if told.sent.is_none_or(|(_, revision)| revision != header.revision) {
                let has_turn = turn.is_some();
                *lock(&session.turn) = turn.map(|turn| (header.generation, turn));
                if !has_turn {
                    return Ok(Next::Turn);
                }
            }
            told.sent = Some((header.generation, header.revision));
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
