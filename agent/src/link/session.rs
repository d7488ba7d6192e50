//! The stream on which desired states come and reports go.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use muster_shared::clock::{self, Reading};
use muster_shared::names::NodeId;
use muster_shared::report::Status;
use muster_shared::wire::{Assembler, Message};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use super::channel::{Channel, Reader, Writer, next_known};
use super::join::unwanted;
use super::{Event, Reports};

const CLOCK_CHECK: Duration = Duration::from_secs(5);
/// Most changes are over sooner than this, and then cost the coordinator one status: the verdict.
const PROGRESS_DELAY: Duration = Duration::from_secs(1);

/// A handle on a session, for as long as it lasts.
#[derive(Clone)]
pub struct Session {
    pub channel: Channel,
    pub(super) flushes: mpsc::Sender<oneshot::Sender<()>>,
    pub(super) coordinators_clock: watch::Receiver<Reading>,
}

impl Session {
    /// Seconds by which this machine's clock is ahead of the coordinator's.
    pub fn clock_offset(&self) -> i64 {
        self.coordinators_clock.borrow().offset()
    }

    /// Returns once the coordinator has taken in the reports as they stand now.
    pub async fn flush(&self) -> Result<()> {
        let (done, wait) = oneshot::channel();
        let _ = self.flushes.send(done).await;
        wait.await.context("the link was lost")
    }
}

/// Where the things go that the coordinator says.
pub struct Ends<'a> {
    pub events: &'a mpsc::Sender<Event>,
    /// The way back into the session.
    pub outbox: mpsc::Sender<Message>,
    pub renew: Notify,
    pub addresses: watch::Sender<Vec<muster_shared::names::Endpoint>>,
    pub clock: watch::Sender<Reading>,
    /// See [`Message::Spread`].
    pub spread: Cell<Duration>,
}

type Awaited = RefCell<BTreeMap<u64, oneshot::Sender<()>>>;

/// Runs until the session ends, and says why it did.
pub async fn converse(
    (reader, writer): (Reader, Writer),
    node: NodeId,
    reports: watch::Receiver<Reports>,
    flushes: mpsc::Receiver<oneshot::Sender<()>>,
    answered: mpsc::Receiver<Message>,
    ends: &Ends<'_>,
) -> anyhow::Error {
    let awaited = Awaited::default();
    let listening = listen(reader, node, ends, &awaited);
    tokio::pin!(listening);
    tokio::select! {
        biased;
        Err(error) = &mut listening => error,
        never = tell_of_clock(&ends.outbox) => match never {},
        Err(error) = speak(writer, reports, flushes, answered, &awaited) => {
            // A coordinator that has stopped reading may have said why.
            match tokio::time::timeout(Duration::from_secs(1), listening).await {
                Ok(Err(said)) => said,
                Err(_) => error,
            }
        }
    }
}

async fn tell_of_clock(outbox: &mpsc::Sender<Message>) -> Infallible {
    let mut told = Reading::of(clock::now());
    loop {
        tokio::time::sleep(CLOCK_CHECK).await;
        if told.offset().unsigned_abs() > clock::JUMP {
            let now = clock::now();
            told = Reading::of(now);
            let _ = outbox.send(Message::Clock(now)).await;
        }
    }
}

async fn listen(
    mut reader: Reader,
    node: NodeId,
    Ends { events, outbox, renew, addresses, clock, spread }: &Ends<'_>,
    awaited: &Awaited,
) -> Result<Infallible> {
    let mut assembler = Assembler::default();
    while let Some(message) = next_known(&mut reader).await? {
        let event = match message {
            Message::Confirmed(number) => {
                let _ = awaited.borrow_mut().remove(&number).map(|done| done.send(()));
                None
            }
            Message::Renew => {
                renew.notify_one();
                None
            }
            Message::Addresses(all) => {
                addresses.send_replace(all);
                None
            }
            Message::Spread(milliseconds) => {
                spread.set(Duration::from_millis(milliseconds.into()));
                None
            }
            Message::RollCall(number) => {
                let _ = outbox.send(Message::Here(number)).await;
                None
            }
            Message::Clock(seconds) => {
                clock.send_replace(Reading::of(seconds));
                None
            }
            Message::Retry => Some(Event::Retry),
            Message::ExportsRefused(reason) => Some(Event::ExportsRefused(reason)),
            Message::Task((number, task)) => Some(Event::Task(number, task, outbox.clone())),
            Message::Reboot(boot_id) => Some(Event::Reboot(boot_id)),
            Message::Dismissed(_) | Message::Refused(_) => return Err(unwanted(message)),
            part => assembler.push(part)?.map(|desired| Event::Desired(node.clone(), Box::new(desired))),
        };
        if let Some(event) = event {
            events.send(event).await.ok().context("the agent is stopping")?;
        }
    }
    bail!("the coordinator ended the session")
}

