//! The desired state as the node stores it, with the state to go back to.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::desired::{Desired, Header, OnRemove, Release, Resource, ResourceKey, VipSpec};
use muster_shared::names::NodeId;
use muster_shared::report::{Received, ResourceState, ResourceStatus};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::trial::{Stage, Trial};
use crate::record::record;
use crate::resources;

/// One file, so that a state and its trial reach the disk together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mandate {
    /// Generations are comparable only within one node's life.
    pub node: NodeId,
    pub header: Header,
    pub agent: Option<Release>,
    resources: Resources,
    /// What was last enforced and confirmed, when that is not `resources`.
    confirmed: Option<Resources>,
    /// What has come since then and asks to be kept on removal. It may be what has cut the node off.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unconfirmed: BTreeSet<ResourceKey>,
    /// These had failed when the rest was confirmed. They are tried again, so their trial is still to come.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    deferred: BTreeSet<ResourceKey>,
    pub trial: Option<Trial>,
}

record!(Mandate, "desired.json");

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    Older,
    Repeat,
    /// The same content under a later generation.
    Restamped(Mandate),
    Changed(Mandate),
}

impl Mandate {
    pub fn admit(held: Option<&Self>, node: &NodeId, desired: &Desired) -> Admission {
        let is_kept =
            |resource: &&Resource| resources::kind(resource).is_some_and(|kind| kind.on_remove() == OnRemove::Keep);
        let mut next = Self {
            node: node.clone(),
            header: desired.header.clone(),
            agent: desired.agent.clone(),
            resources: Resources(desired.resources.as_slice().into()),
            confirmed: Some(Resources::default()),
            unconfirmed: desired.resources.iter().filter(is_kept).map(Resource::key).collect(),
            deferred: BTreeSet::new(),
            trial: desired.header.enforce.then(Trial::new),
        };
        let Some(held) = held else { return Admission::Changed(next) };
        if held.node == next.node && next.header.generation < held.header.generation {
            return Admission::Older;
        }
        // The digest alone would hide resources that an earlier build could not read.
        if held.header.digest == next.header.digest && held.resources == next.resources {
            next = Self {
                confirmed: held.confirmed.clone(),
                unconfirmed: held.unconfirmed.clone(),
                deferred: held.deferred.clone(),
                trial: held.trial.clone(),
                ..next
            };
            return if next == *held { Admission::Repeat } else { Admission::Restamped(next) };
        }

        // A restored coordinator uses revision numbers again.
        let origin = |state: &Self| (state.node.clone(), state.header.generation.epoch, state.header.revision);
        let is_new = origin(held) != origin(&next) || held.header.digest == next.header.digest;
        let confirmed = held.confirmed.as_ref().unwrap_or(&held.resources);
        next.unconfirmed.extend(held.unconfirmed.iter().cloned());
        for resource in confirmed.0.iter() {
            next.unconfirmed.remove(&resource.key());
        }
        next.confirmed = Some(confirmed.with_tokens_of(&next.resources));
        match &held.trial {
            // Nothing is enforced, so the machine stays as it was last confirmed.
            _ if !next.header.enforce => {}
            Some(trial) => next.trial = Some(trial.superseded(is_new)),
            None if is_new || (held.confirmed.is_some() && held.deferred.is_empty()) => {}
            None => next.confirm(&held.deferred),
        }
        Admission::Changed(next)
    }

    /// A change to one of the `failed` resources is not on the machine, so the link proves nothing about it.
    pub fn confirm(&mut self, failed: &BTreeSet<ResourceKey>) {
        let before = self.confirmed.take().unwrap_or_else(|| self.resources.clone());
        let [old, new] = [&before, &self.resources].map(|all| {
            all.0.iter().map(|one| (one.key(), one)).filter(|(key, _)| failed.contains(key)).collect::<BTreeMap<_, _>>()
        });
        self.deferred = failed.iter().filter(|key| old.get(*key) != new.get(*key)).cloned().collect();
        if !self.deferred.is_empty() {
            let proven = self.resources.0.iter().filter(|resource| !failed.contains(&resource.key()));
            self.confirmed = Some(Resources(proven.chain(old.into_values()).cloned().collect()));
        }
        self.unconfirmed.retain(|key| self.deferred.contains(key));
        self.trial = None;
    }

