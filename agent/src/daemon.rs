//! The agent proper, as the launcher starts it.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use muster_shared::logging::{Format, start_logging};
use muster_shared::stamp::Stamp;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

use crate::control::{self, Ask};
use crate::launcher::contract::{HEARTBEAT, Request, Standing};
use crate::layout::Layout;
use crate::link::{Event, Reports};
use crate::lock::Lock;
use crate::status;
use crate::upgrade::Upgrader;
use crate::upgrade::tether::Tether;
use crate::wiring::{Taps, wire};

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
    start_logging("muster-agent", Format::wanted());
    let _alone = Lock::agent(&layout)?;
    tracing::info!("agent {} ({}) is starting", stamp.commit.short(), stamp.version);
    block_on(serve(layout, stamp, &tether, standing))
}

async fn serve(layout: Layout, stamp: Stamp, tether: &Tether, standing: Standing) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let reports = watch::Sender::new(Reports::default());
    let (taps, enforcing) = wire(layout.clone(), stamp.clone(), standing.binary, reports.clone())?;
    let Taps { link: link_state, wake_link: wake, events, wishes: wished, survey, failure } = taps;
    if let Some(failure) = failure.filter(|_| standing.on_trial) {
        bail!("this release cannot take over: {failure}");
    }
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
    let listener = control::listen(&layout);

    let (farewell, result): (&[u8], _) = tokio::select! {
        _ = terminate.recv() => (b"stopping", Ok(())),
        _ = interrupt.recv() => (b"stopping", Ok(())),
        switched = upgrader.run() => (if switched.is_ok() { b"upgrading" } else { b"stopping" }, switched),
        ended = enforcing => (b"stopping", ended.and_then(|reason| tether.say(&Request::GiveUp(reason)))),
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
