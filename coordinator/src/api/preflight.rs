//! What the clouds and the other coordinators are asked before a plan or a change. The engine cannot wait for them.

use futures_util::future::join_all;
use muster_shared::blob::Blob;
use muster_shared::names::Name;

use super::{Failure, Role};
use crate::daemon::{self, Daemon};
use crate::engine::{Proposal, Refusal};
use crate::fleet::cloud::CloudPool;
use crate::plan::cloud;
use crate::world::{Lifecycle, ServerRecord};

/// Refuses pools that could get no machine. Gives a warning for each that its cloud has not confirmed.
pub(super) async fn verify_pools(daemon: &Daemon, proposal: &Proposal, role: Role) -> Result<Vec<String>, Failure> {
    let Proposal::Fleet(fleet) = proposal else { return Ok(Vec::new()) };
    let pools: Vec<_> = fleet.cloud_pools().map(|(name, pool)| (name.clone(), pool.clone())).collect();
    if pools.is_empty() {
        return Ok(Vec::new());
    }
    let pools = daemon.engine.read(move |engine, _| {
        // Otherwise whoever may only plan could have any secret sent to an endpoint of theirs.
        let accounts = cloud::accounts(&engine.world);
        let (pools, unasked): (Vec<_>, Vec<_>) =
            pools.into_iter().partition(|(_, pool)| role == Role::Admin || accounts.contains_key(&pool.account.key()));
        let is_to_grow = |name: &Name, pool: &CloudPool| {
            let is_good = |server: &&ServerRecord| {
                server.pool == *name && server.lifecycle == Lifecycle::Ready && !server.is_outdated(pool)
            };
            engine.world.servers.values().filter(is_good).count() < pool.size
        };
        // A server whose agent is calling exists, so other credentials for the same project must see it.
        let witness = |name: &Name, pool: &CloudPool| {
            let mut online = engine
                .world
                .servers
                .iter()
                .filter(|(id, server)| server.pool == *name && engine.world.seen.presence.contains_key(*id));
            online
                .find(|(_, server)| {
                    server.account.is_same_cloud(&pool.account)
                        && server.account.credentials != pool.account.credentials
                })?
                .1
                .id
                .clone()
        };
        let pools = pools.into_iter().map(|(name, pool)| (is_to_grow(&name, &pool), witness(&name, &pool), name, pool));
        (pools.collect::<Vec<_>>(), unasked)
    });
    let (pools, unasked) = pools.await?;
    let verdicts = join_all(pools.iter().map(|(is_to_grow, witness, name, pool)| {
        daemon::clouds::verify(daemon, name, pool, *is_to_grow, witness.clone())
    }))
    .await;
    let unasked = unasked.iter().map(|(name, CloudPool { account, .. })| {
        let (provider, endpoint) = (&account.name, &account.endpoint);
        Ok(format!(
            "pool {name} is checked only when it is applied, which sends the credentials of {provider} to {endpoint}"
        ))
    });
    let doubts = verdicts.into_iter().filter_map(Result::transpose).chain(unasked);
    Ok(doubts.collect::<Result<_, _>>().map_err(Refusal::Conflict)?)
}

/// Refuses a new value for a cloud's credentials to which the fleet's servers would look deleted.
pub(super) async fn verify_secret(daemon: &Daemon, name: &Name, value: &[u8]) -> Result<(), Failure> {
    let secret = crate::fleet::SecretRef::Named(name.clone());
    let witnesses = daemon.engine.read(move |engine, _| {
        let world = &engine.world;
        let accounts = cloud::accounts(world).into_iter().filter(|(_, account)| account.credentials == secret);
        let of_account = |(key, account): (crate::world::AccountKey, &crate::fleet::cloud::Account)| {
            let servers = world.servers.iter().filter(|(id, server)| {
                let is_there = server.hindrance().is_none() || world.seen.presence.contains_key(*id);
                server.account.key() == key && server.lifecycle == Lifecycle::Ready && is_there
            });
            (account.clone(), servers.filter_map(|(_, server)| server.id.clone()).take(3).collect::<Vec<_>>())
        };
        accounts.map(of_account).collect::<Vec<_>>()
    });
    for (account, servers) in witnesses.await? {
        if daemon::clouds::is_other_project(daemon, &account, value, &servers).await {
            return Err(Refusal::Conflict(format!(
                "the new credentials do not see {} of provider {}, so nothing was set; for another project, make a new \
                 provider, secret and pool",
                muster_shared::text::some_of(&servers),
                account.name
            ))
            .into());
        }
    }
    Ok(())
}

/// So that the loss of one coordinator loses no blob of the fleet.
pub(super) async fn replicate(daemon: &Daemon, blobs: Vec<Blob>) -> Result<(), Failure> {
    let Some(cluster) = &daemon.cluster else { return Ok(()) };
    cluster.replicate(blobs).await.map_err(|error| Refusal::Conflict(format!("{error:#}")).into())
}

pub(super) async fn replicate_for(daemon: &Daemon, proposal: &Proposal) -> Result<(), Failure> {
    let (Some(_), Proposal::Fleet(fleet)) = (&daemon.cluster, proposal) else { return Ok(()) };
    let (files, commit) = (fleet.blobs().collect(), fleet.commit.clone());
    replicate(daemon, daemon.engine.read(move |engine, _| engine.new_blobs(files, commit.as_ref())).await?).await
}
