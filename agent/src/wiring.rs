//! The parts that take a desired state and enforce it, and the channels between them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use muster_shared::blob::Hash;
use muster_shared::stamp::Stamp;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::blobs::Blobs;
use crate::layout::Layout;
use crate::link::{Event, Link, LinkState, Reports};
use crate::steward::{Steward, Wiring, probe};
use crate::survey::Survey;
use crate::upgrade::Wish;
use crate::{reconcile, supply};

/// The first report waits this long for the first sample, which a dead mount can hold up.
const FIRST_SAMPLE: Duration = Duration::from_millis(200);
const BREAKDOWN_RETRY: Duration = Duration::from_secs(15);

/// Where the rest of the agent meets those parts.
pub struct Taps {
    pub link: watch::Receiver<LinkState>,
    pub wake_link: Arc<Notify>,
    pub events: mpsc::Sender<Event>,
    pub wishes: watch::Receiver<Wish>,
    pub survey: Survey,
    /// Why the stored state cannot be read.
    pub failure: Option<String>,
}

/// The future runs the parts. It succeeds only if a first join is refused for good, and gives the reason.
pub fn wire(
    layout: Layout,
    stamp: Stamp,
    binary: Hash,
    reports: watch::Sender<Reports>,
) -> Result<(Taps, impl Future<Output = Result<String>>)> {
    let blobs = Blobs::open(&layout).context("cannot open the directory of contents")?;
    let (state, link_state) = watch::channel(LinkState::Down("connecting".to_owned()));
    let (events, heard) = mpsc::channel(1);
    let (targets, aimed) = watch::channel(None);
    let (reconciled, outcomes) = watch::channel(reconcile::Outcome::default());
    let (questions, asked) = watch::channel(None);
    let (answered, answers) = mpsc::channel(1);
    let (wishes, wished) = watch::channel(Wish::default());
    let wake = Arc::new(Notify::new());
    let survey = Survey::new(layout.clone(), reports.clone());

    let wiring = Wiring {
        events: heard,
        link: link_state.clone(),
        wake_link: wake.clone(),
        targets,
        outcomes: outcomes.clone(),
        questions,
        answers,
        reports: reports.clone(),
        wishes,
        survey: survey.clone(),
    };
    let steward = Steward::new(layout.clone(), blobs.clone(), wiring);
    let taps = Taps {
        link: link_state.clone(),
        wake_link: wake.clone(),
        events: events.clone(),
        wishes: wished,
        survey,
        failure: steward.failure().map(str::to_owned),
    };
    let link = Link {
        layout: layout.clone(),
        stamp,
        binary,
        reports: reports.subscribe(),
        events: events.clone(),
        state,
        wake,
    };
    let running = async move {
        let linking = async {
            let _ = timeout(FIRST_SAMPLE, reports.subscribe().wait_for(|reports| reports.sample != Default::default()))
                .await;
            link.run().await
        };
        // A damaged record on disk is no fault of this release, so the agent stays up to report it. A candidate gives way.
        let reconciling = async {
            while let Err(error) =
                reconcile::run(layout.clone(), blobs.clone(), aimed.clone(), reconciled.clone()).await
            {
                if reports.borrow().upgrade.on_trial || error.is::<tokio::task::JoinError>() {
                    return Err(error);
                }
                tracing::error!("{error:#}");
                let _ = events.send(Event::Breakdown(format!("{error:#}"))).await;
                sleep(BREAKDOWN_RETRY).await;
            }
            Err::<Infallible, _>(anyhow!("the reconciler has ended"))
        };
        tokio::select! {
            reason = linking => Ok(reason),
            Err(error) = reconciling => Err(error),
            Err(error) = steward.run() => Err(error),
            Err(error) = supply::run(blobs.clone(), outcomes, link_state) => Err(error),
            Err(error) = probe::run(layout.clone(), asked, answered) => Err(error),
        }
    };
    Ok((taps, running))
}
