//! What a cloud is asked before a pool or new credentials are accepted. None of it changes anything.

use std::time::Duration;

use muster_shared::names::Name;

use super::{client, join_addresses, new_client, permanent, unseal};
use crate::bootstrap;
use crate::daemon::Daemon;
use crate::fleet::cloud::{Account, CloudPool};
use crate::providers::cloud::{CloudError, ProviderId};

/// How long `plan` and `apply` wait for a cloud to confirm a pool's settings.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(10);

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

/// What would keep a pool from getting machines, found before any is created. `Ok` has what could not be found out.
pub async fn verify(
    daemon: &Daemon,
    name: &Name,
    pool: &CloudPool,
    is_to_grow: bool,
    witness: Option<ProviderId>,
) -> Result<Option<String>, String> {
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
