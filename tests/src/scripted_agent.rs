//! An agent that follows a test's script, over a real transport: for what the real one never sends.

use std::net::SocketAddr;

use muster_shared::blob::Hash;
use muster_shared::desired::Desired;
use muster_shared::identity::NodeKey;
use muster_shared::report::{Facts, Status, Upgrade};
use muster_shared::token::JoinToken;
use muster_shared::transport::{self, Connection, Ending, Reader, Transport, Writer};
use muster_shared::wire::{self, Assembler, CAPABILITY, Greeting, Join, MAX_FRAME, Message};
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::{Coordinator, PATIENCE};

/// A key and a connection to the coordinator. Its hello claims a later capability than this build's.
pub struct ScriptedAgent {
    pub token: JoinToken,
    pub key: NodeKey,
    /// The last that it connected with.
    pub certificate: Option<Vec<u8>>,
    pub connection: Connection,
    runtime: Handle,
    _stop: oneshot::Sender<()>,
}

/// One stream of a [`ScriptedAgent`].
pub struct Stream {
    send: Writer,
    receive: Reader,
    runtime: Handle,
}

#[track_caller]
fn finish<T>(runtime: &Handle, work: impl Future<Output = T>) -> T {
    runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await }).expect("the coordinator did not answer")
}

async fn connect(token: &JoinToken, over: Transport, identity: Option<(&NodeKey, &[u8])>) -> Connection {
    let tls = transport::client_tls(token.ca, identity).unwrap();
    let address: SocketAddr = token.addresses[0].as_str().parse().unwrap();
    if over == Transport::Tcp {
        return Connection::dial_tcp(tokio::net::TcpStream::connect(address).await.unwrap(), tls.into()).await.unwrap();
    }
    let endpoint = quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
    let connecting = endpoint.connect_with(transport::quic_client(tls).unwrap(), address, transport::SERVER_NAME);
    Connection::Quic(connecting.unwrap().await.unwrap())
}

impl ScriptedAgent {
    /// Connects over QUIC, without a certificate.
    #[track_caller]
    pub fn connect(token: &str) -> Self {
        Self::connect_over(token, Transport::Quic)
    }

    #[track_caller]
    pub fn connect_over(token: &str, over: Transport) -> Self {
        let driver = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (runtime, (stop, stopped)) = (driver.handle().clone(), oneshot::channel());
        std::thread::spawn(move || driver.block_on(stopped));
        let token = token.parse().unwrap();
        let connection = finish(&runtime, connect(&token, over, None));
        Self { token, key: NodeKey::generate().unwrap(), certificate: None, connection, runtime, _stop: stop }
    }

    /// Joins the pool `edge`, begins a session, and reads its first desired state.
    #[track_caller]
    pub fn enrol(coordinator: &Coordinator, name: &str, over: Transport) -> (Self, Stream, Desired) {
        let mut agent = Self::connect_over(&coordinator.join_token("edge", &["--name", name]), over);
        agent.reconnect_with(&agent.join());
        let mut session = agent.open(&Message::Greeting(Self::greeting(coordinator)));
        assert!(matches!(session.receive(), Message::Welcome(welcome) if welcome.name.as_str() == name));
        session.send(&Message::Facts(Facts::default()));
        session.send(&Message::Upgrade(Upgrade::default()));
        session.send(&Message::Status(Status::default()));
        let desired = session.desired();
        (agent, session, desired)
    }

    /// That of an agent which runs the wanted binary.
    pub fn greeting(coordinator: &Coordinator) -> Greeting {
        let (build, arch) = (coordinator.build(), std::env::consts::ARCH.parse().unwrap());
        let binary = Hash::of(&std::fs::read(build.agent()).unwrap());
        Greeting::new(build.commit().parse().unwrap(), "99.0.0".into(), arch, binary)
    }

    /// With its token's secret, and a proof for the present connection.
    pub fn application(&self) -> Join {
        let proof = self.key.prove(&self.connection.binding().unwrap());
        Join { key: self.key.public(), proof, secret: Some(self.token.secret), hostname: "scripted".into() }
    }

    /// Joins with its token, and gives the certificate.
    #[track_caller]
    pub fn join(&self) -> Vec<u8> {
        match self.open(&Message::Join(self.application())).receive() {
            Message::Joined(joined) => joined.certificate,
            other => panic!("the answer to a join was {other:?}"),
        }
    }

    #[track_caller]
    pub fn reconnect_with(&mut self, certificate: &[u8]) {
        self.certificate = Some(certificate.to_vec());
        self.reconnect();
    }

    /// As before. Gives the old connection, which stays open while it is kept.
    #[track_caller]
    pub fn reconnect(&mut self) -> Connection {
        let identity = self.certificate.as_deref().map(|certificate| (&self.key, certificate));
        let new = self.finish(connect(&self.token, self.connection.transport(), identity));
        std::mem::replace(&mut self.connection, new)
    }

    /// Runs something on its runtime.
    #[track_caller]
    pub fn finish<T>(&self, work: impl Future<Output = T>) -> T {
        finish(&self.runtime, work)
    }

    /// Waits for the end of its connection.
    #[track_caller]
    pub fn ending(&self) -> Ending {
        self.finish(self.connection.closed())
    }

    /// Opens a stream with this first frame, and reads the coordinator's hello.
    #[track_caller]
    pub fn open(&self, first: &Message) -> Stream {
        self.try_open(first).unwrap()
    }

    #[track_caller]
    pub fn try_open(&self, first: &Message) -> anyhow::Result<Stream> {
        self.finish(async {
            let (mut send, mut receive) = self.connection.open().await?;
            send.write_all(&[&b"MSTR"[..], &(CAPABILITY + 100).to_be_bytes(), &first.encode()?].concat()).await?;
            assert_eq!(wire::read_hello(&mut receive).await?, CAPABILITY);
            Ok(Stream { send, receive, runtime: self.runtime.clone() })
        })
    }

    #[track_caller]
    pub fn assert_refused(&self, request: &Message, why: &str) {
        let answer = self.open(request).receive();
        assert!(
            matches!(&answer, Message::Refused(refusal) if refusal.reason.contains(why)),
            "{request:?}: {answer:?}"
        );
    }
}

impl Stream {
    #[track_caller]
    pub fn send(&mut self, message: &Message) {
        self.send_bytes(&message.encode().unwrap());
    }

    #[track_caller]
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        finish(&self.runtime, self.send.write_all(bytes)).unwrap();
    }

    #[track_caller]
    pub fn receive(&mut self) -> Message {
        finish(&self.runtime, wire::read(&mut self.receive, MAX_FRAME)).unwrap().expect("the stream has ended")
    }

    /// Waits until the coordinator has taken in all that was sent. Skips what it says meanwhile.
    #[track_caller]
    pub fn flush(&mut self) {
        self.send(&Message::Confirm(1));
        while self.receive() != Message::Confirmed(1) {}
    }

    /// Reads on to the end of the next desired state.
    #[track_caller]
    pub fn desired(&mut self) -> Desired {
        let mut assembler = Assembler::default();
        loop {
            if let Some(desired) = assembler.push(self.receive()).unwrap() {
                return desired;
            }
        }
    }
}
