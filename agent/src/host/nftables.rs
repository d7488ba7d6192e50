//! Muster's nftables table, by way of `nft`.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use muster_shared::desired::FIREWALL_TABLE;
use nix::sys::socket::SockProtocol;

use super::events::Netlink;
use super::process::{self, Process};

pub const PROGRAM: &str = "nft";
const TIMEOUT: Duration = Duration::from_secs(60);

/// The table as the kernel has it. `None` if it has none, or there is no nft that could have loaded one.
pub fn listing() -> Result<Option<String>> {
    let arguments = ["--stateless", "--numeric", "list", "table", "inet", FIREWALL_TABLE];
    match Process::new(PROGRAM, arguments, TIMEOUT).keep_output(16 << 20).run() {
        Err(error) if process::is_missing(&error) || error.to_string().contains("No such file or directory") => {
            Ok(None)
        }
        listing => listing.map(Some),
    }
}

pub fn check(file: &Path) -> Result<()> {
    Process::new(PROGRAM, ["--check".as_ref(), "--file".as_ref(), file], TIMEOUT).run().map(drop)
}

/// The kernel takes all of the file or nothing.
pub fn load(file: &Path) -> Result<()> {
    Process::new(PROGRAM, ["--file".as_ref(), file], TIMEOUT).run().map(drop)
}

pub fn delete() -> Result<()> {
    Process::new(PROGRAM, ["delete", "table", "inet", FIREWALL_TABLE], TIMEOUT).run().map(drop)
}

/// The kernel's news of changes to the table.
pub struct Monitor(Netlink);

impl Monitor {
    pub fn new() -> io::Result<Self> {
        // NFNLGRP_NFTABLES is group 7.
        Netlink::subscribe(SockProtocol::NetlinkNetFilter, 1 << 6).map(Self)
    }

    /// Never returns if there is no monitor. Safe to cancel.
    pub async fn changed(monitor: Option<&Self>) {
        let Some(Self(news)) = monitor else { return std::future::pending().await };
        // Each message names its table. Those of Kubernetes and fail2ban change all the time.
        news.wait_for(|message| message.windows(FIREWALL_TABLE.len()).any(|word| word == FIREWALL_TABLE.as_bytes()))
            .await;
    }
}
