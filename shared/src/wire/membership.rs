//! How a node gets its certificate and begins a session. Every later build must understand these as they are.

use serde::{Deserialize, Serialize};

use crate::blob::Hash;
use crate::desired::Generation;
use crate::identity::PublicKey;
use crate::names::{Arch, Commit, Endpoint, Hostname, Name, NodeId};
use crate::report::Received;
use crate::token::Secret;

/// Asks for a certificate. A key that is already registered needs no token, so the same request repeats a join that
/// was cut off, and renews a certificate, expired or not.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    pub key: PublicKey,
    /// [`crate::identity::NodeKey::prove`] of this connection.
    pub proof: Vec<u8>,
    pub secret: Option<Secret>,
    /// The name that the machine has now.
    pub hostname: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Joined {
    pub node: NodeId,
    /// In DER form.
    pub certificate: Vec<u8>,
    /// In seconds since 1970.
    pub expires_at: i64,
    /// The certificates of the fleet's CAs, oldest first, each signed by the one before. The node trusts the last.
    pub authorities: Vec<Vec<u8>>,
}

/// What a node has on its disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// The fingerprint of the CA that it trusts.
    pub ca: Hash,
    /// [`Joined::expires_at`] of its certificate.
    pub expires_at: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredState {
    pub generation: Generation,
    pub revision: u64,
}

/// What a node was last welcomed as.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub node: NodeId,
    pub name: Hostname,
    pub pool: Name,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    pub commit: Commit,
    pub version: String,
    pub arch: Arch,
    /// The hash of the running binary.
    pub binary: Hash,
    /// The desired state that the agent has, if it understood all of it. An equal one is not sent again.
    pub holds: Option<Received>,
    /// The desired state that the agent has, understood or not.
    pub stored: Option<StoredState>,
    /// For a coordinator that was restored from before this node joined.
    pub known_as: Option<Place>,
    /// An agent that does not say is not asked to renew.
    pub credential: Option<Credential>,
    /// The node's clock, in seconds since 1970.
    pub clock: i64,
    /// Stands for one state directory during one boot. A lock keeps a seat to one agent at a time, so an agent that
    /// comes from the seat of an open session has outlived the agent of that session.
    pub seat: Hash,
    /// Of the last welcome that this process had. It tells apart copies of a running machine, which share a seat.
    pub ticket: Option<u64>,
    /// This process has been answered with `Duplicate`, and not welcomed since.
    pub was_refused: bool,
}

impl Greeting {
    /// From an agent with no past.
    pub fn new(commit: Commit, version: String, arch: Arch, binary: Hash) -> Self {
        Self {
            commit,
            version,
            arch,
            binary,
            holds: None,
            stored: None,
            known_as: None,
            credential: None,
            clock: crate::clock::now(),
            seat: Hash([0; 32]),
            ticket: None,
            was_refused: false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    pub node: NodeId,
    pub name: Hostname,
    pub pool: Name,
    pub fleet: Name,
    /// Where the coordinator can be reached now. The agent keeps the token's addresses too.
    pub addresses: Vec<Endpoint>,
    /// The coordinator's clock, in seconds since 1970.
    pub clock: i64,
    /// To be shown in the next greeting.
    pub ticket: u64,
}
