//! Revisions, and the agent binaries that they can ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use muster_shared::blob::Blob;
use muster_shared::desired::Release;
use muster_shared::names::{Arch, Commit};
use muster_shared::stamp::Stamp;
use serde::{Deserialize, Serialize};

use super::{Author, Pins, Unsealed, World};
use crate::fleet::Fleet;

/// Never changes once made.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    pub number: u64,
    pub created_at: Timestamp,
    pub author: Author,
    /// What brought it about, and what it changes.
    pub summary: String,
    pub fleet: Arc<Fleet>,
    pub agent: WantedAgent,
    /// The versions of the named secrets that it uses.
    pub pins: Pins,
    #[serde(skip)]
    pub secrets: Unsealed,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WantedAgent {
    pub commit: Commit,
    pub binaries: BTreeMap<Arch, Blob>,
    /// The revision that asked for this build. A node tries one that has failed again only if this changes.
    pub asked_in: u64,
}

impl WantedAgent {
    pub fn is_same_build(&self, other: &Self) -> bool {
        self.commit == other.commit && self.binaries == other.binaries
    }
}

impl Revision {
    /// Its files and its agents.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.fleet.blobs().chain(self.agent.binaries.values().copied())
    }

    pub fn release(&self, arch: &Arch) -> Release {
        Release {
            commit: self.agent.commit.clone(),
            arch: arch.clone(),
            binary: self.agent.binaries.get(arch).copied(),
            trial_timeout: self.fleet.trial_timeout,
            asked_in: self.agent.asked_in,
        }
    }
}

/// An agent binary that the coordinator can hand out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AgentBinary {
    pub stamp: Stamp,
    pub blob: Blob,
    pub added_at: Timestamp,
    /// Why it failed on a node.
    pub failed: Option<String>,
}

impl World {
    pub fn blobs_in_use(&self) -> BTreeSet<Blob> {
        let of_releases = self.releases.values().map(|release| release.blob);
        self.revisions.values().flat_map(Revision::blobs).chain(of_releases).collect()
    }
}