async fn speak(
    mut writer: Writer,
    mut reports: watch::Receiver<Reports>,
    mut flushes: mpsc::Receiver<oneshot::Sender<()>>,
    mut answered: mpsc::Receiver<Message>,
    awaited: &Awaited,
) -> Result<Infallible> {
    let (mut sent, mut flush, mut answer, mut number) = (None::<Reports>, None, None, 0);
    // When progress that is being held back is told after all.
    let mut due = None;
    loop {
        let latest = reports.borrow_and_update().clone();
        let may_wait = flush.is_none()
            && answer.is_none()
            && sent.as_ref().is_some_and(|sent| is_only_progress(sent, &latest))
            && Instant::now() < *due.get_or_insert_with(|| Instant::now() + PROGRESS_DELAY);
        if !may_wait {
            let mut messages = news(sent.as_ref(), &latest);
            (sent, due) = (Some(latest), None);
            messages.extend(answer.take());
            if let Some(done) = flush.take() {
                number += 1;
                awaited.borrow_mut().insert(number, done);
                messages.push(Message::Confirm(number));
            }
            let frames = messages.into_iter().map(|message| message.encode()).collect::<Result<Vec<_>, _>>()?;
            writer.write_all(&frames.concat()).await?;
        }
        tokio::select! {
            changed = reports.changed() => changed?,
            Some(done) = flushes.recv() => flush = Some(done),
            Some(message) = answered.recv() => answer = Some(message),
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
    }
}

/// Whether all that is new is how far the agent has got with a state on which the coordinator awaits its verdict anyway.
fn is_only_progress(sent: &Reports, now: &Reports) -> bool {
    let Status { about, busy, resources: _, failure, paused_until, checks, vrrp, backends } = &*now.status;
    let was = &*sent.status;
    busy.is_some()
        && was != &*now.status
        && (was.about != *about || was.busy.is_some())
        && (&was.failure, &was.paused_until, &was.checks) == (failure, paused_until, checks)
        && (&was.vrrp, &was.backends) == (vrrp, backends)
        && (&sent.facts, &sent.upgrade, &sent.sample) == (&now.facts, &now.upgrade, &now.sample)
        && (&sent.exports, sent.retries) == (&now.exports, now.retries)
}

/// The status goes last, because the coordinator judges it in the light of the others.
fn news(sent: Option<&Reports>, now: &Reports) -> Vec<Message> {
    let differs = |same: fn(&Reports, &Reports) -> bool| !sent.is_some_and(|sent| same(sent, now));
    [
        differs(|a, b| a.facts == b.facts).then(|| Message::Facts(now.facts.clone())),
        differs(|a, b| a.upgrade == b.upgrade).then(|| Message::Upgrade(now.upgrade.clone())),
        differs(|a, b| a.sample == b.sample).then(|| Message::Sample(now.sample.clone())),
        now.exports
            .as_ref()
            .filter(|_| differs(|a, b| a.exports == b.exports))
            .map(|set| Message::Exports(set.to_vec())),
        differs(|a, b| a.retries == b.retries && a.status == b.status).then(|| Message::Status((*now.status).clone())),
    ]
    .into_iter()
    .flatten()
    .collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use muster_shared::blob::Hash;
    use muster_shared::desired::Generation;
    use muster_shared::report::Received;

    use super::*;

    #[test]
    fn everything_is_said_once_and_then_only_what_changed_or_was_asked_for() {
        let kinds =
            |sent: Option<&Reports>, now: &Reports| news(sent, now).iter().map(Message::kind).collect::<Vec<_>>();
        let first = Reports::default();
        assert_eq!(kinds(None, &first), [30, 33, 31, 32]);
        assert!(kinds(Some(&first), &first).is_empty());
        assert_eq!(kinds(Some(&first), &Reports { retries: 1, ..first.clone() }), [32]);
        let exporting = Reports { exports: Some(Arc::default()), ..first.clone() };
        assert_eq!(kinds(None, &exporting), [30, 33, 31, 34, 32]);
        assert_eq!(kinds(Some(&first), &exporting), [34]);
    }

    #[test]
    fn progress_may_wait_but_no_verdict_no_end_of_one_and_no_trouble() {
        let status = |counter, busy: Option<&str>| Status {
            about: Some(Received { generation: Generation { epoch: 1, counter }, digest: Hash([0; 32]) }),
            busy: busy.map(str::to_owned),
            ..Status::default()
        };
        let waits = |was: Status, is: Status| {
            let [sent, now] = [was, is].map(|status| Reports { status: Arc::new(status), ..Reports::default() });
            is_only_progress(&sent, &now)
        };
        assert!(waits(status(1, None), status(2, Some("comparing"))));
        assert!(waits(status(2, Some("comparing")), status(2, Some("confirming"))));
        assert!(!waits(status(2, Some("confirming")), status(2, None)));
        assert!(!waits(status(2, None), status(2, Some("repairing"))));
        assert!(!waits(status(1, None), Status { failure: Some("disk full".into()), ..status(2, Some("comparing")) }));
    }
}
