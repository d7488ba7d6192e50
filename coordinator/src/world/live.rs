//! What is kept about exports, and about the changes that they and pools bring.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::names::NodeId;
use serde::{Deserialize, Serialize};

use crate::store::vault::Sealed;

/// One node's records of one kind. They are sealed, because a node may export a file that holds a secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExportedKind {
    pub sealed: Sealed,
}

/// The live changes that some nodes are still waiting for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OpenTrials {
    /// The node that tries each, by what it reloads.
    pub first_nodes: BTreeMap<String, FirstNode>,
    /// A change has yet to get a first node, so that after a restart any service may have an untried one.
    pub awaits_first_node: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FirstNode {
    pub node: NodeId,
    /// The checks and VRRP instances that failed before.
    pub excused: BTreeSet<String>,
    pub failed: bool,
}

/// Why a live change is being kept from some nodes, or their own from others.
#[derive(Debug, Clone, Default)]
pub struct Hold {
    pub nodes: BTreeSet<NodeId>,
    pub reason: String,
    /// It will not end by itself.
    pub failed: bool,
}
