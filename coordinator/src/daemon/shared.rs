//! `muster serve --store`: follows, and leads whenever it is elected.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use muster_shared::durable::Stored;
use muster_shared::stamp::Stamp;
use muster_shared::{identity, text};
use tokio::sync::{mpsc, watch};
use tokio::task::{block_in_place, spawn_blocking};

use super::leading::lead;
use super::site::Opened;
use super::{Options, Site, notify_systemd, sockets, stop_signal, take_callers};
use crate::backup::KEY_FILE;
use crate::cluster::{Cluster, Member, Peers, Roster};
use crate::links::Gate;
use crate::pki::{self, Authority, Keys};
use crate::store::etcd::{EtcdError, Gateway};
use crate::store::vault::Vault;
use crate::store::{self, Deposed, Location};

pub async fn serve(options: &Options, directory: PathBuf, stamp: Stamp) -> Result<()> {
    let (location, gateway) = (&options.location, Gateway::new(&options.location)?);
    let roster = Roster::follow(&gateway).await;
    let keys = find_keys(roster.clone(), location, &directory).await;
    let keys = keys.with_context(|| format!("cannot use the store {}", gateway.url()))?;
    let (vault, authority) = open_keys(&keys, &directory.join(KEY_FILE))?;

    let Opened { blobs, agent, udp, bound, addresses, admin } = Opened::new(options, &directory, &stamp)?;
    let me = Member {
        id: text::hex(&identity::random::<8>()?),
        name: format!("{}:{}", nix::unistd::gethostname()?.to_string_lossy(), bound.port()),
        commit: stamp.commit.clone(),
        version: stamp.version.clone(),
        addresses: addresses.clone(),
        direct: sockets::own_addresses(bound)?,
        agent,
    };
    // The gate and the cluster need each other.
    let (attend, mut lines) = mpsc::unbounded_channel();
    let inventory = watch::Sender::<Arc<crate::cluster::Inventory>>::default();
    let known = inventory.subscribe();
    let port =
        crate::bootstrap::port(blobs.clone(), move || Box::pin(std::future::ready(Ok(known.borrow().agents.clone()))));
    let (endpoint, tls) = (authority.endpoint_config()?, authority.server_config()?);
    let gate = Gate::open(udp, endpoint, tls, move |line| drop(attend.send(line)), port)?;
    let peers = Peers::new(me.clone(), vault.clone(), gate.endpoint(), authority.fingerprint());
    let cluster = Cluster::start(me, peers, (gateway.clone(), location.lease()), roster, (blobs.clone(), inventory));
    let (host, attendant) = (cluster.clone(), cluster.clone());
    gate.hand_coordinators_to(move |link| Box::pin(host.clone().admit(link)));
    tokio::spawn(async move {
        while let Some(line) = lines.recv().await {
            tokio::spawn(attendant.clone().attend(line));
        }
    });
    let (shared, running) = (Some(cluster.clone()), watch::Sender::new(None));
    let site =
        Arc::new(Site { stamp, directory, bound, addresses, authority, vault, blobs, gate, cluster: shared, running });
    site.follow_keys(&keys)?;

    let guide = cluster.clone();
    take_callers(options, &site, admin, move |incoming| drop(tokio::spawn(guide.clone().escort(incoming)))).await?;

    let stop = watch::Sender::new(false);
    tokio::spawn(notify_systemd(site.running.subscribe()));
    let mut terms = std::pin::pin!(take_turns(&site, &cluster, location, stop.subscribe()));
    let signalled = stop_signal()?;
    let ended = tokio::select! {
        ended = &mut terms => ended,
        ended = async {
            let ended = tokio::select! {
                ended = follow_keys(&site, cluster.roster(), keys) => ended,
                () = signalled => Ok(()),
            };
            stop.send_replace(true);
            ended
        } => ended.and(terms.await),
    };
    cluster.resign().await;
    // Before the agents' links, whose end the leader would take for theirs.
    cluster.peers.close();
    site.gate.close().await;
    ended
}

