//! The agent's half of self-upgrade: it fetches a release, asks the launcher to try it, and reports what came of it.

mod history;
mod stage;
pub mod tether;

use std::future::pending;
use std::time::Duration;

use anyhow::{Result, anyhow};
use muster_shared::blob::Blob;
use muster_shared::desired::Release;
use muster_shared::report::{self, Upgrade};
use muster_shared::stamp::Stamp;
use muster_shared::text::one_line;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

pub use self::history::History;
use self::history::{PROMPTLY, slot_for};
use self::stage::Unfit;
use self::tether::Tether;
use crate::launcher::contract::{Blame, Request, Standing};
use crate::layout::Layout;
use crate::link::backoff::Backoff;
use crate::link::{self, LinkState, Reports};
use crate::reconcile;
use crate::record::Record;
use crate::steward::Mandate;

/// After a fallback that proved nothing, the coordinator gets this long to hear of it and to want something else.
const REST_AFTER_OUTAGE: Duration = Duration::from_secs(3);
const REST_AFTER_MACHINE_FAULT: Duration = Duration::from_secs(30);
const HINDRANCE_CHECK: Duration = Duration::from_secs(5);
/// A change that never settles must not bar the release that would mend it. Its trial is on disk, and goes on.
const LONGEST_WAIT_TO_SETTLE: Duration = Duration::from_secs(900);

/// What the steward knows that bears on an upgrade.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Wish {
    pub release: Option<Release>,
    pub paused: bool,
    /// No change is being applied or confirmed.
    pub is_settled: bool,
}

pub struct Upgrader<'a> {
    layout: Layout,
    stamp: Stamp,
    tether: &'a Tether,
    standing: Standing,
    history: History,
    /// A candidate has failed on a machine on which none could have worked.
    is_hampered: bool,
    wishes: watch::Receiver<Wish>,
    link: watch::Receiver<LinkState>,
    reports: watch::Sender<Reports>,
}

/// What is wrong with this machine that would make any candidate give way.
fn hindrance(layout: &Layout) -> Option<String> {
    let sound = (Mandate::read(layout).map_err(anyhow::Error::from))
        .and_then(|_| reconcile::check_records(layout))
        .and_then(|()| link::transfer::ensure_room(&layout.state(""), 0));
    sound.err().map(|error| one_line(&format!("{error:#}")))
}

impl<'a> Upgrader<'a> {
    /// Sets the first report, so that it stands before the link is up.
    pub fn new(
        layout: Layout,
        stamp: Stamp,
        (tether, standing): (&'a Tether, Standing),
        wishes: watch::Receiver<Wish>,
        link: watch::Receiver<LinkState>,
        reports: watch::Sender<Reports>,
    ) -> Self {
        // At worst, a release that failed is tried once more.
        let history = History::read_or_default(&layout);
        let mut upgrader = Self { layout, stamp, tether, standing, history, is_hampered: false, wishes, link, reports };
        if let Some(fallback) = upgrader.standing.fallback.clone().filter(|last| !upgrader.history.has_judged(last)) {
            // The verdict on an earlier attempt was lost, as on a full disk, and this is no time to reach one.
            let is_stale = fallback.slot.binary == upgrader.standing.binary
                || (fallback.blame == Blame::BinaryOrLink && !upgrader.standing.has_just_fallen_back);
            upgrader.is_hampered =
                !is_stale && fallback.blame == Blame::Binary && hindrance(&upgrader.layout).is_some();
            if is_stale || upgrader.is_hampered {
                upgrader.history.excuse(&fallback);
                upgrader.save();
            } else if fallback.blame == Blame::Binary {
                upgrader.history.judge(&fallback, None);
                upgrader.save();
            }
        }
        upgrader.report(None, None);
        upgrader
    }

    /// Returns once the launcher has agreed to start another binary.
    pub async fn run(mut self) -> Result<()> {
        if self.standing.on_trial {
            self.prove().await?;
        }
        self.weigh_fallback().await;
        self.outwait_hindrance().await;
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(30));
        loop {
            let mut wishes = self.wishes.clone();
            let wish = wishes.borrow().clone();
            let replaced = wishes.wait_for(|new| new.release != wish.release || new.paused != wish.paused);
            let attempt = async {
                let (release, binary) = match self.choose(&wish) {
                    Some(wanted) => wanted,
                    None => pending().await,
                };
                loop {
                    let Err(error) = Box::pin(self.attempt(release, binary)).await else { return };
                    let cause = one_line(&format!("{error:#}"));
                    if error.is::<Unfit>() {
                        self.history.brand(&slot_for(release, binary.hash), cause);
                        self.save();
                        self.choose(&wish);
                        pending::<()>().await;
                    } else if self.link.borrow().session().is_some() {
                        self.report(None, Some(format!("cannot upgrade to {}: {cause}", release.commit.short())));
                        sleep(backoff.pause()).await;
                    }
                }
            };
            tokio::select! {
                biased;
                replaced = replaced => drop(replaced?),
                () = attempt => return Ok(()),
            }
            backoff.reset();
        }
    }

