//! The link to the coordinator: joining, connecting again and again, and carrying a session.
//!
//! It meets the rest of the agent only through channels, and keeps nothing global but the ports it has used.

pub mod backoff;
pub mod channel;
pub mod join;
mod recall;
pub mod resolve;
mod session;
pub mod transfer;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use muster_shared::blob::Hash;
use muster_shared::clock::Reading;
use muster_shared::desired::{Desired, Header};
use muster_shared::exports;
use muster_shared::names::NodeId;
use muster_shared::report::{Facts, Received, Sample, Status, Upgrade};
use muster_shared::stamp::Stamp;
use muster_shared::task::Task;
use muster_shared::text::one_line;
use muster_shared::wire::{Greeting, Message, StoredState, Welcome};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep};

use self::backoff::{Backoff, up_to};
use self::channel::{CertificateRejected, Channel, Dialer, Moving};
use self::join::{Dismissed, unwanted};
use self::recall::Recall;
pub use self::session::Session;
use crate::layout::Layout;
use crate::membership::{self, Application, Departure, Identity, Rejection};
use crate::record::Record;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A candidate has little time, and must not sleep through the coordinator's return.
const LONGEST_PAUSE_ON_TRIAL: Duration = Duration::from_millis(500);
/// While a large fleet comes back, silence means a queue, and a second handshake over TCP would only lengthen it.
const QUIC_ALONE_IN_A_CROWD: u32 = 3;
/// Only a session this long makes the next attempt a quick one, so that one which is dropped at once is no hot loop.
const STEADY: Duration = Duration::from_secs(5);

/// The latest of everything that the node says about itself.
#[derive(Debug, Clone, Default)]
pub struct Reports {
    pub facts: Facts,
    pub upgrade: Upgrade,
    pub sample: Sample,
    pub status: Arc<Status>,
    /// `None` until the whole set is known.
    pub exports: Option<Arc<[exports::Record]>>,
    /// Counts the coordinator's retries, each of which is owed a status.
    pub retries: u64,
    /// See [`Greeting::holds`].
    pub holds: Option<Received>,
    /// Of the stored state.
    pub header: Option<Header>,
    /// The node that it was sent to. After a new identity, that is another one.
    pub addressee: Option<NodeId>,
}

#[derive(Debug)]
pub enum Event {
    Desired(NodeId, Box<Desired>),
    Retry,
    /// It is on disk already. The answer comes once it is complete.
    Dismissed(Departure, oneshot::Sender<()>),
    /// The reconciler cannot run, and why.
    Breakdown(String),
    /// The pause may have changed. The answer comes once it is in force.
    Reload(oneshot::Sender<()>),
    /// `muster-agent export` has stored a change.
    OwnExports,
    ExportsRefused(String),
    /// With its number, and the way back into the session that brought it.
    Task(u64, Task, mpsc::Sender<Message>),
    /// With the boot ID to leave behind.
    Reboot(String),
}

#[derive(Clone)]
pub enum LinkState {
    /// With the cause.
    Down(String),
    Up(Session),
}

impl LinkState {
    pub fn session(&self) -> Option<&Session> {
        match self {
            Self::Up(session) if !session.channel.is_closed() => Some(session),
            _ => None,
        }
    }
}

/// Waits for the link to be up.
pub async fn session(link: &mut watch::Receiver<LinkState>) -> Session {
    let found = link.wait_for(|state| state.session().is_some()).await.ok().and_then(|state| match &*state {
        LinkState::Up(session) => Some(session.clone()),
        LinkState::Down(_) => None,
    });
    match found {
        Some(session) => session,
        None => std::future::pending().await,
    }
}

pub struct Link {
    pub layout: Layout,
    pub stamp: Stamp,
    pub binary: Hash,
    pub reports: watch::Receiver<Reports>,
    pub events: mpsc::Sender<Event>,
    pub state: watch::Sender<LinkState>,
    /// Cuts a pause short: something has changed that may let the next attempt succeed.
    pub wake: Arc<Notify>,
}

enum Turn {
    Again,
    Idle,
    Rejected,
}

fn pause_after_failure(backoff: &mut Backoff, spread: Duration, on_trial: bool) -> Duration {
    backoff.pause().max(up_to(spread)).min(if on_trial { LONGEST_PAUSE_ON_TRIAL } else { LONGEST_PAUSE })
}

