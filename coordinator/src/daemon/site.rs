//! What a coordinator has from its start to its stop, whether or not it leads.

use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use muster_shared::blob::Blob;
use muster_shared::names::Endpoint;
use muster_shared::stamp::Stamp;
use tokio::net::UnixListener;
use tokio::sync::watch;

use super::{Handle, Options, agent_path, sockets};
use crate::cluster::{self, Cluster};
use crate::links::Gate;
use crate::pki::{Authority, Keys};
use crate::store::blobs::Blobs;
use crate::store::vault::Vault;

pub struct Site {
    pub stamp: Stamp,
    pub directory: PathBuf,
    pub bound: SocketAddr,
    /// Where agents are told to find this coordinator.
    pub addresses: Vec<Endpoint>,
    pub authority: Authority,
    pub vault: Arc<Vault>,
    pub blobs: Blobs,
    pub gate: Arc<Gate>,
    pub cluster: Option<Arc<Cluster>>,
    /// The engine, while this coordinator leads.
    pub running: watch::Sender<Option<Handle>>,
}

impl Site {
    /// Of every coordinator that is up.
    pub fn all_addresses(&self) -> Vec<Endpoint> {
        self.cluster.as_ref().map_or_else(|| self.addresses.clone(), |cluster| cluster.addresses())
    }

    pub(super) fn follow_keys(&self, keys: &Keys) -> Result<()> {
        self.authority.follow(keys, &self.vault)?;
        let mut tls = self.authority.server_config()?;
        if let Some(cluster) = &self.cluster {
            tls.alpn_protocols.push(cluster::ALPN.to_vec());
            cluster.peers.set_ca(self.authority.fingerprint());
        }
        self.gate.set_tls(tls)
    }
}

/// What is opened once the fleet's keys are known to fit.
pub(super) struct Opened {
    pub blobs: Blobs,
    /// The agent that lies beside the coordinator.
    pub agent: Option<(Stamp, Blob)>,
    pub udp: UdpSocket,
    pub bound: SocketAddr,
    pub addresses: Vec<Endpoint>,
    pub admin: UnixListener,
}

impl Opened {
    pub fn new(options: &Options, directory: &std::path::Path, stamp: &Stamp) -> Result<Self> {
        let blobs = Blobs::open(&directory.join("blobs")).context("cannot open the blob directory")?;
        let udp = sockets::bind_udp(options.listen)?;
        let bound = udp.local_addr()?;
        let addresses =
            if options.advertise.is_empty() { sockets::own_addresses(bound)? } else { options.advertise.clone() };
        let admin_socket = sockets::admin_socket(options.state_dir.as_deref());
        let admin = sockets::bind_admin(&admin_socket)?;
        let agent = agent_beside(stamp, &blobs)
            .inspect_err(|why| tracing::warn!("{why:#}; `muster release add` registers an agent"));
        let advertised = addresses.iter().map(Endpoint::as_str).collect::<Vec<_>>().join(", ");
        tracing::info!(
            "listening on UDP {bound}, which agents are told is {advertised}; commands on {}",
            admin_socket.display()
        );
        Ok(Self { blobs, agent: agent.ok(), udp, bound, addresses, admin })
    }
}

fn agent_beside(own: &Stamp, blobs: &Blobs) -> Result<(Stamp, Blob)> {
    let path = agent_path()?;
    let binary = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let stamp = Stamp::of_agent(&binary).with_context(|| format!("{} is no agent", path.display()))?;
    if stamp.commit != own.commit {
        bail!(
            "{} is of commit {}, and this coordinator of {}",
            path.display(),
            stamp.commit.short(),
            own.commit.short()
        );
    }
    Ok((stamp, blobs.put(&binary).context("cannot store the agent binary")?))
}
