//! Muster's nftables table, by way of `nft`.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use muster_shared::desired::FIREWALL_TABLE;
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType};

use super::events::Readiness;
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
pub struct Monitor {
    socket: OwnedFd,
    readiness: Readiness,
}

impl Monitor {
    pub fn new() -> io::Result<Self> {
        // NFNLGRP_NFTABLES is group 7.
        const GROUPS: u32 = 1 << 6;
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkNetFilter)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(0, GROUPS))?;
        Ok(Self { readiness: Readiness::of(socket.try_clone()?)?, socket })
    }

    /// Never returns if there is no monitor. Safe to cancel.
    pub async fn changed(monitor: Option<&Self>) {
        let Some(monitor) = monitor else { return std::future::pending().await };
        loop {
            monitor.readiness.wait().await;
            let (mut message, mut is_ours) = (vec![0; 8 << 10], false);
            loop {
                is_ours |= match socket::recv(monitor.socket.as_raw_fd(), &mut message, MsgFlags::empty()) {
                    // Each message names its table. Those of Kubernetes and fail2ban change all the time.
                    Ok(length) => {
                        message[..length].windows(FIREWALL_TABLE.len()).any(|word| word == FIREWALL_TABLE.as_bytes())
                    }
                    Err(Errno::ENOBUFS) => true,
                    Err(_) => break,
                };
            }
            if is_ours {
                return;
            }
        }
    }
}
