//! A coordinator that follows a test's script, over real QUIC.
//!
//! It is for what the real one never does (an older generation, a truncated binary, frames from the future), and for
//! watching an agent's own way out of a fault, which the real one would cut short by taking the rollout back.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use muster_shared::blob::{self, Blob, Hash};
use muster_shared::desired::{Desired, FileSpec, Generation, Header, Release, Resource};
use muster_shared::exports::Record;
use muster_shared::identity::{PublicKey, fingerprint};
use muster_shared::names::NodeId;
use muster_shared::report::{Status, Upgrade};
use muster_shared::token::{JoinToken, Secret};
use muster_shared::transport;
use muster_shared::wire::{self, Greeting, Join, Joined, MAX_FRAME, Message, Refusal, Welcome};
use quinn::{RecvStream, SendStream};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, PKCS_ED25519};
use tokio::sync::{mpsc, oneshot};

use crate::wait_for;

/// What the stand-in is to do, and what it has heard.
#[derive(Default)]
pub struct Script {
    /// Sent at the start of each session in which the agent does not hold it.
    pub desired: Option<Desired>,
    pub blobs: HashMap<Hash, Arc<[u8]>>,
    /// Ignore new connections.
    pub deaf: bool,
    /// The next certificate has expired already.
    pub issue_expired: bool,
    /// The next welcome is followed by a request to renew.
    pub renew: bool,
    /// The answer to every greeting, in place of a welcome.
    pub turn_away: Option<Message>,
    /// The next transfer hangs for good after this many chunks.
    pub stall_after: Option<usize>,

    pub joins: Vec<Join>,
    pub greetings: Vec<Greeting>,
    /// The blob and offset of each `FetchPacked`.
    pub fetches: Vec<(Hash, u64)>,
    pub statuses: Vec<Status>,
    pub exports: Vec<Vec<Record>>,
    /// Of the latest session.
    pub upgrade: Option<Upgrade>,
    /// The reasons with which agents closed connections.
    pub farewells: Vec<String>,
    session: Option<mpsc::UnboundedSender<Vec<u8>>>,
    connections: Vec<quinn::Connection>,
    generation: u64,
}

impl Script {
    /// The commit that runs, once its launcher has kept it.
    pub fn settled_commit(&self) -> Option<&str> {
        self.upgrade
            .as_ref()
            .filter(|upgrade| !upgrade.on_trial)
            .and(self.greetings.last())
            .map(|last| last.commit.as_str())
    }

    /// The last status, if it is a verdict on the desired state.
    pub fn verdict(&self) -> Option<&Status> {
        let generation = self.desired.as_ref()?.header.generation;
        self.statuses
            .last()
            .filter(|last| last.busy.is_none() && last.about.is_some_and(|about| about.generation == generation))
    }
}

struct Shared {
    script: Mutex<Script>,
    issuer: Issuer<'static, KeyPair>,
    ca: Vec<u8>,
}

impl Shared {
    fn script(&self) -> MutexGuard<'_, Script> {
        self.script.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct StandIn {
    shared: Arc<Shared>,
    pub token: JoinToken,
    _stop: oneshot::Sender<()>,
}

impl StandIn {
    pub fn start() -> Self {
        Self::start_on([127, 0, 0, 1].into())
    }

