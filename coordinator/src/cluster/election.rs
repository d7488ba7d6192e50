//! Being listed as a coordinator, and standing for leader.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use muster_shared::durable::Stored;
use tokio::time::{sleep, timeout};

use super::roster::MEMBERS;
use super::{Cluster, Roster, lock};
use crate::store::etcd::{Etcd, Lease};

const RETRY: Duration = Duration::from_millis(300);
/// How long one that lacks blobs, or does not know yet, lets the others go first.
const HANDICAP: Duration = Duration::from_secs(1);

impl Cluster {
    /// Keeps this coordinator listed until it wins. The term lasts as long as the lease.
    pub async fn elected(self: &Arc<Self>) -> Result<(Lease, Etcd)> {
        let cluster = self.clone();
        let standing = self.gateway.spawn(async move {
            loop {
                let trouble = match cluster.stand().await {
                    Ok(Some(won)) => return won,
                    Ok(None) => None,
                    Err(error) => Some(format!("{error:#}")),
                };
                cluster.resign().await;
                *lock(&cluster.standing) = Err(trouble);
                sleep(RETRY).await;
            }
        });
        let _stop = StopOnDrop(standing.abort_handle());
        Ok(standing.await?)
    }

    /// `None`: the lease ran out first.
    async fn stand(&self) -> Result<Option<(Lease, Etcd)>> {
        let lease = Lease::take(&self.gateway, self.lease_length).await?;
        *lock(&self.standing) = Ok(lease.clone());
        let campaign = async {
            let (key, record) = (self.gateway.key(&format!("{MEMBERS}{}", self.me.id)), self.me.to_json()?);
            let is_listed = |roster: &Roster| roster.members.contains(&self.me);
            // An etcd that has lost the fleet is left free for `muster restore`.
            let is_open = |roster: &Roster| {
                roster.keys.is_some() && roster.leader.as_ref().is_none_or(|leader| leader.id == self.me.id)
            };
            let (mut roster, mut is_unlisted) = (self.roster(), true);
            loop {
                if is_unlisted {
                    lease.put(&key, &record).await?;
                    roster.wait_for(is_listed).await.map(drop)?;
                }
                is_unlisted = !is_listed(&*roster.wait_for(|roster| is_open(roster) || !is_listed(roster)).await?);
                if is_unlisted {
                    continue;
                }
                let is_new = self.inventory.borrow().blobs.is_empty();
                if (is_new || self.is_behind.load(Ordering::Relaxed)) && !self.others().is_empty() {
                    sleep(HANDICAP).await;
                }
                if let Some(store) = Etcd::campaign(&self.gateway, &lease, &self.me.id).await? {
                    return Ok((lease.clone(), store));
                }
                let _ = timeout(RETRY, roster.changed()).await;
            }
        };
        lease.during(campaign).await.transpose()
    }

    /// Returns when the lease has run out, or etcd shows that its holder no longer leads.
    pub async fn deposed(&self, lease: &Lease) {
        let is_mine = |roster: &Roster| roster.leader.as_ref().is_some_and(|leader| leader.lease == lease.id());
        let mut roster = self.roster();
        let replaced = async {
            let _ = roster.wait_for(is_mine).await.map(drop);
            let _ = roster.wait_for(|roster| !is_mine(roster)).await.map(drop);
        };
        lease.during(replaced).await;
        lease.abandon();
    }

    /// Leaves the list, and the leader's place if it has that.
    pub async fn resign(&self) {
        let lease = lock(&self.standing).clone();
        if let Ok(lease) = lease {
            let _ = self.gateway.spawn(async move { lease.give_up().await }).await;
        }
    }
}

struct StopOnDrop(tokio::task::AbortHandle);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