    fn report(&self, busy: Option<String>, obstacle: Option<String>) {
        let obstacle = obstacle.as_deref().map(report::message);
        let upgrade = Upgrade { on_trial: self.standing.on_trial, busy, obstacle, failed: self.history.failed.clone() };
        self.reports.send_if_modified(|reports| {
            if let Some(obstacle) = upgrade.obstacle.as_ref().filter(|_| upgrade.obstacle != reports.upgrade.obstacle) {
                tracing::warn!("{obstacle}");
            }
            if let Some(failed) = upgrade.failed.as_ref().filter(|_| upgrade.failed != reports.upgrade.failed) {
                tracing::warn!("release {} has failed here: {}", failed.commit.short(), failed.cause);
            }
            std::mem::replace(&mut reports.upgrade, upgrade) != reports.upgrade
        });
    }

    /// On a full disk the verdict holds from memory. After a restart, at worst, the release is tried once more.
    fn save(&self) {
        if let Err(error) = self.history.write(&self.layout) {
            tracing::warn!("{error}");
        }
    }

    async fn prove(&mut self) -> Result<()> {
        while link::session(&mut self.link).await.flush().await.is_err() {
            tokio::task::yield_now().await;
        }
        self.standing = self.tether.ask(&Request::Keep)?;
        tracing::info!("agent {} has passed its trial", self.stamp.commit.short());
        if self.history.failed.take().is_some() {
            self.save();
        }
        self.report(None, None);
        Ok(())
    }

    async fn weigh_fallback(&mut self) {
        let Some(fallback) = self.standing.fallback.clone().filter(|last| !self.history.has_judged(last)) else {
            return;
        };
        let obstacle = format!(
            "went back to agent {} and will try the other again: {}",
            self.stamp.commit.short(),
            fallback.cause
        );
        self.report(None, Some(obstacle));
        let began = Instant::now();
        let link_took = timeout(PROMPTLY, link::session(&mut self.link)).await.ok().map(|_| began.elapsed());
        let guilty = self.history.judge(&fallback, link_took);
        self.save();
        if !guilty {
            link::session(&mut self.link).await;
            let mut wishes = self.wishes.clone();
            let release = wishes.borrow().release.clone();
            let rest = if fallback.blame == Blame::Machine { REST_AFTER_MACHINE_FAULT } else { REST_AFTER_OUTAGE };
            let _ = timeout(rest, wishes.wait_for(|wish| wish.release != release)).await;
        }
    }

    /// Another release ends the wait too: it may be one that reads what this one cannot.
    async fn outwait_hindrance(&mut self) {
        let release = self.wishes.borrow().release.clone();
        while self.is_hampered
            && let Some(hindrance) = hindrance(&self.layout)
        {
            let commit = self.stamp.commit.short();
            self.report(
                None,
                Some(format!("went back to agent {commit}, and upgrades once this is mended: {hindrance}")),
            );
            let replaced = self.wishes.wait_for(|wish| release.is_some() && wish.release != release);
            self.is_hampered = timeout(HINDRANCE_CHECK, replaced).await.is_err();
        }
    }

    /// The release to go for. If there is none, the report says why.
    fn choose<'w>(&self, wish: &'w Wish) -> Option<(&'w Release, Blob)> {
        let release =
            wish.release.as_ref().filter(|release| !release.is_met_by(&self.stamp.commit, self.standing.binary));
        let wanted = release.and_then(|release| Some((release, release.binary?)));
        let wanted = wanted.filter(|(release, binary)| !self.history.bars(release, binary.hash));
        stage::sweep(&self.layout, wanted.map(|(_, binary)| binary.hash));
        let obstacle = release.and_then(|Release { commit, arch, binary, .. }| match binary {
            None => Some(format!(
                "the coordinator has no binary of agent {} for {arch}; `muster release add` gives it one",
                commit.short()
            )),
            Some(_) => (wish.paused && wanted.is_some())
                .then(|| format!("the upgrade to {} waits for the pause to end", commit.short())),
        });
        self.report(None, obstacle);
        wanted.filter(|_| !wish.paused)
    }

    async fn attempt(&mut self, release: &Release, binary: Blob) -> Result<()> {
        let commit = release.commit.short();
        if !self.standing.available.contains(&binary.hash) {
            // An obstacle stays in the report until an attempt gets past it.
            if self.reports.borrow().upgrade.obstacle.is_none() {
                self.report(Some(format!("fetching agent {commit}")), None);
            }
            let channel = link::session(&mut self.link).await.channel;
            stage::stage(&self.layout, &channel, release, binary, self.standing.binary, &self.stamp.arch).await?;
        }
        let deadline = Instant::now() + LONGEST_WAIT_TO_SETTLE;
        loop {
            if !self.wishes.borrow().is_settled {
                self.report(Some(format!("switching to agent {commit} once the current change is done")), None);
                let _ = tokio::time::timeout_at(deadline, self.wishes.wait_for(|wish| wish.is_settled)).await;
            }
            self.report(Some(format!("switching to agent {commit}")), None);
            // The coordinator learns why the node goes, and the candidate starts with a link known to work.
            link::session(&mut self.link).await.flush().await?;
            if self.wishes.borrow().is_settled || Instant::now() >= deadline {
                break;
            }
        }
        // The candidate must not report the failure of an earlier attempt at it.
        if self.history.failed.take_if(|failed| failed.binary == binary.hash).is_some() {
            self.save();
        }
        let timeout_ms = release.trial_timeout.as_millis().try_into().unwrap_or(u64::MAX);
        self.standing = self.tether.ask(&Request::Try { slot: slot_for(release, binary.hash), timeout_ms })?;
        match self.standing.refusal.take() {
            Some(refusal) => Err(anyhow!(refusal)),
            None => {
                tracing::info!("switching to agent {commit}");
                Ok(())
            }
        }
    }
}
