//! `muster serve`: sets up the state directory, and joins the engine to the network, the store and SSH.

pub mod clouds;
mod distrust;
mod greeting;
mod handle;
mod inbox;
pub mod sockets;
mod visits;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use muster_shared::blob::Blob;
use muster_shared::names::Endpoint;
use muster_shared::stamp::{self, Stamp};
use nix::sys::stat::{Mode, umask};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

pub use handle::{Handle, Unavailable};

use crate::engine::{Effect, Engine};
use crate::links::{Gate, Links, Tasks};
use crate::pki::{self, Authority};
use crate::providers::ssh::Ssh;
use crate::store::blobs::Blobs;
use crate::store::vault::Vault;
use crate::store::{Embedded, Store};
use crate::world::World;
use visits::Visitor;

pub struct Options {
    pub state_dir: Option<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub advertise: Vec<Endpoint>,
}

/// What the links and the API work with.
pub struct Daemon {
    pub engine: Handle,
    pub stamp: Stamp,
    pub directory: PathBuf,
    pub bound: SocketAddr,
    /// Where agents are told to find this coordinator.
    pub addresses: Vec<Endpoint>,
    pub authority: Authority,
    pub vault: Arc<Vault>,
    pub blobs: Blobs,
    pub tasks: Tasks,
    pub clouds: clouds::Clients,
}

pub async fn serve(options: Options, stamp: Stamp) -> Result<()> {
    umask(Mode::from_bits_truncate(0o027));
    let directory = std::path::absolute(options.state_dir.as_deref().unwrap_or(Path::new(sockets::DEFAULT_STATE_DIR)))?;
    let _lock = lock(&directory)?;
    crate::backup::check_finished(&directory)?;
    let mut store = Embedded::open(&directory.join("state.redb"))?;
    let vault = Arc::new(Vault::open(&directory.join("state.key"), !store.range(pki::RECORD)?.is_empty())?);
    let (authority, maintenance_key) = pki::open(&mut store, &vault)?;
    let blobs = Blobs::open(&directory.join("blobs")).context("cannot open the blob directory")?;

    let udp = sockets::bind_udp(options.listen)?;
    let bound = udp.local_addr()?;
    let addresses = if options.advertise.is_empty() { sockets::own_addresses(bound)? } else { options.advertise };
    let admin_socket = sockets::admin_socket(options.state_dir.as_deref());
    let admin = sockets::bind_admin(&admin_socket)?;

    let (handle, inbox) = handle::channel();
    let ca = authority.fleet();
    let mut engine = Engine::start(World::load(&mut store)?, stamp.commit.clone(), ca, vault.clone());
    let own_agent = agent_beside(&stamp, &blobs)
        .inspect_err(|why| tracing::warn!("{why:#}; `muster release add` registers an agent"));
    engine.follow_own_build(own_agent.ok(), inbox.now());

    let ssh = Ssh::new(directory.join("ssh"), maintenance_key)?;
    let visitor = Arc::new(Visitor::new(ssh, vault.clone(), blobs.clone(), authority.clone(), addresses.clone()));
    let daemon = Arc::new(Daemon {
        engine: handle.clone(),
        stamp,
        directory: directory.clone(),
        bound,
        addresses,
        authority,
        vault,
        blobs,
        tasks: Tasks::default(),
        clouds: Default::default(),
    });
    let links = Links::new(daemon.clone());
    let (endpoint, tls) = (daemon.authority.endpoint_config()?, daemon.authority.server_config()?);
    let attending = links.clone();
    let gate =
        Gate::open(udp, endpoint, tls, move |line| attending.attend(line), crate::bootstrap::port(daemon.clone()))?;
    tokio::spawn(distrust::pass_on(gate.distrusted_by.subscribe(), handle.clone()));
    let act = effects(daemon.clone(), links, gate.clone(), visitor);
    let runtime = tokio::runtime::Handle::current();
    let mut engine_thread = tokio::task::spawn_blocking(move || inbox.run(engine, Box::new(store), &runtime, act));
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let advertised = daemon.addresses.iter().map(Endpoint::as_str).collect::<Vec<_>>().join(", ");
    tracing::info!(
        "listening on UDP {bound}, which agents are told is {advertised}; commands on {}",
        admin_socket.display()
    );
    let ended = tokio::select! {
        ended = &mut engine_thread => Some(ended),
        served = crate::api::serve(admin, daemon.clone()) => Some(Ok(served)),
        () = notify_systemd(&handle) => None,
        _ = terminate.recv() => None,
        _ = interrupt.recv() => None,
    };
    // The engine stops first, so that it takes no node for offline when the links close.
    handle.stop().await;
    let ended = match ended {
        Some(ended) => ended,
        None => engine_thread.await,
    };
    gate.close().await;
    let _ = fs::remove_file(admin_socket);
    ended?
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

fn agent_beside(own: &Stamp, blobs: &Blobs) -> Result<(Stamp, Blob)> {
    let path = agent_path()?;
    let binary = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let stamp = Stamp::of_agent(&binary).with_context(|| format!("{} is no agent", path.display()))?;
    if stamp.commit != own.commit {
        bail!(
            "{} is of commit {}, and this coordinator of {}",
            path.display(),
            stamp.commit.short(),
            own.commit.short()
        );
    }
    Ok((stamp, blobs.put(&binary).context("cannot store the agent binary")?))
}

fn effects(daemon: Arc<Daemon>, links: Arc<Links>, gate: Arc<Gate>, visitor: Arc<Visitor>) -> impl Fn(Effect) {
    let runtime = tokio::runtime::Handle::current();
    move |effect| match effect {
        Effect::Assign { session, state, header } => links.assign(session, state, header),
        Effect::Retry { session } => links.retry(session),
        Effect::Reboot { session, boot_id } => links.reboot(session, boot_id),
        Effect::End { session, dismissal } => links.end(session, dismissal),
        Effect::Tell { session, message } => links.tell(session, *message),
        Effect::Keys(keys) => {
            let followed = daemon.authority.follow(&keys, &daemon.vault);
            if let Err(error) = followed.and_then(|()| gate.set_tls(daemon.authority.server_config()?)) {
                tracing::error!("cannot take up the new CA; restart the coordinator: {error:#}");
            }
        }
        Effect::Cloud(job) => drop(runtime.spawn(clouds::run(daemon.clone(), *job))),
        Effect::Visit(job) => drop(runtime.spawn(visitor.clone().run(*job, daemon.engine.clone()))),
        // On the engine's thread, so that no apply can come to rely on a blob that is about to go.
        Effect::Collect { used, spent } => {
            if let Err(error) = daemon.blobs.collect(&used, &spent) {
                tracing::warn!("cannot remove old blobs: {error}");
            }
        }
    }
}

/// Says that the coordinator is ready, then feeds the watchdog for as long as the engine answers.
async fn notify_systemd(engine: &Handle) {
    let interval = sd_notify::watchdog_enabled().map_or(Duration::MAX, |timeout| timeout / 3);
    let mut state = NotifyState::Ready;
    while engine.read(|_, _| ()).await.is_ok() {
        if let Err(error) = sd_notify::notify(&[std::mem::replace(&mut state, NotifyState::Watchdog)]) {
            tracing::warn!("cannot notify systemd: {error}");
        }
        tokio::time::sleep(interval).await;
    }
}
