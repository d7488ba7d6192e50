//! Keeps a copy of the fleet's blobs on every coordinator.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, stream};
use muster_shared::blob::{Blob, Hash};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::peers::Asked;
use super::protocol::{self, Request};
use super::route::Way;
use super::{Cluster, lock};
use crate::world::World;

const MOST_AT_ONCE: usize = 16;
/// How long a copy that was read and found whole is sent without another look.
const STAYS_SOUND: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    /// Of all revisions and releases.
    pub blobs: Vec<Blob>,
    /// Those that anybody may fetch.
    pub agents: Vec<Blob>,
}

impl Inventory {
    pub fn of(world: &World) -> Self {
        Self { blobs: Vec::from_iter(world.blobs_in_use()), agents: crate::bootstrap::agents(world) }
    }
}

/// The first success, or every cause.
async fn first<T>(mut attempts: FuturesUnordered<impl Future<Output = Result<T>>>) -> Result<T> {
    let mut causes = Vec::new();
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok(success) => return Ok(success),
            Err(error) => causes.push(format!("{error:#}")),
        }
    }
    bail!(if causes.is_empty() { "no other coordinator is up".to_owned() } else { causes.join("; ") })
}

impl Cluster {
    /// The leader says what the fleet needs.
    pub fn publish(&self, inventory: Inventory) {
        if **self.inventory.borrow() != inventory {
            self.inventory.send_replace(Arc::new(inventory));
        }
    }

    /// At the start of a term. Even an inventory that is no news makes it look again for what it lacks.
    pub fn publish_anew(&self, inventory: Inventory) {
        self.inventory.send_replace(Arc::new(inventory));
    }

