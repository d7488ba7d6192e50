//! The clients of the fleet's cloud accounts, and what is asked of them.

mod calls;
mod checks;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use muster_shared::names::Endpoint;

pub use calls::run;
pub use checks::{is_other_project, verify};

use super::Daemon;
use crate::fleet::cloud::Account;
use crate::outbound::is_loopback;
use crate::providers::cloud::{Client, CloudError};
use crate::store::vault::Sealed;
use crate::world::AccountKey;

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

/// Where a server of this account can find the coordinator. Its own loopback is not among them.
fn join_addresses(daemon: &Daemon, account: &Account) -> Vec<Endpoint> {
    let is_remote = |address: &Endpoint| address.as_str().rsplit_once(':').is_some_and(|(host, _)| !is_loopback(host));
    let advertised = || daemon.all_addresses().into_iter().filter(is_remote).collect();
    account.join_address.clone().map_or_else(advertised, |address| vec![address])
}
