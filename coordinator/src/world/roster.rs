//! Who the peers of a generated VIP are.
//!
//! A unicast peer that the holder does not list hears nothing, and makes itself master. So a newcomer is listed by all
//! that run before it starts, and a leaver has stopped before they drop it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::names::{Name, NodeId};
use serde::{Deserialize, Serialize};

use crate::fleet::MachineId;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub created_at: Timestamp,
    /// Used unless the fleet file gives one.
    pub router_id: u8,
    /// Whose dialect all peers speak, whichever revision each is on: the settings that they must share to hear each other.
    pub revision: u64,
    /// The peer that is changing to the dialect of its own revision. The others stop for that.
    pub switcher: Option<NodeId>,
    pub refused: Option<RefusedDialect>,
    /// In the order in which they take the VIP.
    pub peers: Vec<Peer>,
    pub departed: Vec<Departed>,
    /// The last peer that was known to hold it alone.
    pub holder: Option<NodeId>,
    /// The first peer has yet to hold the VIP, and takes it once. This spreads new VIPs over their pool.
    pub homing: bool,
    /// A peer still runs a config for this address that is not this VIP's.
    pub taking_over: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub node: NodeId,
    /// Where its adverts come from.
    pub address: IpAddr,
    pub server: Option<crate::providers::cloud::ProviderId>,
    pub phase: Phase,
    /// The peers that it has confirmed it lists. `None` while it is not known to have the instance.
    pub lists: Option<BTreeSet<IpAddr>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// It has never been given the instance.
    Listed,
    Active,
    /// The instance has been taken from it.
    Stopped,
}

/// A revision whose dialect could not be brought in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RefusedDialect {
    pub revision: u64,
    pub reason: String,
}

/// A peer that was removed without having stopped. Its keepalived may still run, so the others go on listing it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Departed {
    pub address: IpAddr,
    /// It is dropped once this machine has been cleaned, or else at `until`.
    pub machine: Option<MachineId>,
    pub until: Timestamp,
}

impl Roster {
    pub fn peer(&self, node: &NodeId) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.node == *node)
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.peers.iter().map(|peer| peer.address).chain(self.departed.iter().map(|gone| gone.address)).collect()
    }

    /// Whether this peer is changing its dialect, and all the others have stopped.
    pub fn is_switching(&self, node: &NodeId) -> bool {
        self.switcher.as_ref() == Some(node) && self.peers.iter().all(|other| other.node == *node || !other.may_run())
    }
}

impl Peer {
    pub fn may_run(&self) -> bool {
        self.phase == Phase::Active || self.lists.is_some()
    }
}

/// What a desired state says about where traffic goes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Traffic {
    /// For each instance that the node is given: its dialect, and the peers that it lists.
    pub instances: BTreeMap<Name, (Hash, BTreeSet<IpAddr>)>,
    /// The dialect that its revision gives each of them, which may not be in force yet.
    pub wanted: BTreeMap<Name, Hash>,
    pub is_draining: bool,
    /// The backends that its balancer keeps new connections from.
    pub spared: BTreeSet<NodeId>,
}
