//! Runs the engine's calls to clouds, each by itself, so that a cloud that is down holds up no other.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use muster_shared::names::Name;
use muster_shared::token::JoinToken;

use super::{Result, client, join_addresses, permanent, unseal};
use crate::bootstrap;
use crate::daemon::Daemon;
use crate::engine::{Bootstrap, Call, CloudAnswer, CloudJob, Listing};
use crate::fleet::cloud::Account;
use crate::metrics::count_cloud_call;
use crate::providers::cloud::{Client, FloatingIp, Order, ProviderId, Server};
use crate::world::{FloatingSource, Lifecycle};

pub async fn run(daemon: Arc<Daemon>, CloudJob { account, credentials, call }: CloudJob) {
    let client = || client(&daemon, &account, credentials.as_ref());
    let started = Instant::now();
    let answer = match call {
        Call::List { expected, with_addresses, tidy, began } => {
            CloudAnswer::Listed(async { list(&*client()?, &expected, with_addresses, tidy, began).await }.await)
        }
        Call::Create { order, bootstrap } => {
            let (node, token) = (order.node.clone(), bootstrap.secret.hash());
            CloudAnswer::Created {
                node,
                token,
                result: async { create(&daemon, &*client()?, &account, order, bootstrap).await }.await,
            }
        }
        Call::ShutDown(node, id) => {
            let result = async { client()?.shut_down(&id, &node).await }.await;
            CloudAnswer::Stopped { node, lifecycle: Lifecycle::ShuttingDown, result }
        }
        Call::Delete { node, id, power_off } => {
            let delete = async {
                let client = client()?;
                if power_off && let Err(error) = client.power_off(&id, &node).await {
                    tracing::info!("cannot power {id} off, so it is deleted as it is: {error}");
                }
                client.delete(&id, &node).await
            };
            let result = delete.await;
            CloudAnswer::Stopped { node, lifecycle: Lifecycle::Deleting, result }
        }
        Call::DeleteDuplicate(node, id) => {
            let result = async { client()?.delete(&id, &node).await }.await;
            CloudAnswer::DuplicateDeleted(id, result)
        }
        Call::Acquire(vip, source) => {
            let result = async { acquire(&*client()?, &vip, &source).await }.await;
            CloudAnswer::Acquired(vip, source, result)
        }
        Call::Sweep { vip, keep } => {
            let result = async { sweep(&*client()?, &vip, &keep).await }.await;
            CloudAnswer::Swept(vip, result)
        }
    };
    let took = started.elapsed();
    let tell = daemon.engine.tell(move |engine, now| {
        count_cloud_call(&engine.world, &account, &answer, took);
        engine.cloud_answered(&account, answer, now);
    });
    // If the coordinator is stopping, the stored intent makes the next start find out what came of it.
    let _ = tell.await;
}

async fn list(
    client: &Client,
    expected: &[ProviderId],
    with_addresses: bool,
    tidy: bool,
    began: Duration,
) -> Result<Listing> {
    let mut servers = client.servers().await?;
    let listed: std::collections::BTreeSet<_> = servers.iter().map(|server| server.id.clone()).collect();
    for id in expected.iter().filter(|id| !listed.contains(id)) {
        servers.extend(client.server(id).await?);
    }
    if tidy && let Err(error) = client.tidy().await {
        tracing::info!("cannot delete Muster's empty groups: {error}");
    }
    // They are only looked at for leftovers, and a token may have no right to them.
    let addresses = if with_addresses { client.floating_ips().await.ok() } else { None };
    Ok(Listing { began, servers, addresses })
}

async fn create(
    daemon: &Daemon,
    client: &Client,
    account: &Account,
    order: Order,
    bootstrap: Bootstrap,
) -> Result<Server> {
    let Bootstrap { secret, agents, own, is_own_only } = bootstrap;
    let mut user_data = own.map(|own| unseal(daemon, &own)).transpose()?;
    if !is_own_only {
        let token =
            JoinToken { addresses: join_addresses(daemon, account), ca: daemon.authority.fingerprint(), secret };
        if token.addresses.is_empty() {
            return Err(permanent("the coordinator advertises only loopback, which no server can reach"));
        }
        let agents = bootstrap::digests(daemon, agents).await.map_err(permanent)?;
        user_data = Some(bootstrap::user_data(&token, &agents, user_data.as_deref()).map_err(permanent)?);
    }
    client.create(&Order { user_data, ..order }).await
}

async fn acquire(client: &Client, vip: &Name, source: &FloatingSource) -> Result<FloatingIp> {
    match &source.adopt {
        None => client.create_floating_ip(vip, &source.zone).await,
        Some(name) => client
            .find_floating_ip(name)
            .await?
            .ok_or_else(|| permanent(format!("{} has no floating IP {name:?}", source.account.cloud))),
    }
}

async fn sweep(client: &Client, vip: &Name, keep: &[IpAddr]) -> Result<Vec<FloatingIp>> {
    let mut unused = client.floating_ips().await?;
    unused.retain(|ip| ip.made_for.as_ref() == Some(vip) && !keep.contains(&ip.address));
    for ip in &unused {
        client.release_floating_ip(ip).await?;
    }
    Ok(unused)
}
