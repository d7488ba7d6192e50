//! What would keep a backup from bringing the fleet back. `muster doctor` asks the same.

use std::fs::File;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use muster_shared::blob::Blob;
use muster_shared::names::Endpoint;

/// Reads a blob through, and says what is wrong with it.
pub fn check_blob(path: &Path, blob: Blob) -> Result<()> {
    let found = match File::open(path).and_then(Blob::of_reader) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => bail!("blob {:.12} is missing", blob.hash),
        read => read.with_context(|| format!("blob {:.12} cannot be read", blob.hash))?,
    };
    ensure!(found == blob, "blob {:.12} is damaged", blob.hash);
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