impl Link {
    /// Returns only if a first join is refused for good, with the reason.
    pub async fn run(self) -> String {
        let (mut dialer, mut recall) = (Dialer::default(), Recall::default());
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        loop {
            let pause = match self.turn(&mut dialer, &mut backoff, &mut recall).await {
                Ok(Turn::Again) => continue,
                Ok(Turn::Rejected) => return membership::why_idle(&self.layout),
                Ok(Turn::Idle) => {
                    self.go_down(&membership::why_idle(&self.layout));
                    LONGEST_PAUSE
                }
                Err(error) => {
                    dialer.is_adrift = true;
                    self.go_down(&format!("{error:#}"));
                    if let Some(Dismissed(dismissal)) = error.downcast_ref() {
                        match (Departure { keep_files: dismissal.keep_files, complete: false }).write(&self.layout) {
                            Ok(()) => continue,
                            // The coordinator says it again at the next attempt.
                            Err(cause) => self.go_down(&format!("{error}, but {cause}")),
                        }
                    }
                    pause_after_failure(&mut backoff, recall.spread, self.reports.borrow().upgrade.on_trial)
                }
            };
            tokio::select! {
                () = sleep(pause) => {}
                () = self.wake.notified() => sleep(FIRST_PAUSE).await,
            }
        }
    }

    fn go_down(&self, cause: &str) {
        let cause = one_line(cause);
        self.state.send_if_modified(|state| {
            let is_news = !matches!(state, LinkState::Down(known) if *known == cause);
            if is_news {
                tracing::warn!("no link: {cause}");
                *state = LinkState::Down(cause);
            }
            is_news
        });
    }

    fn hostname(&self) -> String {
        self.reports.borrow().facts.hostname.clone()
    }

    /// Does the next thing that the files on disk call for.
    async fn turn(&self, dialer: &mut Dialer, backoff: &mut Backoff, recall: &mut Recall) -> Result<Turn> {
        let layout = &self.layout;
        if let Some(departure) = Departure::read(layout)?.filter(|departure| !departure.complete) {
            self.go_down("this node was removed from its fleet, and is letting go of its files");
            let (done, wait) = oneshot::channel();
            let _ = self.events.send(Event::Dismissed(departure, done)).await;
            wait.await.context("the agent is stopping")?;
            return Ok(Turn::Again);
        }
        if let Some(application) = Application::read(layout)? {
            match join::apply(layout, dialer, application, self.hostname()).await {
                Ok(()) if Identity::read(layout)?.is_none() && Rejection::read(layout)?.is_some() => {
                    return Ok(Turn::Rejected);
                }
                Ok(()) => {}
                // A token with dead addresses must not keep a member from the addresses that it knows.
                Err(error)
                    if !error.is::<join::Unsettled>()
                        && !error.is::<Dismissed>()
                        && Identity::read(layout)?.is_some() =>
                {
                    tracing::warn!("cannot present the new token: {}", one_line(&format!("{error:#}")));
                }
                Err(error) => return Err(error),
            }
        }
        let Some(identity) = Identity::read(layout)? else { return Ok(Turn::Idle) };
        let error = match self.attend(dialer, identity.clone(), backoff, recall).await {
            Ok(error) | Err(error) => error,
        };
        if error.is::<Moving>() {
            return Ok(Turn::Again);
        }
        if error.is::<CertificateRejected>() {
            let channel = dialer.dial(&recall.addresses(&identity), identity.ca, None).await?;
            let renewed = join::renew(&channel, &identity, self.hostname()).await;
            channel.close(b"joined");
            let renewed = renewed?;
            match renewed.write(layout) {
                Ok(()) => tracing::info!("renewed this node's certificate"),
                Err(error) => tracing::warn!("the new certificate is kept only in memory: {error}"),
            }
            recall.renewal = Some((identity.certificate, renewed.certificate));
        }
        Err(error)
    }

    /// One session, from the handshake to the error that ends it.
    async fn attend(
        &self,
        dialer: &mut Dialer,
        identity: Identity,
        backoff: &mut Backoff,
        recall: &mut Recall,
    ) -> Result<anyhow::Error> {
        let key = identity.node_key()?;
        recall.lost_since.get_or_insert_with(Instant::now);
        let credentials = Some((&key, recall.certificate(&identity)));
        let channel = dialer.dial(&recall.addresses(&identity), identity.ca, credentials).await?;
        let (welcome, streams) = match channel.ask(&Message::Greeting(self.greeting(&identity, recall))).await? {
            (Message::Welcome(welcome), reader, writer) => (welcome, (reader, writer)),
            (other, ..) => {
                recall.was_refused |= matches!(other, Message::Duplicate(_));
                channel.close(b"refused");
                return Err(unwanted(other));
            }
        };
        *recall = Recall { ticket: Some(welcome.ticket), renewal: recall.renewal.take(), ..Recall::default() };
        tracing::info!("connected to {channel} as {} of fleet {}", welcome.name, welcome.fleet);
        let identity = self.remember(identity, &welcome, &channel);

        let (flushes, asked) = mpsc::channel(4);
        let (clock, coordinators_clock) = watch::channel(Reading::of(welcome.clock));
        self.state.send_replace(LinkState::Up(Session { channel: channel.clone(), flushes, coordinators_clock }));
        let began = Instant::now();
        let (outbox, queued) = mpsc::channel(1);
        let (renew, addresses, spread) = Default::default();
        let ends = session::Ends { events: &self.events, outbox, renew, addresses, clock, spread };
        let error = tokio::select! {
            error = session::converse(streams, welcome.node, self.reports.clone(), asked, queued, &ends) => error,
            never = self.renew_when_asked(&channel, identity, &ends) => match never {},
            // Each task that is running holds a way back.
            moving = dialer.find_better(&channel, &self.layout, || ends.outbox.strong_count() == 1) => {
                return Ok(moving.into());
            }
        };
        let error = if error.is::<Dismissed>() { error } else { channel.explain(error) };
        if channel.has_lost_its_coordinator() {
            recall.spread = ends.spread.get().min(LONGEST_PAUSE);
            dialer.quic_alone = if recall.spread.is_zero() { 0 } else { QUIC_ALONE_IN_A_CROWD };
        }
        channel.close(b"session ended");
        if began.elapsed() >= STEADY {
            backoff.reset();
        }
        Ok(error)
    }

