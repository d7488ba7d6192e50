//! What the engine asks of a cloud.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use muster_shared::blob::Blob;
use muster_shared::names::{Arch, Name, NodeId};
use muster_shared::token::Secret;

use crate::fleet::cloud::Account;
use crate::providers::cloud::{Order, ProviderId};
use crate::store::vault::Sealed;
use crate::world::FloatingSource;

/// One errand to one cloud.
pub struct CloudJob {
    pub account: Account,
    /// `None`: the secret is gone.
    pub credentials: Option<Sealed>,
    pub call: Call,
}

pub enum Call {
    /// `expected` are asked for one by one if the listing lacks them.
    List {
        expected: Vec<ProviderId>,
        with_addresses: bool,
        tidy: bool,
        began: Duration,
    },
    Create {
        order: Order,
        bootstrap: Bootstrap,
    },
    ShutDown(NodeId, ProviderId),
    Delete {
        node: NodeId,
        id: ProviderId,
        power_off: bool,
    },
    DeleteDuplicate(NodeId, ProviderId),
    Acquire(Name, FloatingSource),
    Sweep {
        vip: Name,
        keep: Vec<IpAddr>,
    },
}

/// What a new server's user data is made of.
pub struct Bootstrap {
    pub secret: Secret,
    pub agents: BTreeMap<Arch, Blob>,
    pub own: Option<Sealed>,
    /// SSH installs the agent, so there is only the pool's own.
    pub is_own_only: bool,
}

impl std::fmt::Debug for CloudJob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a call to {}", self.account.name)
    }
}
