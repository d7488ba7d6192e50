//! What is kept while the records may be older than the fleet: after a restore, or a state directory that was put back.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::desired::Generation;
use muster_shared::names::{Hostname, NodeId};
use serde::{Deserialize, Serialize};

use super::{Node, World};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Recovery {
    /// When the coordinator last took up records that were old. It stays set for good.
    pub since: Option<Timestamp>,
    /// Why the coordinator begins nothing by itself. The next apply ends that.
    pub standstill: Option<String>,
    /// `muster restore` has written the records, and no coordinator has taken them up yet.
    pub just_restored: bool,
    /// For nodes that held an epoch beyond the fleet's. Each has its own, so that no node's word moves the others'.
    pub epochs: BTreeMap<NodeId, u64>,
    /// The names that nodes which joined since the backup get back, once an older record no longer has them.
    pub former_names: BTreeMap<NodeId, Hostname>,
    /// The markers of servers that are in no record on purpose, and so take no pool's place.
    pub written_off: BTreeSet<NodeId>,
}

/// A node that is sent nothing, because it may have something newer than its record says.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Withheld {
    /// `None` until it has called.
    pub holding: Option<Holding>,
    pub doubt: Option<Doubt>,
    /// The revision of the apply whose plan named it.
    pub taken_on_by: Option<u64>,
}

/// What a node has said of the state that it holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Holding {
    pub digest: Option<Hash>,
    pub revision: Option<u64>,
}

/// Why a node may not be the member that it seems.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// The records did not have it.
    JoinedSince,
    /// Its certificate is for another key than its record had.
    NewKey,
    /// It first called when the fleet had gone on without it, so nobody has seen it in a plan.
    Late,
}

/// Signs, since the start, that this coordinator runs on the wrong records.
#[derive(Default)]
pub struct Omens {
    /// The nodes that have called.
    pub called: HashSet<NodeId>,
    pub has_applied: bool,
    /// One node has said that the records are old. With the first generation that they had not given.
    pub awaits_witness: Option<Generation>,
    /// Where agents have called from that trust another CA. Anybody can pass for one.
    pub distrusted_by: BTreeSet<IpAddr>,
    /// A machine whose marker has this fleet's name, and another CA.
    pub namesake_fleet_on: Option<String>,
}

impl World {
    /// Marks the records of a backup. The engine does the rest when it starts on them.
    pub fn mark_restored(&mut self, taken_at: Timestamp) {
        let cause = format!("the coordinator was restored from a backup of {taken_at:.0}");
        self.recovery.update(|recovery| (recovery.standstill, recovery.just_restored) = (Some(cause), true));
    }

    /// Whether there is anything that a restore would destroy. The keys of a coordinator that was only started are not.
    pub fn holds_a_fleet(&self) -> bool {
        !(self.revisions.is_empty() && self.nodes.is_empty() && self.secret_names.is_empty())
    }

    /// Whether no machine may be claimed, made, reinstalled or replaced now.
    pub fn stands_still(&self) -> bool {
        self.control.frozen_by.is_some() || self.recovery.standstill.is_some()
    }

    pub fn epoch_of(&self, node: &NodeId) -> u64 {
        self.recovery.epochs.get(node).map_or(self.control.epoch, |own| self.control.epoch.max(*own))
    }

    /// Whether the node is only known from old records, and so may have been removed since.
    pub fn is_unheard(&self, node: &NodeId) -> bool {
        self.withheld.get(node).is_some_and(|withheld| withheld.holding.is_none())
    }

    /// Whether it joined since the backup, and nobody has said yet what is to become of it.
    pub fn is_undecided(&self, node: &Node) -> bool {
        !node.approved && self.withheld.get(&node.id).is_some_and(|withheld| withheld.doubt == Some(Doubt::JoinedSince))
    }

    /// Whether waves may move a withheld node. A rollout that stops leaves the rest to the next apply.
    pub fn is_taken_on(&self, withheld: &Withheld) -> bool {
        withheld
            .taken_on_by
            .is_some_and(|by| !self.rollouts.range(by..).any(|(_, rollout)| rollout.state.was_stopped()))
    }

    /// No machine has ever joined, as on an empty state directory.
    pub fn is_newborn(&self) -> bool {
        self.seen.by_key.is_empty() && self.tombstones.is_empty()
    }
}
