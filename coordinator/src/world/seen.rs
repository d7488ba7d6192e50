//! What lives in memory only: all that has been observed since the start, and indexes of the records.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use muster_shared::exports::Record;
use muster_shared::identity::PublicKey;
use muster_shared::names::{Name, NodeId};

use super::{Clouds, Hold, Mask, Node, Omens, Presence, RecentLoad, Visit};
use crate::fleet::MachineId;
use crate::metrics::Tally;
use crate::providers::cloud::FloatingIp;

#[derive(Default)]
pub struct Seen {
    /// The nodes that are connected.
    pub presence: HashMap<NodeId, Presence>,
    /// When a node's link ended, or the wait for it after its coordinator was lost, if that was since the start.
    pub lost_at: HashMap<NodeId, Duration>,
    /// Over how long the nodes are told to spread their return.
    pub spread: Duration,
    /// It outlasts a link, to show what led up to its end.
    pub load: HashMap<NodeId, Box<RecentLoad>>,
    /// The node that each key belongs to.
    pub by_key: HashMap<PublicKey, NodeId>,
    /// Of every secret in the store.
    pub mask: Mask,
    /// Each node's records, as their readers see them.
    pub exports: HashMap<NodeId, Arc<[Record]>>,
    /// By the service whose change is on trial, or by `NODE/KIND` for exports that feed back.
    pub holds: BTreeMap<String, Hold>,
    pub visits: BTreeMap<MachineId, Visit>,
    /// Virtual addresses whose peer has just been dismissed, and until when the others leave it time to hand over.
    pub vacated: BTreeMap<IpAddr, Duration>,
    /// Why each leaving node has not left yet.
    pub kept: HashMap<NodeId, String>,
    /// The nodes that go, or went, by each pool's name.
    pub by_pool: BTreeMap<Name, BTreeSet<NodeId>>,
    /// The nodes that have planned work, and when they last took a step in it.
    pub in_upkeep: BTreeMap<NodeId, Duration>,
    /// What that work waits for.
    pub upkeep_waits: HashMap<NodeId, String>,
    /// Why a node has not started as the peer of a VIP yet.
    pub peer_waits: HashMap<NodeId, String>,
    /// Why a peer has not changed to the settings of its revision, and will not.
    pub peer_failures: HashMap<NodeId, String>,
    /// The nodes whose keepalived has each address.
    pub by_vip: BTreeMap<IpAddr, BTreeSet<NodeId>>,
    /// The addresses in the records of floating VIPs.
    pub floating: BTreeMap<Name, FloatingIp>,
    pub clouds: Clouds,
    /// Several share the fleet, and they are not two or more of one commit.
    pub coordinators_differ: bool,
    pub omens: Omens,
    pub tally: Tally,
    /// Why the store cannot be written, while that lasts.
    pub store_trouble: Option<String>,
    pub wave_began: Duration,
    pub soak_began: Option<Duration>,
}

impl Seen {
    /// Follows a node's record from `old` to `new`.
    pub fn index(&mut self, old: Option<&Node>, new: Option<&Node>) {
        if let Some(old) = old {
            old.pool_names().for_each(|pool| _ = self.by_pool.entry(pool.clone()).or_default().remove(&old.id));
            for address in &old.virtual_addresses {
                if self.by_vip.get_mut(address).is_some_and(|nodes| nodes.remove(&old.id) && nodes.is_empty()) {
                    self.by_vip.remove(address);
                }
            }
            if new.is_none_or(|new| new.upkeep.is_none()) {
                self.in_upkeep.remove(&old.id);
            }
        }
        if let Some(new) = new {
            new.pool_names().for_each(|pool| _ = self.by_pool.entry(pool.clone()).or_default().insert(new.id.clone()));
            new.virtual_addresses
                .iter()
                .for_each(|address| _ = self.by_vip.entry(*address).or_default().insert(new.id.clone()));
            if !new.upkeep.is_none() {
                self.in_upkeep.entry(new.id.clone()).or_default();
            }
        }
    }
}
