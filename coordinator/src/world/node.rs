//! A node's record. It exists from the moment a machine is claimed or joins.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::identity::PublicKey;
use muster_shared::names::{Arch, Commit, Hostname, Name, NodeId};
use muster_shared::report::Facts;
use muster_shared::wire::Credential;
use serde::{Deserialize, Serialize};

use super::{Addresses, Hosting, Upkeep};
use crate::fleet::{Access, Fleet, Pattern, Selector};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub name: Hostname,
    pub naming: Naming,
    /// What the machine was called before Muster came.
    pub own_name: String,
    pub pool: Name,
    /// What its pool is called in revisions from before a rename.
    pub former_pools: Vec<Name>,
    pub index: u32,
    pub serial: u64,
    /// `None` until it has joined.
    pub key: Option<PublicKey>,
    /// The CA and the certificate that its agent last said it has stored.
    pub credential: Option<Credential>,
    /// Set while another machine keeps showing its key.
    pub twin: Option<Twin>,
    pub approved: bool,
    /// `enforce = false` holds from the apply on, whichever revision the node is on. Only a wave lifts it.
    pub reports_only: bool,
    /// The revision that its desired state is rendered from; 0 before its first.
    pub revision: u64,
    /// Where it goes back to: the last revision before that one which went out whole and held on this node.
    pub fallback: u64,
    pub claim: Option<Claim>,
    pub hosting: Option<Hosting>,
    /// The fleet file no longer has room for it. It goes as soon as that is safe.
    pub leaving: bool,
    pub upkeep: Upkeep,
    pub created_at: Timestamp,
    /// Set while it is known to be offline.
    pub absence: Option<Absence>,
    /// The rest is what it last reported.
    pub build: Option<Build>,
    pub facts: Option<Facts>,
    pub addresses: Addresses,
    /// The virtual addresses of its VRRP instances, so that its peers are known while it is offline.
    pub virtual_addresses: BTreeSet<IpAddr>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Naming {
    /// Its join token said so.
    Fixed,
    /// It is named anew only if its pool's pattern, or the lack of one, changes.
    Pool(Option<Pattern>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub access: Access,
    pub zone: Option<Name>,
    pub arch: Arch,
    /// Until this is set, the claim is only an intent, and the installation is repeated.
    pub installed: bool,
}

/// Where the two machines with one key called from, when they were found out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Twin {
    pub incumbent: IpAddr,
    pub refused: IpAddr,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Absence {
    pub since: Timestamp,
    #[serde(rename = "reason")]
    pub why: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Build {
    pub commit: Commit,
    pub version: String,
    pub arch: Arch,
    pub binary: Hash,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tombstone {
    /// The node that the key was removed as.
    pub node: NodeId,
    pub keep_files: bool,
}

impl Node {
    /// A record of which no more is known. It has not joined, and is not approved.
    pub fn new(id: NodeId, name: Hostname, pool: Name, created_at: Timestamp) -> Self {
        Self {
            id,
            name,
            naming: Naming::Fixed,
            own_name: String::new(),
            pool,
            former_pools: Vec::new(),
            index: 0,
            serial: 0,
            key: None,
            credential: None,
            twin: None,
            approved: false,
            reports_only: false,
            revision: 0,
            fallback: 0,
            claim: None,
            hosting: None,
            leaving: false,
            upkeep: Upkeep::default(),
            created_at,
            absence: None,
            build: None,
            facts: None,
            addresses: Addresses::default(),
            virtual_addresses: BTreeSet::new(),
        }
    }

    /// Whether it gets a desired state: it is approved, and has said what it is.
    pub fn is_managed(&self) -> bool {
        self.approved && self.build.is_some() && self.facts.is_some()
    }

    pub fn zone(&self) -> Option<&Name> {
        self.hosting.as_ref().map(|hosting| &hosting.zone).or_else(|| self.claim.as_ref()?.zone.as_ref())
    }

    /// Whether a selector of this fleet selects it.
    pub fn is_selected(&self, fleet: &Fleet, select: &Selector) -> bool {
        let Some((name, pool)) = self.pool_names().find_map(|name| fleet.pools.get_key_value(name)) else {
            return false;
        };
        let has_tag = || {
            let machine = self.claim.as_ref().map(|claim| claim.access.machine());
            fleet.tags_of(pool, machine.as_ref(), &self.name).any(|tag| select.tags.contains(tag))
        };
        select.covers(name, pool) || select.nodes.contains(&self.name) || (!select.tags.is_empty() && has_tag())
    }

    /// Whether it takes one of its pool's places.
    pub fn counts(&self) -> bool {
        !self.leaving && self.upkeep.replacement.is_none()
    }

    /// Whether it has been taken out of service on purpose.
    pub fn is_excused(&self) -> bool {
        self.leaving || self.upkeep.drain.is_some() || self.upkeep.is_rebooting()
    }

    /// Whether it is known to be offline, and is not meant to be.
    pub fn is_missing(&self) -> bool {
        self.absence.is_some() && self.is_managed() && !self.is_excused()
    }

    /// Its pool's present name, then the former ones.
    pub fn pool_names(&self) -> impl Iterator<Item = &Name> {
        std::iter::once(&self.pool).chain(self.former_pools.iter().rev())
    }
}
