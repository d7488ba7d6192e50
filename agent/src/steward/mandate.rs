//! The desired state as the node stores it, with the state to go back to.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::desired::{Desired, Header, OnRemove, Release, Resource, ResourceKey, VipSpec};
use muster_shared::names::NodeId;
use muster_shared::report::Received;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::trial::{Stage, Trial};
use crate::record::record;
use crate::resources;

/// One file, so that a state and its trial reach the disk together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mandate {
    /// Generations are comparable only within one node's life.
    node: NodeId,
    pub header: Header,
    pub agent: Option<Release>,
    resources: Resources,
    /// What was last enforced and confirmed, when that is not `resources`.
    confirmed: Option<Resources>,
    /// What has come since then and asks to be kept on removal. It may be what has cut the node off.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unconfirmed: BTreeSet<ResourceKey>,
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
                trial: held.trial.clone(),
                ..next
            };
            return if next == *held { Admission::Repeat } else { Admission::Restamped(next) };
        }

        let is_new = held.header.revision != next.header.revision || held.header.digest == next.header.digest;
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
            None if is_new || held.confirmed.is_some() => {}
            None => next.confirm(),
        }
        Admission::Changed(next)
    }

    pub fn confirm(&mut self) {
        (self.confirmed, self.trial) = (None, None);
        self.unconfirmed.clear();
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

#[cfg(test)]
mod tests {
    use muster_shared::blob::Blob;
    use muster_shared::desired::{Generation, HostnameSpec, KeepalivedSpec};
    use muster_shared::durable::Stored;

    use super::*;

    fn state(counter: u64, revision: u64, name: &str, enforce: bool) -> Desired {
        let resources = vec![Resource::Hostname(HostnameSpec { name: name.parse().unwrap(), domain: None })];
        let confirm_timeout = Duration::from_secs(60);
        let digest = muster_shared::wire::digest(enforce, confirm_timeout, None, &resources);
        let header =
            Header { generation: Generation { epoch: 1, counter }, digest, revision, enforce, confirm_timeout };
        Desired { header, agent: None, resources, inline: Default::default() }
    }

    fn offer(held: Option<&Mandate>, desired: &Desired) -> Admission {
        Mandate::admit(held, &NodeId::from_bytes([1; 6]), desired)
    }

    fn after(held: Option<&Mandate>, desired: &Desired) -> Mandate {
        match offer(held, desired) {
            Admission::Changed(mandate) | Admission::Restamped(mandate) => mandate,
            other => panic!("{other:?}"),
        }
    }

    fn confirmed(desired: &Desired) -> Mandate {
        let mut mandate = after(None, desired);
        mandate.confirm();
        mandate
    }

    fn undone(mut mandate: Mandate) -> Vec<Resource> {
        mandate.trial.as_mut().unwrap().stage = Stage::Undone;
        mandate.in_force().to_vec()
    }

    #[test]
    fn a_late_or_doubled_state_does_no_harm() {
        let held = confirmed(&state(5, 1, "a", true));
        assert_eq!(offer(Some(&held), &state(4, 2, "b", true)), Admission::Older);
        assert_eq!(offer(Some(&held), &state(5, 1, "a", true)), Admission::Repeat);
        let as_another_node = Mandate::admit(Some(&held), &NodeId::from_bytes([2; 6]), &state(1, 2, "b", true));
        assert!(matches!(as_another_node, Admission::Changed(_)));
    }

    #[test]
    fn only_a_new_revision_is_put_on_trial() {
        let held = confirmed(&state(1, 1, "a", true));
        assert_eq!(after(Some(&held), &state(2, 1, "b", true)).stage(), None);
        assert_eq!(after(Some(&held), &state(2, 2, "b", true)).stage(), Some(Stage::Trying));
    }

    #[test]
    fn an_undo_goes_back_to_what_was_last_enforced_and_confirmed() {
        let first = state(1, 1, "a", true);
        assert_eq!(undone(after(None, &first)), []);
        let unconfirmed = after(Some(&confirmed(&first)), &state(2, 2, "b", true));
        assert_eq!(undone(after(Some(&unconfirmed), &state(3, 3, "c", true))), first.resources);
        let only_observed = after(None, &state(1, 1, "a", false));
        assert_eq!(undone(after(Some(&only_observed), &state(2, 2, "a", true))), []);
    }

    #[test]
    fn a_resource_earns_its_keep_only_once_a_state_with_it_is_confirmed() {
        let with_kept = |revision, name| {
            let mut desired = state(revision, revision, name, true);
            let spec = KeepalivedSpec {
                content: Some(Blob::of(b"")),
                generated: None,
                on_remove: OnRemove::Keep,
                sensitive: false,
            };
            desired.resources.push(Resource::Keepalived(spec));
            desired
        };
        let mut held = after(Some(&confirmed(&state(1, 1, "a", true))), &with_kept(2, "b"));
        let taken_back = state(3, 3, "a", true);
        assert_eq!(after(Some(&held), &taken_back).unconfirmed, [Resource::KEEPALIVED_KEY.to_owned()].into());
        held.confirm();
        assert!(after(Some(&held), &taken_back).unconfirmed.is_empty());
        assert!(after(Some(&held), &with_kept(3, "c")).unconfirmed.is_empty());
    }

    #[test]
    fn a_blamed_state_is_not_tried_again_under_a_new_generation() {
        let mut held = after(None, &state(1, 1, "a", true));
        held.trial.as_mut().unwrap().stage = Stage::Blamed;
        assert_eq!(after(Some(&held), &state(2, 1, "a", true)).stage(), Some(Stage::Blamed));
        assert_eq!(after(Some(&held), &state(2, 2, "b", true)).stage(), Some(Stage::Trying));
    }

    #[test]
    fn a_kind_stored_by_a_later_build_is_unknown_until_the_state_comes_again() {
        let desired = state(1, 1, "a", true);
        let json = String::from_utf8(confirmed(&desired).to_json().unwrap()).unwrap();
        assert_eq!(Mandate::from_json(json.as_bytes()).unwrap(), confirmed(&desired));

        let read = Mandate::from_json(json.replace(r#"{"hostname":"#, r#"{"later":"#).as_bytes()).unwrap();
        assert_eq!(*read.in_force(), [Resource::Unknown { key: "hostname".into(), kind: "later".into() }]);
        assert!(!read.is_understood());
        assert_eq!(after(Some(&read), &desired).stage(), Some(Stage::Trying));
    }
}