    fn greeting(&self, identity: &Identity, recall: &Recall) -> Greeting {
        let Stamp { commit, version, arch, .. } = self.stamp.clone();
        let reports = self.reports.borrow();
        let is_own = reports.addressee.as_ref().is_none_or(|node| *node == identity.node);
        let header = reports.header.as_ref().filter(|_| is_own);
        Greeting {
            holds: reports.holds.filter(|_| is_own),
            stored: header.map(|header| StoredState { generation: header.generation, revision: header.revision }),
            known_as: identity.place(),
            credential: Some(identity.credential()),
            seat: recall::seat(&self.layout, &reports.facts.boot_id),
            ticket: recall.ticket,
            was_refused: recall.was_refused,
            ..Greeting::new(commit, version, arch, self.binary)
        }
    }

    /// The coordinator asks again if it does not hear that the certificate is stored.
    async fn renew_when_asked(
        &self,
        channel: &Channel,
        mut identity: Identity,
        ends: &session::Ends<'_>,
    ) -> Infallible {
        let mut addresses = ends.addresses.subscribe();
        addresses.mark_changed();
        loop {
            tokio::select! {
                () = ends.renew.notified() => {}
                _ = addresses.changed() => {
                    let advertised = addresses.borrow().clone();
                    if !advertised.is_empty() {
                        identity = self.keep(&identity, identity.clone().told_of(advertised, &channel.address));
                    }
                    continue;
                }
            }
            let renewed = Box::pin(join::renew(channel, &identity, self.hostname())).await;
            match renewed.and_then(|renewed| Ok(renewed.write(&self.layout).map(|()| renewed)?)) {
                Ok(renewed) => {
                    tracing::info!("renewed this node's certificate");
                    identity = renewed;
                    let _ = ends.outbox.send(Message::Renewed(identity.credential())).await;
                }
                Err(error) => tracing::warn!("cannot renew the certificate: {}", one_line(&format!("{error:#}"))),
            }
        }
    }

    fn remember(&self, known: Identity, welcome: &Welcome, channel: &Channel) -> Identity {
        let Welcome { node, name, pool, fleet, addresses, .. } = welcome.clone();
        let identity = Identity { node, name: Some(name), pool: Some(pool), fleet: Some(fleet), ..known.clone() };
        self.keep(&known, identity.told_of(addresses, &channel.address))
    }

    /// None of this is worth a session, so a full disk is only logged.
    fn keep(&self, known: &Identity, identity: Identity) -> Identity {
        if identity != *known
            && let Err(error) = identity.write(&self.layout)
        {
            tracing::warn!("{error}");
        }
        identity
    }
}

/// Shows that a new connection can still be made. An open one proves nothing: it survives a bad firewall rule.
pub async fn confirm_afresh(layout: &Layout, dialer: &mut Dialer) -> Result<()> {
    let identity = Identity::read(layout)?.context("this node has no identity")?;
    let credentials = (&identity.node_key()?, identity.certificate.as_slice());
    let answer = async {
        let channel = dialer.dial(&identity.all_addresses(), identity.ca, Some(credentials)).await?;
        let answer = channel.ask(&Message::Confirm(1)).await;
        channel.close(b"confirmed");
        answer
    };
    match answer.await {
        // Even a refusal, or the rejection of a certificate that expired during a long session, came over the network.
        Err(error) if !error.is::<CertificateRejected>() => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_crowd_is_spread_over_every_second_of_its_time_but_a_candidate_does_not_wait() {
        let seconds = |spread, on_trial| {
            let first = |_| pause_after_failure(&mut Backoff::new(FIRST_PAUSE, LONGEST_PAUSE), spread, on_trial);
            Vec::from_iter(BTreeSet::from_iter((0..2000).map(first).map(|pause| pause.as_secs())))
        };
        assert_eq!(seconds(Duration::from_secs(8), false), Vec::from_iter(0..8));
        assert_eq!(seconds(Duration::from_secs(8), true), [0]);
        assert_eq!(seconds(Duration::ZERO, false), [0]);
    }
}