    /// Returns once this coordinator and one other have them on disk. The rest get them when they are in use.
    pub async fn replicate(&self, blobs: Vec<Blob>) -> Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        self.fetch_all(&blobs).await.context("the leader no longer has all the files; plan again")?;
        let (others, request) = (self.others(), Request::Hold(blobs));
        let asking = others.iter().map(|member| self.peers.ask(member, &request)).collect();
        first(asking).await.map(drop).map_err(|cause| {
            anyhow!("new files are accepted only once two coordinators hold them: {cause}; nothing was changed")
        })
    }

    pub async fn fetch_all(&self, blobs: &[Blob]) -> Result<()> {
        let lacking = block_in_place(|| Vec::from_iter(blobs.iter().copied().filter(|blob| !self.blobs.has(*blob))));
        self.fetch_each(lacking).await
    }

    /// Unlike [`Self::fetch_all`], it reads what it has to see that it is whole.
    pub(super) async fn hold(&self, mut blobs: Vec<Blob>) -> Result<()> {
        block_in_place(|| {
            lock(&self.promised).extend(blobs.iter().map(|blob| blob.hash));
            blobs.retain(|blob| !self.blobs.renew(*blob));
        });
        self.fetch_each(blobs).await
    }

    /// Tries them all, and gives the first failure.
    async fn fetch_each(&self, lacking: Vec<Blob>) -> Result<()> {
        let fetched = stream::iter(lacking).map(|blob| self.fetch(blob)).buffer_unordered(MOST_AT_ONCE);
        fetched.fold(Ok(()), |all: Result<()>, one| std::future::ready(all.and(one))).await
    }

    async fn fetch(&self, blob: Blob) -> Result<()> {
        let (mut sources, request) = (self.others(), &Request::Blob(blob));
        let fetch = async {
            loop {
                let asking = FuturesUnordered::new();
                for (place, member) in sources.iter().enumerate() {
                    asking.push(async move { anyhow::Ok((place, self.peers.ask(member, request).await?)) });
                }
                let (place, asked) = first(asking).await?;
                let source = sources.remove(place);
                match self.receive(blob, asked).await.context(source.name) {
                    Err(error) if !sources.is_empty() => tracing::warn!("cannot fetch {:.12}: {error:#}", blob.hash),
                    received => return received,
                }
            }
        };
        fetch.await.with_context(|| format!("cannot fetch {:.12}", blob.hash))
    }

    async fn receive(&self, blob: Blob, Asked { mut receive, .. }: Asked) -> Result<()> {
        let mut upload = self.blobs.upload()?;
        let mut buffer = vec![0; 256 << 10];
        while let Some(count) = receive.read(&mut buffer).await? {
            block_in_place(|| upload.write(&buffer[..count]))?;
        }
        ensure!(upload.so_far() == blob, "its copy is damaged");
        Ok(block_in_place(|| upload.finish()).map(drop)?)
    }

    /// With its size. A copy that is damaged is removed, and fetched again.
    pub(super) async fn sound_copy(&self, hash: Hash) -> Option<(File, u64)> {
        let inventory = self.inventory.borrow().clone();
        let blob = *inventory.blobs.iter().find(|blob| blob.hash == hash)?;
        // One at a time, so that a wave of nodes causes one reading.
        let mut verified = self.verified.lock().await;
        verified.retain(|_, at| at.elapsed() < STAYS_SOUND);
        let (path, is_verified) = (self.blobs.path(hash), verified.contains_key(&hash));
        let file = File::open(&path).ok()?;
        if !(self.blobs.has(blob) && (is_verified || block_in_place(|| self.blobs.renew(blob)))) {
            let _ = std::fs::remove_file(path);
            self.inventory.send_modify(|_| {});
            return None;
        }
        verified.entry(hash).or_insert_with(Instant::now);
        Some((file, blob.size))
    }

    pub(super) async fn follow_inventory(self: Arc<Self>) {
        loop {
            match self.way(&Request::Inventory).await {
                Ok(Way::Here(_)) => drop(self.desk.subscribe().wait_for(Option::is_none).await.map(drop)),
                Ok(Way::There(leader, Asked { mut receive, .. })) => {
                    let follow = async {
                        while let Ok(inventory) = protocol::read(&mut receive).await {
                            self.publish(inventory);
                        }
                    };
                    tokio::select! {
                        () = follow => {}
                        () = self.replaced(&leader) => {}
                    }
                }
                Err(_) => {}
            }
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// Fetches what the inventory has gained, and removes what it has lost.
    pub(super) async fn keep_blobs(self: Arc<Self>, mut inventory: watch::Receiver<Arc<Inventory>>) {
        let mut before = BTreeSet::new();
        // Until it has heard of one, it cannot know what it lacks or may remove.
        let _ = inventory.changed().await;
        loop {
            let latest = inventory.borrow_and_update().clone();
            let named: BTreeSet<Hash> = latest.blobs.iter().map(|blob| blob.hash).collect();
            let spent = std::mem::replace(&mut before, named.clone());
            self.collect(named, spent);

            let is_behind = block_in_place(|| !latest.blobs.iter().all(|blob| self.blobs.has(*blob)));
            self.is_behind.store(is_behind, Ordering::Relaxed);
            let mut has_warned = false;
            while is_behind && inventory.has_changed().is_ok_and(|has_changed| !has_changed) {
                match self.fetch_all(&latest.blobs).await {
                    Ok(()) => {
                        self.is_behind.store(false, Ordering::Relaxed);
                        break;
                    }
                    Err(error) if !std::mem::replace(&mut has_warned, true) => tracing::warn!("{error:#}"),
                    Err(_) => {}
                }
                let _ = timeout(RETRY, inventory.clone().changed()).await;
            }
            let _ = inventory.changed().await;
        }
    }

    /// On the leader the engine does this, in step with each apply.
    fn collect(&self, mut used: BTreeSet<Hash>, mut spent: BTreeSet<Hash>) {
        // Held throughout, so that nothing is promised between the choice of a file and its removal.
        let mut promised = lock(&self.promised);
        promised.retain(|hash| !used.contains(hash));
        spent.retain(|hash| !promised.contains(hash));
        used.extend(self.me.agent.iter().map(|(_, blob)| blob.hash));
        if self.desk.borrow().is_none()
            && let Err(error) = block_in_place(|| self.blobs.collect(&used, &spent))
        {
            tracing::warn!("cannot remove old blobs: {error}");
        }
    }

    /// For `muster status`.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        let alone = "only one coordinator is up, so no new file or release is accepted";
        let behind = "the leader lacks files of the fleet, and has not got them from another coordinator yet";
        let found = [(self.others().is_empty(), alone), (self.is_behind.load(Ordering::Relaxed), behind)];
        found.into_iter().filter(|(holds, _)| *holds).map(|(_, problem)| problem.to_owned())
    }
}
