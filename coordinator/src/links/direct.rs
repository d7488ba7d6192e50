//! A line that ends at this coordinator.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use muster_shared::identity::PublicKey;
use muster_shared::transport::{Condition, Connection, Ending, Pending, Pulse, Reader, Writer};

use super::{Caller, Line, lock};

pub(super) struct Direct {
    pub connection: Connection,
    pub key: Option<PublicKey>,
    binding: [u8; 32],
    pulse: Mutex<Pulse>,
    is_choked: AtomicBool,
}

impl Direct {
    pub fn new(connection: Connection) -> Result<Arc<Self>> {
        let key = connection.certificate().and_then(|certificate| PublicKey::of_certificate(&certificate.into()));
        let binding = connection.binding()?;
        Ok(Arc::new(Self { connection, key, binding, pulse: Mutex::default(), is_choked: AtomicBool::new(false) }))
    }

    /// Closes it if it has choked. To be called each [`Pulse::INTERVAL`].
    pub fn feel_pulse(&self) {
        if lock(&self.pulse).beat(self.connection.counts()) == Condition::Choked {
            self.is_choked.store(true, Ordering::Relaxed);
            self.close(&Ending::Choked.to_string());
        }
    }

    fn explain(&self, ending: Ending) -> Ending {
        if ending == Ending::ClosedHere && self.is_choked.load(Ordering::Relaxed) { Ending::Choked } else { ending }
    }
}

impl Line for Direct {
    fn caller(&self) -> Caller {
        let Self { connection, key, binding, .. } = self;
        let (remote, transport, certificate) = (connection.remote(), connection.transport(), connection.certificate());
        Caller { remote, transport, key: *key, certificate, binding: *binding }
    }

    fn remote(&self) -> SocketAddr {
        self.connection.remote()
    }

    fn accept(&self) -> Pending<'_, Option<(Writer, Reader)>> {
        Box::pin(async { self.connection.accept().await.ok() })
    }

    fn close(&self, reason: &str) {
        self.connection.close(reason);
    }

    fn ending(&self) -> Option<Ending> {
        self.connection.ending().map(|ending| self.explain(ending))
    }

    fn closed(&self) -> Pending<'_, Ending> {
        Box::pin(async { self.explain(self.connection.closed().await) })
    }
}
