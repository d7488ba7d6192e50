//! The plan: what a proposed revision would change, as a value that can be shown, saved and compared.

mod clouds;
pub(super) mod host;
mod nodes;
mod pools;
mod resources;
mod settings;
mod variants;
mod vips;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use muster_shared::blob::{Blob, Hash};
use muster_shared::names::{Name, NodeId};
use serde::{Deserialize, Serialize};

use super::render::Rendered;
use crate::fleet::Fleet;
use crate::world::{Node, Now, Revision, World};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Plan {
    pub fleet: Name,
    pub changes: Vec<PlannedChange>,
    pub warnings: Vec<String>,
    /// Changes with the proposal, with the latest revision and with the changes. `apply` refuses a stale one.
    pub fingerprint: Hash,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct PlannedChange {
    pub action: Action,
    /// A resource's key, or `pool:NAME`, `machine:ADDRESS`, `node:NAME`, `vip:NAME`, `floating-ip:VIP`, `secret:NAME`,
    /// `webhook:NAME`, `fleet`, `agent`, `enforce`, `ahead` or `settings`.
    pub subject: String,
    pub nodes: Vec<String>,
    pub details: Vec<String>,
    pub diff: Option<String>,
    /// It cannot be undone, so `apply` needs `--allow-destroy`.
    pub destroys: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Add,
    Change,
    Remove,
    /// It cannot be rendered, so the nodes keep what they have.
    Hold,
}

impl PlannedChange {
    fn new(action: Action, subject: String, detail: String) -> Self {
        Self { action, subject, nodes: Vec::new(), details: vec![detail], diff: None, destroys: false }
    }
}

/// Gives the content of an uploaded blob.
pub type Read<'a> = &'a dyn Fn(Blob) -> Option<Vec<u8>>;

pub struct Preview<'a> {
    pub world: &'a World,
    /// Each managed node's present desired state.
    pub outputs: &'a BTreeMap<NodeId, Arc<Rendered>>,
    /// Templates get stand-ins for secrets, as they did for `outputs`.
    pub is_blind: bool,
    pub proposal: &'a Revision,
    /// From [`super::reshape::reshape`].
    pub reshaped: &'a BTreeMap<NodeId, Node>,
    pub read: Read<'a>,
    /// Known only to the coordinator, so that no hash in a plan is a test for a guess at a secret.
    pub salt: Hash,
    pub now: Now,
}

impl Preview<'_> {
    /// `revises`: whether the proposal becomes a revision. If not, only machines are left to claim or release.
    pub fn plan(&self, revises: bool, mut warnings: Vec<String>) -> Plan {
        let fleet = &self.proposal.fleet;
        let mut changes = self.pool_changes();
        changes.extend(settings::changes(self.world.fleet(), fleet));
        changes.extend(self.departures());
        let mut after: Vec<_> = self.reshaped.values().filter(|node| !node.leaving).cloned().collect();
        changes.extend(self.claims(&mut after, &mut warnings));
        changes.extend(clouds::changes(self.world, fleet, &mut after, &mut warnings, self.now));
        if revises {
            changes.extend(self.secret_changes());
            changes.extend(vips::changes(self.world, self.proposal));
            changes.extend(self.node_changes(after, &mut warnings));
            if self.is_blind && self.proposal.keys_that_may_read_secrets().next().is_some() {
                warnings.push("for the role plan, templates get stand-ins for secrets".to_owned());
            }
            let goal = self.world.goal().map(|(goal, _)| goal);
            let same = goal.is_some_and(|goal| goal.fleet == *fleet && goal.agent.is_same_build(&self.proposal.agent));
            if changes.is_empty() && !same {
                changes.push(PlannedChange::new(Action::Change, "settings".into(), "no node is touched".into()));
            }
        }
        let texts = changes.iter_mut().flat_map(|change| change.details.iter_mut().chain(&mut change.diff));
        let mask = self.world.seen.mask.of_whole_secrets();
        mask.hide_in(texts);
        mask.hide_in_keys(changes.iter_mut().map(|change| &mut change.subject));
        Plan { fleet: fleet.name.clone(), fingerprint: self.fingerprint(&changes), changes, warnings }
    }

    /// A blind plan has the same. So it leaves out what stand-ins can change, and `settings`, which stands only where
    /// nothing else does. The fleet and the versions of its secrets still count.
    fn fingerprint(&self, changes: &[PlannedChange]) -> Hash {
        let revisions = self.world.revisions.values().chain([self.proposal]);
        let mut uncounted: HashSet<_> = revisions.flat_map(Revision::keys_that_may_read_secrets).collect();
        uncounted.insert("settings".to_owned());
        let changes = Vec::from_iter(changes.iter().filter(|change| !uncounted.contains(&change.subject)));
        let Revision { pins, number, fleet, agent, .. } = self.proposal;
        // After a restore, another revision can have the number of the one that a plan was made on.
        let base = self.world.latest().map(|(latest, _)| latest.created_at);
        Hash::of(&serde_json::to_vec(&(self.salt, base, pins, number, &**fleet, agent, changes)).unwrap_or_default())
    }

    fn secret_changes(&self) -> impl Iterator<Item = PlannedChange> {
        self.proposal.pins.iter().filter_map(|(name, new)| {
            let old = self.world.goal()?.0.pins.get(name).filter(|old| *old != new)?;
            let detail = format!("version {} -> {}", old.number, new.number);
            Some(PlannedChange::new(Action::Change, format!("secret:{name}"), detail))
        })
    }
}

fn is_nameless(node: &Node, fleet: &Fleet) -> bool {
    fleet.pools.get(&node.pool).is_none_or(|pool| pool.hostname.is_none())
}
