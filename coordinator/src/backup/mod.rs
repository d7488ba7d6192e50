//! A whole fleet in one file: `muster backup` and `muster restore`.

pub mod archive;
mod restore;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use muster_shared::blob::Blob;
use muster_shared::names::Endpoint;

pub use self::restore::{act_as_owner_of, check_finished, restore};
use crate::pki::{Authority, Keys};
use crate::store::vault::Vault;
use crate::store::{Store, Write};
use crate::world::World;

/// The state key's file in a state directory.
pub const KEY_FILE: &str = "state.key";

/// A store's records at one moment.
#[derive(Default, Clone, PartialEq, Debug)]
pub struct Records(pub BTreeMap<String, Vec<u8>>);

impl Store for Records {
    fn range(&mut self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let within = self.0.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        Ok(within.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        for (key, value) in writes {
            match value {
                Some(value) => self.0.insert(key, value),
                None => self.0.remove(&key),
            };
        }
        Ok(())
    }
}

impl Records {
    pub fn of(store: &mut dyn Store) -> Result<Self> {
        Ok(Self(store.range("")?.into_iter().collect()))
    }

    pub fn check_key(&mut self, key_file: &[u8]) -> Result<()> {
        let keys = Keys::load(self)?.context("the fleet's keys are not among the records")?;
        Authority::open(&keys, &Vault::from_key_file(key_file).context("cannot read the state key")?).map(drop)
    }

    /// Reads them as a coordinator would that starts with this key file.
    pub fn open(&mut self, key_file: &[u8]) -> Result<World> {
        self.check_key(key_file)?;
        World::load(self)
    }
}

/// Reads a blob through, and says what is wrong with it.
pub fn check_blob(path: &Path, blob: Blob) -> Result<()> {
    let mut hasher = blake3::Hasher::new();
    match File::open(path).and_then(|file| hasher.update_reader(file).map(drop)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => bail!("blob {:.12} is missing", blob.hash),
        read => read.with_context(|| format!("blob {:.12} cannot be read", blob.hash))?,
    }
    ensure!(blob.hash == hasher.finalize().into(), "blob {:.12} is damaged", blob.hash);
    Ok(())
}

/// Why agents that know only these addresses would not find a coordinator on another host.
pub fn tied_to_this_host(addresses: &[Endpoint]) -> Option<String> {
    let own_name = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let label = |name: &str| name.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let is_own = |address: &Endpoint| {
        let host = address.as_str().rsplit_once(':').map_or("", |(host, _)| host.trim_matches(['[', ']']));
        match host.parse::<IpAddr>() {
            Ok(ip) => UdpSocket::bind((ip, 0)).is_ok(),
            Err(_) => [label(&own_name).as_str(), "localhost"].contains(&label(host).as_str()),
        }
    };
    addresses.iter().all(is_own).then(|| {
        let all = muster_shared::text::some_of(addresses);
        format!(
            "agents know only addresses of this host ({all}), and find another host only if it takes one of them over"
        )
    })
}

pub const ADVERTISE_A_NAME: &str =
    "add `--advertise NAME:PORT` to `muster serve`, with a DNS name that you can point elsewhere";

#[cfg(test)]
mod tests {
    #[test]
    fn one_address_that_is_not_this_hosts_is_enough() {
        let tied =
            |all: &[&str]| super::tied_to_this_host(&all.iter().map(|one| one.parse().unwrap()).collect::<Vec<_>>());
        let own = format!("{}:7447", nix::unistd::gethostname().unwrap().to_string_lossy());
        assert!(tied(&["127.0.0.1:7447", "localhost:7447", &own]).is_some());
        assert_eq!(tied(&["127.0.0.1:7447", "fleet-control.example.net:7447"]), None);
    }
}
