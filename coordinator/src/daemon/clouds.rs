//! Runs the engine's calls to clouds, each by itself, so that a cloud that is down holds up no other.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use muster_shared::names::{Endpoint, Name};
use muster_shared::token::JoinToken;

use super::Daemon;
use crate::bootstrap;
use crate::engine::{Bootstrap, Call, CloudAnswer, CloudJob, Listing};
use crate::fleet::cloud::{Account, CloudPool};
use crate::metrics::count_cloud_call;
use crate::outbound::is_loopback;
use crate::providers::cloud::{Client, CloudError, FloatingIp, Order, ProviderId, Server};
use crate::store::vault::Sealed;
use crate::world::{AccountKey, FloatingSource, Lifecycle};

/// How long `plan` and `apply` wait for a cloud to confirm a pool's settings.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(10);

type Result<T> = std::result::Result<T, CloudError>;

/// One client for each account, with the credentials that it was made from.
#[derive(Default)]
pub struct Clients(Mutex<BTreeMap<AccountKey, (Sealed, Arc<Client>)>>);

fn permanent(error: impl std::fmt::Display) -> CloudError {
    CloudError::Permanent(format!("{error:#}"))
}

fn unseal(daemon: &Daemon, sealed: &Sealed) -> Result<String> {
    String::from_utf8(daemon.vault.unseal(sealed).map_err(permanent)?).map_err(|_| permanent("the secret is not text"))
}

fn client(daemon: &Daemon, account: &Account, credentials: Option<&Sealed>) -> Result<Arc<Client>> {
    let credentials = credentials.ok_or_else(|| permanent(account.credentials.missing()))?;
    let mut clients = daemon.clouds.0.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, client)) = clients.get(&account.key()).filter(|(made_from, _)| made_from == credentials) {
        return Ok(client.clone());
    }
    let client = Arc::new(new_client(daemon, account, &unseal(daemon, credentials)?)?);
    clients.insert(account.key(), (credentials.clone(), client.clone()));
    Ok(client)
}

fn new_client(daemon: &Daemon, account: &Account, credentials: &str) -> Result<Client> {
    Client::new(account, credentials.trim(), &format!("{:.12}", daemon.authority.fleet()))
}

/// Whether the cloud takes these credentials, and says that it has none of these servers.
pub async fn is_other_project(daemon: &Daemon, account: &Account, credentials: &[u8], servers: &[ProviderId]) -> bool {
    let ask = async {
        let client = new_client(daemon, account, &String::from_utf8_lossy(credentials))?;
        for id in servers {
            if client.server(id).await?.is_some() {
                return Ok(false);
            }
        }
        Ok::<_, CloudError>(!servers.is_empty())
    };
    matches!(tokio::time::timeout(VERIFY_TIMEOUT, ask).await, Ok(Ok(true)))
}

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

/// Where a server of this account can find the coordinator. Its own loopback is not among them.
fn join_addresses(daemon: &Daemon, account: &Account) -> Vec<Endpoint> {
    let is_remote = |address: &Endpoint| address.as_str().rsplit_once(':').is_some_and(|(host, _)| !is_loopback(host));
    let advertised = || daemon.all_addresses().into_iter().filter(is_remote).collect();
    account.join_address.clone().map_or_else(advertised, |address| vec![address])
}

/// What would keep a pool from getting machines, found before any is created. `Ok` has what could not be found out.
pub async fn verify(
    daemon: &Daemon,
    name: &Name,
    pool: &CloudPool,
    is_to_grow: bool,
    witness: Option<ProviderId>,
) -> std::result::Result<Option<String>, String> {
    if join_addresses(daemon, &pool.account).is_empty()
        && pool.ssh.as_ref().is_none_or(|ssh| ssh.join_address.is_none())
    {
        return Err(format!(
            "pool {name}: its machines could not reach this coordinator, which advertises only loopback; \
             start it with --advertise HOST:PORT, or set `join_address` on provider {}",
            pool.account.name
        ));
    }
    let secrets = [Some(pool.account.credentials.clone()), pool.user_data.clone()];
    let read = daemon.engine.read(|engine, _| {
        (secrets.map(|secret| engine.world.sealed(&secret?).cloned()), engine.world.seen.mask.clone())
    });
    let ([credentials, user_data], mask) = read.await.map_err(|error| error.to_string())?;
    let verify = async {
        if let Some(own) = user_data.filter(|_| pool.ssh.is_none()) {
            bootstrap::check_own(&unseal(daemon, &own)?).map_err(permanent)?;
        }
        if let Some(id) = witness
            && client(daemon, &pool.account, credentials.as_ref())?.server(&id).await?.is_none()
        {
            return Err(permanent(format!(
                "the new credentials do not see its server {id}; for another project, make a new pool"
            )));
        }
        if is_to_grow { client(daemon, &pool.account, credentials.as_ref())?.verify(pool).await } else { Ok(()) }
    };
    let unchecked = |why: &str| {
        Ok(Some(format!("pool {name} could not be checked with {}: {}", pool.account.cloud, mask.hide(why))))
    };
    match tokio::time::timeout(VERIFY_TIMEOUT, verify).await {
        Ok(Ok(())) => Ok(None),
        Ok(Err(CloudError::Permanent(why))) => Err(format!("pool {name}: {}; nothing was created", mask.hide(&why))),
        Ok(Err(error)) => unchecked(&error.to_string()),
        Err(_) => unchecked("it did not answer"),
    }
}
