//! One agent's connection, whatever carries it.

use std::net::SocketAddr;

use muster_shared::identity::PublicKey;
use muster_shared::transport::{Ending, Pending, Reader, Transport, Writer};
use serde::{Deserialize, Serialize};

/// What the handshake showed of a peer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub remote: SocketAddr,
    pub transport: Transport,
    /// `None`: it showed no certificate, and can only join.
    pub key: Option<PublicKey>,
    /// Verified, in DER form.
    pub certificate: Option<Vec<u8>>,
    /// See [`muster_shared::transport::binding`].
    pub binding: [u8; 32],
}

pub trait Line: Send + Sync {
    fn caller(&self) -> Caller;
    /// Where the peer is now. A connection over QUIC outlasts a change of that.
    fn remote(&self) -> SocketAddr {
        self.caller().remote
    }
    /// The other coordinator that relays it.
    fn coordinator(&self) -> Option<std::sync::Arc<str>> {
        None
    }
    /// It has ended because that coordinator was lost.
    fn is_cut_off(&self) -> bool {
        false
    }
    /// The next stream, or `None` once the line has ended. A call that is dropped loses no stream.
    fn accept(&self) -> Pending<'_, Option<(Writer, Reader)>>;
    fn close(&self, reason: &str);
    fn ending(&self) -> Option<Ending>;
    fn closed(&self) -> Pending<'_, Ending>;
}