    /// Begins a trial if a deferred change has got through, and says whether it did. `statuses` are sorted by key.
    pub fn try_deferred(&mut self, statuses: &[ResourceStatus]) -> bool {
        // What has been removed has no status.
        let is_through = |key: &ResourceKey| {
            let found = statuses.binary_search_by(|status| status.key.cmp(key)).ok();
            found.is_none_or(|index| statuses[index].state == ResourceState::Converged)
        };
        let begins = self.trial.is_none() && self.deferred.iter().any(is_through);
        if begins {
            self.trial = Some(Trial::new().superseded(false));
        }
        begins
    }

    pub fn received(&self) -> Received {
        Received { generation: self.header.generation, digest: self.header.digest }
    }

    pub fn is_understood(&self) -> bool {
        !self.resources.0.iter().any(|resource| matches!(resource, Resource::Unknown { .. }))
    }

    pub fn stage(&self) -> Option<Stage> {
        self.trial.as_ref().map(|trial| trial.stage)
    }

    /// Within bounds that leave time for a handshake, and that a clock can hold.
    pub fn confirm_timeout(&self) -> Duration {
        self.header.confirm_timeout.clamp(Duration::from_secs(1), Duration::from_secs(366 * 86_400))
    }

    pub fn in_force(&self) -> Arc<[Resource]> {
        match (self.stage(), &self.confirmed) {
            (Some(Stage::Undone | Stage::Resting | Stage::Blamed), Some(confirmed)) => confirmed.0.clone(),
            _ => self.resources.0.clone(),
        }
    }

    /// The contents of both states, since either may have to be enforced with no coordinator.
    pub fn contents(&self) -> impl Iterator<Item = Hash> {
        let both = self.confirmed.iter().chain([&self.resources]).flat_map(|resources| resources.0.iter());
        both.filter_map(|resource| Some(resource.content()?.hash))
    }
}

/// Each is stored beside its key, so that a rollback target reads a later kind as unknown and leaves it alone.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
struct Resources(Arc<[Resource]>);

impl Resources {
    /// A cloud token that the node is no longer given must not stay behind in the state to go back to.
    fn with_tokens_of(&self, latest: &Self) -> Self {
        let mut resources = self.0.to_vec();
        for resource in &mut resources {
            let key = resource.key();
            let Resource::Vip(VipSpec { floating: floating @ Some(_), .. }) = resource else { continue };
            match latest.0.iter().find(|latest| latest.key() == key) {
                Some(Resource::Vip(latest)) => floating.clone_from(&latest.floating),
                Some(Resource::Held { .. }) => {}
                _ => *floating = None,
            }
        }
        Self(resources.into())
    }
}

#[derive(Serialize, Deserialize)]
struct Entry<R> {
    key: ResourceKey,
    resource: R,
}

#[derive(Deserialize)]
#[serde(from = "Entry<serde_json::Value>")]
struct Lenient(Resource);

impl From<Entry<serde_json::Value>> for Lenient {
    fn from(Entry { key, resource }: Entry<serde_json::Value>) -> Self {
        let kind = resource.as_object().and_then(|object| object.keys().next().cloned()).unwrap_or_default();
        Self(serde_json::from_value(resource).unwrap_or(Resource::Unknown { key, kind }))
    }
}

impl Serialize for Resources {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|resource| Entry { key: resource.key(), resource }))
    }
}

impl<'de> Deserialize<'de> for Resources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Vec::<Lenient>::deserialize(deserializer)?.into_iter().map(|read| read.0).collect()))
    }
}