    pub fn start_on(ip: std::net::IpAddr) -> Self {
        let (ca_key, key) =
            (KeyPair::generate_for(&PKCS_ED25519).unwrap(), KeyPair::generate_for(&PKCS_ED25519).unwrap());
        let mut ca = CertificateParams::default();
        ca.distinguished_name.push(DnType::CommonName, "stand-in CA");
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca_certificate = ca.self_signed(&ca_key).unwrap().der().clone();
        let issuer = Issuer::new(ca, ca_key);
        let own =
            CertificateParams::new([transport::SERVER_NAME.to_owned()]).unwrap().signed_by(&key, &issuer).unwrap();
        let chain = vec![own.der().clone(), ca_certificate.clone()];
        let config = transport::server(vec![ca_certificate.clone()], chain, key.serialize_der().try_into().unwrap());

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let endpoint = runtime.block_on(async { quinn::Endpoint::server(config.unwrap(), (ip, 0).into()) }).unwrap();
        let addresses = vec![endpoint.local_addr().unwrap().to_string().parse().unwrap()];
        let shared = Arc::new(Shared { script: Mutex::default(), issuer, ca: ca_certificate.to_vec() });
        runtime.spawn(accept(endpoint, shared.clone()));
        let (stop, stopped) = oneshot::channel();
        std::thread::spawn(move || runtime.block_on(stopped));
        Self {
            shared,
            token: JoinToken { addresses, ca: fingerprint(&ca_certificate), secret: Secret([1; 16]) },
            _stop: stop,
        }
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.shared.script()
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, condition: impl Fn(&Script) -> bool) {
        wait_for(what, || condition(&self.script()));
    }

    /// Closes every connection, as a coordinator does that stops.
    pub fn hang_up(&self) {
        self.script().connections.drain(..).for_each(|connection| connection.close(0u32.into(), b"stopping"));
    }

    /// Writes bytes into the current session, if there is one.
    pub fn send(&self, bytes: Vec<u8>) {
        let _ = self.script().session.as_ref().map(|session| session.send(bytes));
    }

    pub fn offer(&self, content: &[u8]) -> Blob {
        let blob = Blob::of(content);
        self.script().blobs.insert(blob.hash, content.into());
        blob
    }

    /// A file whose content the agent has to fetch.
    pub fn file(&self, path: &str, content: impl AsRef<[u8]>) -> Resource {
        Resource::File(FileSpec {
            path: path.parse().unwrap(),
            content: self.offer(content.as_ref()),
            mode: None,
            owner: None,
            group: None,
            validate: None,
            triggers: Vec::new(),
            on_remove: Default::default(),
            sensitive: false,
            before_packages: false,
        })
    }

    /// Sends a state of the next generation and revision.
    pub fn want(&self, resources: Vec<Resource>, agent: Option<Release>) -> Desired {
        let counter = {
            let mut script = self.script();
            script.generation += 1;
            script.generation
        };
        let confirm_timeout = Duration::from_secs(60);
        let digest = wire::digest(true, confirm_timeout, agent.as_ref(), &resources);
        let header = Header {
            generation: Generation { epoch: 1, counter },
            digest,
            revision: counter,
            enforce: true,
            confirm_timeout,
        };
        let desired = Desired { header, agent, resources, inline: Default::default() };
        self.script().desired = Some(desired.clone());
        self.send(wire::frames(&desired).unwrap());
        desired
    }

    /// A release of these bytes, whatever they are.
    pub fn release(&self, commit: &str, binary: &Path, trial_seconds: u64) -> Release {
        Release {
            commit: commit.parse().unwrap(),
            arch: std::env::consts::ARCH.parse().unwrap(),
            binary: Some(self.offer(&std::fs::read(binary).unwrap())),
            trial_timeout: Duration::from_secs(trial_seconds),
            asked_in: 1,
        }
    }
}

async fn accept(endpoint: quinn::Endpoint, shared: Arc<Shared>) {
    while let Some(incoming) = endpoint.accept().await {
        if shared.script().deaf {
            incoming.ignore();
            continue;
        }
        let shared = shared.clone();
        tokio::spawn(async move {
            let Ok(connection) = incoming.await else { return };
            shared.script().connections.push(connection.clone());
            while let Ok((send, receive)) = connection.accept_bi().await {
                tokio::spawn(answer(shared.clone(), send, receive));
            }
            if let Some(quinn::ConnectionError::ApplicationClosed(close)) = connection.close_reason() {
                shared.script().farewells.push(String::from_utf8_lossy(&close.reason).into_owned());
            }
        });
    }
}

struct NodeKey(PublicKey);

impl rcgen::PublicKeyData for NodeKey {
    fn der_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &PKCS_ED25519
    }
}