async fn take_turns(
    site: &Arc<Site>,
    cluster: &Arc<Cluster>,
    location: &Location,
    mut stop: watch::Receiver<bool>,
) -> Result<()> {
    loop {
        let (lease, store) = tokio::select! {
            biased;
            _ = stop.wait_for(|stop| *stop) => return Ok(()),
            won = cluster.elected() => won?,
        };
        tracing::info!("this coordinator leads the fleet");
        // All tasks, links and calls of a term end with its runtime.
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        let term = lead(site.clone(), cluster.clone(), (lease.clone(), store), location.history(), stop.clone());
        let ended = runtime.spawn(term).await;
        lease.abandon();
        cluster.set_desk(None);
        site.running.send_replace(None);
        // Time for commands that were under way to hear that the engine has stopped.
        tokio::time::sleep(Duration::from_millis(50)).await;
        spawn_blocking(move || runtime.shutdown_timeout(Duration::from_secs(1))).await?;
        cluster.resign().await;
        match ended? {
            Ok(()) => tracing::info!("{Deposed}"),
            Err(error) if error.is::<Deposed>() || error.is::<EtcdError>() => {
                tracing::warn!("its term is over: {error:#}");
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Waits for etcd, and sets a fleet up if it has none.
async fn find_keys(mut roster: watch::Receiver<Roster>, location: &Location, directory: &Path) -> Result<Keys> {
    loop {
        let seen = roster.borrow_and_update().clone();
        match seen {
            Roster { trouble: Some(refusal @ EtcdError::Refused(_)), .. } => bail!(refusal),
            Roster { trouble: None, keys: Some(json), .. } => return read_keys(&json),
            Roster { trouble: None, leader: None, .. } => block_in_place(|| set_up(location, directory))?,
            _ => {}
        }
        let _ = tokio::time::timeout(Duration::from_secs(1), roster.changed()).await;
    }
}

fn set_up(location: &Location, directory: &Path) -> Result<()> {
    let embedded = directory.join(store::FILE);
    ensure!(
        !embedded.try_exists()?,
        "it is empty, and {} has a fleet; `muster backup` and `muster restore --store` move that one",
        embedded.display()
    );
    let make = || -> Result<()> {
        let mut store = store::open(location, directory)?;
        if Keys::load(&mut *store)?.is_none() {
            pki::open(&mut *store, &Vault::open(&directory.join(KEY_FILE), false)?)?;
        }
        Ok(())
    };
    match make() {
        Err(error) if error.is::<Deposed>() || error.is::<store::etcd::Taken>() => Ok(()),
        Err(error) if matches!(error.downcast_ref(), Some(EtcdError::Unavailable(_))) => Ok(()),
        made => made,
    }
}

fn read_keys(json: &[u8]) -> Result<Keys> {
    Keys::from_json(json).context("cannot read the fleet's keys in etcd")
}

fn open_keys(keys: &Keys, path: &Path) -> Result<(Arc<Vault>, Authority)> {
    const NEXT: &str = "copy state.key there from the state directory of a coordinator of this fleet";
    ensure!(path.try_exists()?, "etcd holds a fleet, and its key {} is missing; {NEXT}", path.display());
    let vault = Vault::open(path, true)?;
    let authority = Authority::open(keys, &vault).ok();
    let authority =
        authority.with_context(|| format!("{} is not the key of the fleet in etcd; {NEXT}", path.display()))?;
    Ok((Arc::new(vault), authority))
}

/// Takes up each rotation of the CA.
async fn follow_keys(site: &Site, mut roster: watch::Receiver<Roster>, mut known: Keys) -> Result<()> {
    loop {
        let json = roster.borrow_and_update().keys.clone();
        if let Some(keys) = json.map(|json| read_keys(&json)).transpose()?.filter(|keys| *keys != known) {
            site.follow_keys(&keys).context("the keys in etcd have been replaced")?;
            known = keys;
        }
        roster.changed().await?;
    }
}
