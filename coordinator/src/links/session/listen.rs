//! Passes a node's reports to the engine, no faster than the node is allowed.

use anyhow::Result;
use muster_shared::names::NodeId;
use muster_shared::transport::Reader;
use muster_shared::wire::{self, Message};
use tokio::io::AsyncReadExt;

use super::Session;
use crate::engine::{Engine, Report};
use crate::links::{BYTES_PER_EFFORT, EVENT, STORED, lock};
use crate::world::{Now, World};

pub(super) async fn listen(session: &Session<'_>, receive: Reader) -> Result<()> {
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
