//! A term as the leader of several coordinators.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{mpsc, watch};
use tokio::task::block_in_place;
use tokio::time::sleep;

use super::term::Term;
use super::{Handle, Site, Unavailable, handle};
use crate::api::callers::Callers;
use crate::cluster::{Cluster, Desk, Inventory, Member};
use crate::engine::Engine;
use crate::pki::Keys;
use crate::store::Deposed;
use crate::store::etcd::{Etcd, Lease};
use crate::world::{EventKind, Now, World};

pub async fn lead(
    site: Arc<Site>,
    cluster: Arc<Cluster>,
    (lease, mut store): (Lease, Etcd),
    history: Option<Duration>,
    mut stop: watch::Receiver<bool>,
) -> Result<()> {
    let keys = block_in_place(|| Keys::load(&mut store))?.context(Deposed)?;
    site.follow_keys(&keys)?;
    let world = block_in_place(|| World::load(&mut store))?;
    // A wave must not fail for want of a blob that another coordinator has. What only a rollback needs can wait.
    let in_use = BTreeSet::from_iter(world.nodes.values().map(|node| node.revision));
    let newest = world.revisions.keys().next_back().copied();
    let mut needed = BTreeSet::new();
    for (number, revision) in world.revisions.iter() {
        if in_use.contains(number) || *number == world.control.stable || Some(*number) == newest {
            needed.extend(revision.fleet.blobs().chain(revision.agent.binaries.values().copied()));
        }
    }
    let needed = Vec::from_iter(needed);
    tokio::select! {
        _ = cluster.fetch_all(&needed) => {}
        () = cluster.deposed(&lease) => return Ok(()),
        _ = async { stop.wait_for(|stop| *stop).await.map(drop) } => return Ok(()),
    }
    cluster.publish_anew(Inventory::of(&world));

    let (handle, inbox) = handle::channel();
    let start = || Engine::start(world, site.stamp.commit.clone(), site.authority.fleet(), site.vault.clone());
    let (mut engine, now) = (block_in_place(start), inbox.now());
    let message = format!("coordinator {} ({}) leads", cluster.me.name, cluster.me.commit.short());
    engine.world.record(now, EventKind::Coordinator, None, None, &message);
    let members = cluster.members();
    introduce(&site, &members)(&mut engine, now);

    tokio::spawn(follow_members(site.clone(), cluster.clone(), handle.clone(), members));
    tokio::spawn(publish_inventory(cluster.clone(), handle.clone()));
    if let Some(history) = history {
        let (gateway, lease) = (cluster.gateway.clone(), lease.clone());
        cluster.gateway.spawn(async move { lease.during(gateway.compact_every(history)).await });
    }
    let ((attend, lines), (commands, callers)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    cluster.set_desk(Some(Desk { lines: attend, commands }));
    site.running.send_replace(Some(handle.clone()));
    let term = Term {
        engine,
        channel: (handle, inbox),
        store: Box::new(store),
        maintenance_key: keys.maintenance_key(&site.vault)?,
        lease: Some(lease.clone()),
        lines,
        callers: Callers(callers),
    };
    let end = async {
        tokio::select! {
            () = cluster.deposed(&lease) => {}
            _ = async { stop.wait_for(|stop| *stop).await.map(drop) } => {}
        }
        cluster.set_desk(None);
    };
    term.run(site.clone(), end).await
}

fn introduce(site: &Site, members: &[Member]) -> impl FnOnce(&mut Engine, Now) + use<> {
    let commits: Vec<_> = members.iter().map(|member| member.commit.clone()).collect();
    let agents = members.iter().filter_map(|member| member.agent.clone());
    let agents: Vec<_> = agents.filter(|(_, blob)| site.blobs.has(*blob)).collect();
    move |engine, now| engine.follow_coordinators(&commits, agents, now)
}

async fn follow_members(
    site: Arc<Site>,
    cluster: Arc<Cluster>,
    engine: Handle,
    mut known: Vec<Member>,
) -> Result<(), Unavailable> {
    let (mut roster, mut told) = (cluster.roster(), BTreeSet::from_iter(cluster.addresses()));
    loop {
        roster.mark_unchanged();
        let (members, addresses) = (cluster.members(), cluster.addresses());
        let came = members.iter().filter(|member| !known.contains(member)).map(|member| (member, "is up"));
        let went = known.iter().filter(|member| !members.contains(member)).map(|member| (member, "is gone"));
        let word =
            |(member, what): (&Member, _)| format!("coordinator {} ({}) {what}", member.name, member.commit.short());
        let news: Vec<_> = went.chain(came).map(word).collect();
        // An address that is dead costs a node little, and telling it costs a write on each.
        let is_wider = addresses.iter().any(|address| !told.contains(address));
        told = addresses.iter().cloned().collect();
        let update = move |engine: &mut Engine, now| {
            news.iter().for_each(|message| engine.world.record(now, EventKind::Coordinator, None, None, message));
            if is_wider {
                engine.tell_addresses(&addresses);
            }
        };
        engine.tell(update).await?;
        engine.tell(introduce(&site, &members)).await?;

        let agents = Vec::from_iter(members.iter().filter_map(|member| Some(member.agent.as_ref()?.1)));
        if !agents.iter().all(|agent| site.blobs.has(*agent)) {
            if let Err(error) = cluster.fetch_all(&agents).await {
                tracing::warn!("cannot get another coordinator's agent: {error:#}");
            }
            engine.tell(introduce(&site, &members)).await?;
        }
        known = members;
        if roster.changed().await.is_err() {
            return Ok(());
        }
    }
}

async fn publish_inventory(cluster: Arc<Cluster>, engine: Handle) -> Result<(), Unavailable> {
    let (mut versions, mut before) = (engine.version(), None);
    while versions.changed().await.is_ok() {
        let look = engine.read(move |engine, _| {
            // Revisions never change, so this tells cheaply whether their blobs may have.
            let world = &engine.world;
            let releases = Vec::from_iter(world.releases.values().map(|release| release.blob));
            let marks = Some((Vec::from_iter(world.revisions.keys().copied()), releases, world.control.stable));
            ((marks != before).then(|| Inventory::of(world)), marks)
        });
        let inventory;
        (inventory, before) = look.await?;
        inventory.into_iter().for_each(|inventory| cluster.publish(inventory));
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
