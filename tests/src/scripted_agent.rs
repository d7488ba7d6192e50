//! An agent that follows a test's script, over real QUIC: for what the real one never sends.

use muster_shared::desired::Desired;
use muster_shared::identity::NodeKey;
use muster_shared::token::JoinToken;
use muster_shared::transport;
use muster_shared::wire::{self, Assembler, CAPABILITY, Join, MAX_FRAME, Message};
use quinn::{Connection, RecvStream, SendStream};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::PATIENCE;

/// A key and a connection to the coordinator. Its hello claims a later capability than this build's.
pub struct ScriptedAgent {
    token: JoinToken,
    key: NodeKey,
    connection: Connection,
    runtime: Handle,
    _stop: oneshot::Sender<()>,
}

/// One stream of a [`ScriptedAgent`].
pub struct Stream {
    send: SendStream,
    receive: RecvStream,
    runtime: Handle,
}

#[track_caller]
fn finish<T>(runtime: &Handle, work: impl Future<Output = T>) -> T {
    runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await }).expect("the coordinator did not answer")
}

async fn connect(token: &JoinToken, identity: Option<(&NodeKey, &[u8])>) -> Connection {
    let endpoint = quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
    let (config, address) = (transport::client(token.ca, identity).unwrap(), token.addresses[0].as_str());
    endpoint.connect_with(config, address.parse().unwrap(), transport::SERVER_NAME).unwrap().await.unwrap()
}

impl ScriptedAgent {
    /// Connects without a certificate.
    #[track_caller]
    pub fn connect(token: &str) -> Self {
        let driver = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (runtime, (stop, stopped)) = (driver.handle().clone(), oneshot::channel());
        std::thread::spawn(move || driver.block_on(stopped));
        let token = token.parse().unwrap();
        let connection = finish(&runtime, connect(&token, None));
        Self { token, key: NodeKey::generate().unwrap(), connection, runtime, _stop: stop }
    }

    /// Joins with its token, and gives the certificate.
    #[track_caller]
    pub fn join(&self) -> Vec<u8> {
        let proof = self.key.prove(&transport::binding(&self.connection).unwrap());
        let join = Join { key: self.key.public(), proof, secret: Some(self.token.secret), hostname: "scripted".into() };
        match self.open(&Message::Join(join)).receive() {
            Message::Joined(joined) => joined.certificate,
            other => panic!("the answer to a join was {other:?}"),
        }
    }

    #[track_caller]
    pub fn reconnect_with(&mut self, certificate: &[u8]) {
        self.connection = finish(&self.runtime, connect(&self.token, Some((&self.key, certificate))));
    }

    /// Opens a stream with this first frame, and reads the coordinator's hello.
    #[track_caller]
    pub fn open(&self, first: &Message) -> Stream {
        finish(&self.runtime, async {
            let (mut send, mut receive) = self.connection.open_bi().await.unwrap();
            let opening = [&b"MSTR"[..], &(CAPABILITY + 100).to_be_bytes(), &first.encode().unwrap()].concat();
            send.write_all(&opening).await.unwrap();
            assert_eq!(wire::read_hello(&mut receive).await.unwrap(), CAPABILITY);
            Stream { send, receive, runtime: self.runtime.clone() }
        })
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
