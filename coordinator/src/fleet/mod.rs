//! The fleet as its file describes it, checked and complete: nothing here names a path on the operator's machine.

pub mod cloud;
mod exports;
pub mod host;
mod index;
pub mod limits;
mod parse;
mod pattern;
mod policy;
mod schema;
mod secrets;
pub mod typed;
pub mod vip;
pub mod webhook;
mod weight;
mod window;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use muster_shared::blob::{Blob, Hash};
use muster_shared::desired::Resource;
use muster_shared::names::{Commit, Domain, Endpoint, Hostname, Name};
use serde::{Deserialize, Serialize};

pub use exports::{Collect, ExportFilter};
#[cfg(any(test, fuzzing))]
pub use parse::properties;
pub use parse::{Bundle, Invalid, Source, load};
pub use pattern::{Pattern, Slots};
pub use policy::{Policy, Share};
pub use schema::schema;
pub use secrets::TemplateSecrets;
pub use window::Window;

pub type Vars = serde_json::Map<String, serde_json::Value>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fleet {
    pub name: Name,
    pub domain: Option<Domain>,
    /// `None`: the coordinator's own.
    pub commit: Option<Commit>,
    pub trial_timeout: Duration,
    pub rollout: Policy,
    pub vars: Vars,
    pub pools: BTreeMap<Name, Pool>,
    pub nodes: BTreeMap<Hostname, NodeSettings>,
    pub entries: Vec<Entry>,
    #[serde(skip)]
    heaviest: index::Derived<usize>,
    pub collects: Vec<Collect>,
    pub vips: BTreeMap<Name, vip::Vip>,
    pub host: host::Host,
    pub webhooks: BTreeMap<Name, webhook::Webhook>,
    /// Whether `muster exec` is allowed.
    pub exec: bool,
    /// The text of each template, by the name that the fleet file gave.
    pub templates: BTreeMap<String, String>,
    pub template_secrets: TemplateSecrets,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    /// With neither this nor `cloud`, machines join with a token.
    pub rack: Option<Rack>,
    pub cloud: Option<cloud::CloudPool>,
    pub hostname: Option<Pattern>,
    pub tags: BTreeSet<Name>,
    pub vars: Vars,
    pub enforce: bool,
    pub protect: bool,
    pub renamed_from: Option<Name>,
    /// The fleet's policy, with what the pool overrides.
    pub rollout: Policy,
    /// The pool sets `waves`, so its nodes are counted apart from the rest of the fleet.
    pub own_waves: bool,
}

/// The machines of a static pool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rack {
    pub provider: Name,
    pub size: usize,
    /// In the order in which they are claimed.
    pub machines: Vec<Machine>,
    #[serde(skip)]
    index: index::Derived<HashMap<MachineId, usize>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub access: Access,
    pub zone: Option<Name>,
    pub tags: BTreeSet<Name>,
}

/// How to log in to a machine. A claim keeps a copy, so that a machine can be released after it has left the file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Access {
    pub host: String,
    pub port: u16,
    pub user: String,
    pub host_key: Option<String>,
    pub jump: Option<String>,
    pub jump_host_key: Option<String>,
    pub bootstrap_key: Option<SecretRef>,
    pub authorized_keys_path: Option<String>,
    pub join_address: Option<Endpoint>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SecretRef {
    /// From `muster secret set`.
    Named(Name),
    /// A file that the fleet file names, which the coordinator keeps under this hash.
    Uploaded(Hash),
}

/// Identifies a machine of a static pool: its address, with the port unless that is 22.
pub type MachineId = String;

impl Access {
    pub fn machine(&self) -> MachineId {
        match (self.port, self.host.contains(':')) {
            (22, _) => self.host.clone(),
            (port, true) => format!("[{}]:{port}", self.host),
            (port, false) => format!("{}:{port}", self.host),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeSettings {
    pub tags: BTreeSet<Name>,
    pub vars: Vars,
}

/// One resource, and the nodes that get it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub select: Selector,
    pub resource: Resource,
    /// If set, the resource's content is this template's output.
    pub template: Option<String>,
    /// If set, its content is this secret.
    pub secret: Option<SecretRef>,
}

/// Selects a node that matches any part; with no parts, every node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Selector {
    pub pools: BTreeSet<Name>,
    pub tags: BTreeSet<Name>,
    pub nodes: BTreeSet<Hostname>,
}

impl Pool {
    /// `None` if machines join it with a token.
    pub fn size(&self) -> Option<usize> {
        self.rack.as_ref().map(|rack| rack.size).or(self.cloud.as_ref().map(|cloud| cloud.size))
    }
}

impl Selector {
    pub fn is_everything(&self) -> bool {
        self.pools.is_empty() && self.tags.is_empty() && self.nodes.is_empty()
    }

    /// Whether it selects every node of this pool.
    pub fn covers(&self, name: &Name, pool: &Pool) -> bool {
        self.is_everything() || self.pools.contains(name) || !self.tags.is_disjoint(&pool.tags)
    }

    pub fn selects(&self, pool: &Name, tags: &BTreeSet<Name>, node: &Hostname) -> bool {
        self.is_everything() || self.pools.contains(pool) || !self.tags.is_disjoint(tags) || self.nodes.contains(node)
    }
}

impl Fleet {
    /// The contents that must be uploaded with this fleet.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        let uploaded = self.entries.iter().filter(|entry| entry.template.is_none() && entry.secret.is_none());
        uploaded.filter_map(|entry| entry.resource.content())
    }

    pub fn cloud_pools(&self) -> impl Iterator<Item = (&Name, &cloud::CloudPool)> {
        self.pools.iter().filter_map(|(name, pool)| Some((name, pool.cloud.as_ref()?)))
    }

    pub fn racks(&self) -> impl Iterator<Item = (&Name, &Rack)> {
        self.pools.iter().filter_map(|(name, pool)| Some((name, pool.rack.as_ref()?)))
    }
}
