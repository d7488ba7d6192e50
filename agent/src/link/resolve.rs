//! From `host:port` to socket addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use muster_shared::names::Endpoint;

const MAX_ADDRESSES: usize = 16;

pub async fn resolve(endpoint: &Endpoint) -> Result<Vec<SocketAddr>> {
    if let Ok(literal) = endpoint.as_str().parse() {
        return Ok(vec![literal]);
    }
    let (host, port) = endpoint.as_str().rsplit_once(':').context("it has no port")?;
    let port = port.parse()?;
    // A static glibc would load the machine's NSS modules, which belong to another glibc and can crash it.
    let outside = if cfg!(target_feature = "crt-static") { getent(host).await? } else { None };
    let mut found: Vec<_> = match outside {
        Some(found) => found.into_iter().map(|ip| SocketAddr::new(ip, port)).collect(),
        None => tokio::net::lookup_host((host, port)).await.context("the name does not resolve")?.collect(),
    };
    ensure!(!found.is_empty(), "the name does not resolve");
    found.dedup();
    found.truncate(MAX_ADDRESSES);
    Ok(found)
}

/// `None` on a machine without `getent`, which has no NSS modules either.
async fn getent(host: &str) -> Result<Option<Vec<IpAddr>>> {
    let mut command = tokio::process::Command::new("getent");
    match command.args(["ahosts", host]).stdin(Stdio::null()).kill_on_drop(true).output().await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        output => Ok(Some(addresses_in(&String::from_utf8_lossy(&output.context("cannot run getent")?.stdout)))),
    }
}

fn addresses_in(listing: &str) -> Vec<IpAddr> {
    listing.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_machines_own_resolver_is_understood() {
        let found = getent("localhost").await.unwrap().expect("getent is installed");
        assert!(!found.is_empty() && found.iter().all(IpAddr::is_loopback), "{found:?}");
    }
}