fn node() -> NodeId {
    NodeId::from_bytes([1; 6])
}

async fn answer(shared: Arc<Shared>, mut send: SendStream, mut receive: RecvStream) -> Result<()> {
    wire::read_hello(&mut receive).await?;
    // As a coordinator from the future would begin.
    send.write_all(&[b"MSTR".as_slice(), &u32::MAX.to_be_bytes(), &Message::Unknown(60_000).encode()?].concat())
        .await?;
    let reply = match wire::read(&mut receive, MAX_FRAME).await?.context("an empty stream")? {
        Message::Join(join) => {
            let mut params = CertificateParams::default();
            if std::mem::take(&mut shared.script().issue_expired) {
                params.not_after = rcgen::date_time_ymd(2001, 1, 1);
            }
            let certificate = params.signed_by(&NodeKey(join.key), &shared.issuer)?.der().to_vec();
            shared.script().joins.push(join);
            Message::Joined(Joined {
                node: node(),
                certificate,
                expires_at: params.not_after.unix_timestamp(),
                authorities: vec![shared.ca.clone()],
            })
        }
        Message::Greeting(greeting) => return converse(&shared, greeting, send, receive).await,
        Message::Confirm(number) => Message::Confirmed(number),
        Message::FetchPacked((hash, offset)) => return transfer(&shared, hash, offset, send).await,
        _ => Message::Refused(Refusal { reason: "not in the script".into(), permanent: false }),
    };
    Ok(wire::write(&mut send, &reply).await?)
}

async fn transfer(shared: &Shared, hash: Hash, offset: u64, mut send: SendStream) -> Result<()> {
    let (content, stall_after) = {
        let mut script = shared.script();
        script.fetches.push((hash, offset));
        (script.blobs.get(&hash).cloned().context("no such blob")?, script.stall_after.take())
    };
    wire::write(&mut send, &Message::Sending(content.len() as u64)).await?;
    for (sent, chunk) in content[offset as usize..].chunks(blob::CHUNK).enumerate() {
        if stall_after == Some(sent) {
            std::future::pending::<()>().await;
        }
        wire::write(&mut send, &blob::pack(chunk).map_or_else(|| Message::Chunk(chunk.into()), Message::PackedChunk))
            .await?;
    }
    Ok(())
}

async fn converse(shared: &Shared, greeting: Greeting, mut send: SendStream, mut receive: RecvStream) -> Result<()> {
    let (outbox, mut queued) = mpsc::unbounded_channel();
    {
        let mut script = shared.script();
        let (name, pool, fleet) = ("node".parse()?, "pool".parse()?, "stand-in".parse()?);
        let (clock, ticket) = (muster_shared::clock::now(), script.greetings.len() as u64);
        let welcome = Welcome { node: node(), name, pool, fleet, addresses: Vec::new(), clock, ticket };
        outbox.send(script.turn_away.clone().unwrap_or(Message::Welcome(welcome)).encode()?)?;
        if std::mem::take(&mut script.renew) {
            outbox.send(Message::Renew.encode()?)?;
        }
        if let Some(desired) = &script.desired
            && greeting.holds.is_none_or(|held| held.generation != desired.header.generation)
        {
            outbox.send(wire::frames(desired)?)?;
        }
        script.greetings.push(greeting);
        (script.session, script.upgrade) = (Some(outbox.clone()), None);
    }
    tokio::spawn(async move {
        while let Some(bytes) = queued.recv().await {
            send.write_all(&bytes).await?;
        }
        anyhow::Ok(())
    });
    while let Some(message) = wire::read(&mut receive, MAX_FRAME).await? {
        match message {
            Message::Confirm(number) => outbox.send(Message::Confirmed(number).encode()?)?,
            Message::Status(status) => shared.script().statuses.push(status),
            Message::Exports(set) => shared.script().exports.push(set),
            Message::Upgrade(upgrade) => shared.script().upgrade = Some(upgrade),
            _ => {}
        }
    }
    Ok(())
}
