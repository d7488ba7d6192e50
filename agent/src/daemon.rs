//! The agent proper, as the launcher starts it: its parts, and the channels between them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use muster_shared::logging::start_logging;
use muster_shared::stamp::Stamp;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::blobs::Blobs;
use crate::control::{self, Ask};
use crate::launcher::contract::{HEARTBEAT, Request, Standing};
use crate::layout::Layout;
use crate::link::{Event, Link, LinkState, Reports};
use crate::lock::Lock;
use crate::steward::{Steward, Wiring, probe};
use crate::survey::Survey;
use crate::upgrade::tether::Tether;
use crate::upgrade::{Upgrader, Wish};
use crate::{reconcile, status, supply};

/// The first report waits this long for the first sample, which a dead mount can hold up.
const FIRST_SAMPLE: Duration = Duration::from_millis(200);
const BREAKDOWN_RETRY: Duration = Duration::from_secs(15);
/// Time for the packet that closes the link to leave.
const FAREWELL: Duration = Duration::from_millis(10);

/// Runs a future on one thread, and does not wait for work that it leaves behind.
pub fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().build().context("cannot start the runtime")?;
    let result = runtime.block_on(Box::pin(future));
    runtime.shutdown_background();
    result
}

pub fn run(layout: Layout, stamp: Stamp) -> Result<()> {
    let _ = nix::sys::prctl::set_name(c"muster-agent");
    let (tether, standing) = Tether::take()?;
    start_logging();
    let _alone = Lock::agent(&layout)?;
    tracing::info!("agent {} ({}) is starting", stamp.commit.short(), stamp.version);
    block_on(serve(layout, stamp, &tether, standing))
}

async fn serve(layout: Layout, stamp: Stamp, tether: &Tether, standing: Standing) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let blobs = Blobs::open(&layout).context("cannot open the directory of contents")?;
    let reports = watch::Sender::new(Reports::default());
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
    if let Some(failure) = steward.failure().filter(|_| standing.on_trial) {
        bail!("this release cannot take over: {failure}");
    }
    let link = Link {
        layout: layout.clone(),
        stamp: stamp.clone(),
        binary: standing.binary,
        reports: reports.subscribe(),
        events: events.clone(),
        state,
        wake: wake.clone(),
    };
    let linking = async {
        let _ =
            timeout(FIRST_SAMPLE, reports.subscribe().wait_for(|reports| reports.sample != Default::default())).await;
        link.run().await
    };
    let upgrader =
        Upgrader::new(layout.clone(), stamp.clone(), (tether, standing), wished, link_state.clone(), reports.clone());
    let answer = async |ask| {
        if ask == Ask::Exports {
            let _ = events.send(Event::OwnExports).await;
            return control::Answer::default();
        }
        if ask == Ask::Reload {
            let (done, wait) = oneshot::channel();
            let _ = events.send(Event::Reload(done)).await;
            let _ = wait.await;
            wake.notify_one();
        }
        status::of_running(&layout, &stamp, &link_state.borrow(), &reports.borrow())
    };
    // A damaged record on disk is no fault of this release, so the agent stays up to report it. A candidate gives way.
    let reconciling = async {
        while let Err(error) = reconcile::run(layout.clone(), blobs.clone(), aimed.clone(), reconciled.clone()).await {
            if reports.borrow().upgrade.on_trial || error.is::<tokio::task::JoinError>() {
                return Err(error);
            }
            tracing::error!("{error:#}");
            let _ = events.send(Event::Breakdown(format!("{error:#}"))).await;
            sleep(BREAKDOWN_RETRY).await;
        }
        Err::<Infallible, _>(anyhow!("the reconciler has ended"))
    };
    let listener = control::listen(&layout);

    let (farewell, result): (&[u8], _) = tokio::select! {
        _ = terminate.recv() => (b"stopping", Ok(())),
        _ = interrupt.recv() => (b"stopping", Ok(())),
        switched = upgrader.run() => (if switched.is_ok() { b"upgrading" } else { b"stopping" }, switched),
        reason = linking => (b"stopping", tether.say(&Request::GiveUp(reason))),
        Err(error) = reconciling => (b"stopping", Err(error)),
        Err(error) = steward.run() => (b"stopping", Err(error)),
        Err(error) = supply::run(blobs.clone(), outcomes, link_state.clone()) => (b"stopping", Err(error)),
        Err(error) = probe::run(layout.clone(), asked, answered) => (b"stopping", Err(error)),
        Err(error) = show_life(tether) => (b"stopping", Err(error)),
        never = survey.sample() => match never {},
        never = survey.watch_addresses(wake.clone()) => match never {},
        never = control::serve(&layout, listener, answer) => match never {},
    };
    let session = link_state.borrow().session().cloned();
    if let Some(session) = session {
        session.channel.close(farewell);
        sleep(FAREWELL).await;
    }
    result
}

async fn show_life(tether: &Tether) -> Result<Infallible> {
    loop {
        tether.say(&Request::Alive)?;
        sleep(HEARTBEAT).await;
    }
}
