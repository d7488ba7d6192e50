//! The floor under the agent's size and memory, for `scripts/bench`. It is no part of a release.
//!
//! It uses only tokio, quinn, rustls, sysinfo and tracing: it holds one connection, and sends a sample now and then.
//! It lies in this package so that it is built from the very same dependencies.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use sysinfo::{DiskRefreshKind, Disks, System};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [address, certificate] = &arguments[..] else { return Err("usage: bare-agent ADDRESS CERTIFICATE.der".into()) };

    let mut roots = rustls::RootCertStore::empty();
    roots.add(std::fs::read(certificate)?.into())?;
    let mut transport = quinn::TransportConfig::default();
    transport.keep_alive_interval(Some(Duration::from_secs(4)));
    let mut config = quinn::ClientConfig::with_root_certificates(Arc::new(roots))?;
    config.transport_config(Arc::new(transport));
    let endpoint = quinn::Endpoint::client(([0, 0, 0, 0], 0).into())?;
    let connection = endpoint.connect_with(config, address.parse()?, "bare.invalid")?.await?;
    tracing::info!("connected to {address}");

    let mut system = System::new()?;
    loop {
        system.refresh_memory();
        let disks = Disks::new_with_refreshed_list_specifics(DiskRefreshKind::nothing().with_storage())?;
        let free: u64 = disks.iter().map(sysinfo::Disk::available_space).sum();
        connection.send_datagram(format!("{} {free}", system.available_memory()).into())?;
        tokio::time::sleep(Duration::from_secs(30)).await;
    }
}
