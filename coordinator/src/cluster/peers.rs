//! Links between coordinators: QUIC to the port for agents, on which both ends prove that they have the state key.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::select_ok;
use muster_shared::blob::Hash;
use muster_shared::names::Endpoint;
use muster_shared::transport;
use quinn::{Connection, RecvStream, SendStream, VarInt};
use tokio::time::timeout;

use super::protocol::{self, CAPABILITY, Hello, MAX_HELLO, Request};
use super::{Member, lock};
use crate::store::vault::Vault;

pub const ALPN: &[u8] = b"muster-coordinators/1";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const DIALER: &str = "a coordinator that dials";
const LISTENER: &str = "a coordinator that listens";

type Slot = Arc<tokio::sync::Mutex<Option<Connection>>>;

#[derive(Clone)]
pub struct Peers(Arc<Shared>);

struct Shared {
    me: Member,
    vault: Arc<Vault>,
    endpoint: quinn::Endpoint,
    ca: Mutex<Hash>,
    /// By the member's ID.
    dialed: Mutex<HashMap<String, Slot>>,
    accepted: Mutex<Vec<Connection>>,
    /// A link must outlive the term that first needs it.
    runtime: tokio::runtime::Handle,
}

impl Peers {
    pub fn new(me: Member, vault: Arc<Vault>, endpoint: quinn::Endpoint, ca: Hash) -> Self {
        let (dialed, accepted, runtime) = (Mutex::default(), Mutex::default(), tokio::runtime::Handle::current());
        Self(Arc::new(Shared { me, vault, endpoint, ca: Mutex::new(ca), dialed, accepted, runtime }))
    }

    pub fn set_ca(&self, ca: Hash) {
        *lock(&self.0.ca) = ca;
    }

    pub fn close(&self) {
        let dialed = Vec::from_iter(lock(&self.0.dialed).values().filter_map(|slot| slot.try_lock().ok()?.clone()));
        for link in dialed.iter().chain(&*lock(&self.0.accepted)) {
            link.close(0u32.into(), b"the coordinator is stopping");
        }
    }

    /// Gives the stream once the request is granted.
    pub(super) async fn ask(&self, member: &Member, request: &Request) -> Result<Asked> {
        let ask = async {
            let link = self.link(member).await?;
            let (mut send, mut receive) = link.open_bi().await?;
            protocol::write(&mut send, request).await?;
            protocol::granted(&mut receive).await?;
            anyhow::Ok(Asked { link, send, receive })
        };
        ask.await.with_context(|| member.name.clone())
    }

    async fn link(&self, member: &Member) -> Result<Connection> {
        let is_open = |link: &Connection| link.close_reason().is_none();
        let slot = {
            let mut dialed = lock(&self.0.dialed);
            let is_in_use = |slot: &Slot| slot.try_lock().map_or(true, |link| link.as_ref().is_some_and(is_open));
            dialed.retain(|_, slot| Arc::strong_count(slot) > 1 || is_in_use(slot));
            dialed.entry(member.id.clone()).or_default().clone()
        };
        let mut slot = slot.lock().await;
        if let Some(link) = slot.clone().filter(is_open) {
            return Ok(link);
        }
        let (peers, member) = (self.clone(), member.clone());
        let dialing = self.0.runtime.spawn(async move {
            let attempts = member.direct.iter().chain(&member.addresses).map(|address| peers.dial(address, &member.id));
            let attempts = Vec::from_iter(attempts.map(Box::pin));
            ensure!(!attempts.is_empty(), "it has no address");
            let silent = |_| anyhow!("no answer (is UDP open between the coordinators?)");
            anyhow::Ok(timeout(HANDSHAKE_TIMEOUT, select_ok(attempts)).await.map_err(silent)??.0)
        });
        Ok(slot.insert(dialing.await??).clone())
    }

    async fn dial(&self, address: &Endpoint, id: &str) -> Result<Connection> {
        let ca = *lock(&self.0.ca);
        let mut tls = transport::client_tls(ca, None)?;
        tls.alpn_protocols = vec![ALPN.to_vec()];
        let mut limits = quinn::TransportConfig::default();
        limits
            .max_idle_timeout(transport::IDLE_TIMEOUT.try_into().ok())
            .keep_alive_interval(Some(Duration::from_secs(2)))
            .max_concurrent_bidi_streams(0u32.into())
            .max_concurrent_uni_streams(0u32.into())
            // Each stream has a window of its own, so a node that has stopped reading holds up no other.
            .stream_receive_window((256u32 << 10).into());
        let mut config = transport::quic_client(tls)?;
        config.transport_config(Arc::new(limits));

        let is_v6 = self.0.endpoint.local_addr()?.is_ipv6();
        let target = tokio::net::lookup_host(address.as_str()).await?.find(|target| is_v6 || target.is_ipv4());
        let target = target.with_context(|| format!("{address} has no address of this coordinator's family"))?;
        let link = self.0.endpoint.connect_with(config, target, transport::SERVER_NAME)?.await?;
        let (mut send, mut receive) = link.open_bi().await?;
        protocol::write(&mut send, &self.hello(&link, DIALER)?).await?;
        let hello = self.check(&link, LISTENER, protocol::read_within(&mut receive, MAX_HELLO).await?)?;
        ensure!(hello.id == id, "{address} leads to {}", hello.name);
        Ok(link)
    }

    /// Gives the name of the coordinator at the other end.
    pub(super) async fn admit(&self, link: &Connection) -> Result<String> {
        let admit = async {
            let (mut send, mut receive) = link.accept_bi().await?;
            let hello = self.check(link, DIALER, protocol::read_within(&mut receive, MAX_HELLO).await?)?;
            protocol::write(&mut send, &self.hello(link, LISTENER)?).await?;
            anyhow::Ok(hello.name)
        };
        let name = timeout(HANDSHAKE_TIMEOUT, admit).await??;
        link.set_receive_window(VarInt::MAX);
        let mut accepted = lock(&self.0.accepted);
        accepted.retain(|link| link.close_reason().is_none());
        accepted.push(link.clone());
        Ok(name)
    }

    fn proof(&self, link: &Connection, role: &str) -> Result<Hash> {
        let mut binding = [0; 32];
        let exported = link.export_keying_material(&mut binding, b"EXPORTER-muster-coordinators", b"");
        exported.map_err(|_| anyhow!("the connection exports no keying material"))?;
        Ok(self.0.vault.fingerprint(role, &binding))
    }

    fn hello(&self, link: &Connection, role: &str) -> Result<Hello> {
        let Member { id, name, .. } = self.0.me.clone();
        Ok(Hello { capability: CAPABILITY, id, name, proof: self.proof(link, role)? })
    }

    fn check(&self, link: &Connection, role: &str, hello: Hello) -> Result<Hello> {
        // These compare in constant time.
        let [given, right] = [hello.proof, self.proof(link, role)?].map(|proof| blake3::Hash::from(proof.0));
        ensure!(given == right, "it does not have this fleet's state key");
        Ok(hello)
    }
}

pub(super) struct Asked {
    pub link: Connection,
    pub send: SendStream,
    pub receive: RecvStream,
}
