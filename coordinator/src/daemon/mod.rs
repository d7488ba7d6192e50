//! `muster serve`: sets up the state directory, and joins the engine to the network, the store and SSH.

pub mod clouds;
mod distrust;
mod greeting;
mod handle;
mod inbox;
mod leading;
mod shared;
mod site;
pub mod sockets;
mod stranded;
mod term;
mod visits;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use muster_shared::names::Endpoint;
use muster_shared::stamp::{self, Stamp};
use nix::sys::stat::{Mode, umask};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

pub use handle::{Handle, Unavailable};
pub use site::Site;

use crate::api::callers::{self, Callers, Incoming};
use crate::api::{Allowance, front};
use crate::backup::KEY_FILE;
use crate::bootstrap;
use crate::engine::Engine;
use crate::links::{Gate, Tasks};
use crate::pki;
use crate::store::vault::Vault;
use crate::store::{self, Location};
use crate::world::World;
use site::Opened;
use term::Term;

pub struct Options {
    pub state_dir: Option<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub advertise: Vec<Endpoint>,
    pub location: Location,
    pub http: front::Options,
}

/// What the links and the API work with, for one [`Term`].
pub struct Daemon {
    pub engine: Handle,
    pub tasks: Tasks,
    pub clouds: clouds::Clients,
    pub allowance: Allowance,
    pub lookouts: crate::api::Lookouts,
    site: Arc<Site>,
}

impl std::ops::Deref for Daemon {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

pub async fn serve(options: Options, stamp: Stamp) -> Result<()> {
    umask(Mode::from_bits_truncate(0o027));
    let directory = std::path::absolute(options.state_dir.as_deref().unwrap_or(Path::new(sockets::DEFAULT_STATE_DIR)))?;
    let _lock = lock(&directory)?;
    crate::backup::check_finished(&directory)?;
    match options.location.is_shared() {
        true => shared::serve(&options, directory, stamp).await?,
        false => serve_alone(&options, directory, stamp).await?,
    }
    let _ = fs::remove_file(sockets::admin_socket(options.state_dir.as_deref()));
    Ok(())
}

async fn serve_alone(options: &Options, directory: PathBuf, stamp: Stamp) -> Result<()> {
    let mut store = store::open(&options.location, &directory)?;
    let vault = Arc::new(Vault::open(&directory.join(KEY_FILE), !store.range(pki::RECORD)?.is_empty())?);
    let (authority, maintenance_key) = pki::open(&mut *store, &vault)?;
    let world = World::load(&mut *store)?;
    let Opened { blobs, agent, udp, bound, addresses, admin } = Opened::new(options, &directory, &stamp)?;

    let (handle, inbox) = handle::channel();
    let mut engine = Engine::start(world, stamp.commit.clone(), authority.fleet(), vault.clone());
    engine.follow_own_build(agent, inbox.now());

    let ((attend, lines), asked) = (mpsc::unbounded_channel(), handle.clone());
    let port = bootstrap::port(blobs.clone(), move || {
        let engine = asked.clone();
        Box::pin(async move { Ok(engine.read(|engine, _| bootstrap::agents(&engine.world)).await?) })
    });
    let (endpoint, tls) = (authority.endpoint_config()?, authority.server_config()?);
    let gate = Gate::open(udp, endpoint, tls, move |line| drop(attend.send(line)), port)?;
    let (cluster, running) = (None, watch::Sender::new(Some(handle.clone())));
    let site = Arc::new(Site { stamp, directory, bound, addresses, authority, vault, blobs, gate, cluster, running });
    let (commands, callers) = mpsc::unbounded_channel();
    take_callers(options, &site, admin, move |incoming| drop(commands.send(incoming))).await?;
    let stop = stop_signal()?;
    tokio::spawn(notify_systemd(site.running.subscribe()));
    let (channel, callers) = ((handle, inbox), Callers(callers));
    let ended =
        Term { engine, channel, store, maintenance_key, lease: None, lines, callers }.run(site.clone(), stop).await;
    site.gate.close().await;
    ended
}

/// From the socket and from `--http`. `hand_over` takes a connection to the leader's API.
async fn take_callers(
    options: &Options,
    site: &Arc<Site>,
    admin: tokio::net::UnixListener,
    hand_over: impl Fn(Incoming) + Clone + Send + Sync + 'static,
) -> Result<()> {
    front::open(&options.http, site, hand_over.clone()).await?;
    tokio::spawn(callers::accept(admin, hand_over));
    Ok(())
}

pub fn lock(directory: &Path) -> Result<File> {
    let opened = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)
        .and_then(|()| File::create(directory.join("lock")));
    let file = opened.with_context(|| {
        format!("cannot use the state directory {} (--state-dir chooses another)", directory.display())
    })?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("another coordinator is running on {}", directory.display()),
        Err(TryLockError::Error(error)) => Err(error).context("cannot lock the state directory"),
    }
}

/// Where the agent of this build is expected.
pub fn agent_path() -> Result<PathBuf> {
    Ok(std::env::current_exe().context("cannot tell where this program lies")?.with_file_name(stamp::AGENT))
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Says that the coordinator is ready, then feeds the watchdog for as long as the engine does not hang, if one runs.
async fn notify_systemd(running: watch::Receiver<Option<Handle>>) {
    let interval = sd_notify::watchdog_enabled().map_or(Duration::MAX, |timeout| timeout / 3);
    let mut state = NotifyState::Ready;
    loop {
        let engine = running.borrow().clone();
        if let Some(engine) = engine {
            let _ = engine.read(|_, _| ()).await;
        }
        if let Err(error) = sd_notify::notify(&[std::mem::replace(&mut state, NotifyState::Watchdog)]) {
            tracing::warn!("cannot notify systemd: {error}");
        }
        tokio::time::sleep(interval).await;
    }
}
