//! What moving a node from one desired state to another would do to it.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::desired::{Resource, ResourceKey, Trigger};

use super::render::Rendered;
use super::resources::{Prepared, Resources};
use crate::world::Build;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Change {
    /// The resources that would be added, changed or removed on the machine.
    pub keys: BTreeSet<ResourceKey>,
    /// Those of them that are files with no trigger.
    pub plain_files: BTreeSet<ResourceKey>,
    pub upgrades: bool,
    /// It may disturb a service: a trigger, keepalived, or the hostname.
    pub interrupts: bool,
    /// It does so even if all goes well, unlike a reload.
    pub restarts: bool,
    /// It is known to stop a service, so the node is drained first.
    pub stops_service: bool,
    /// Something would tell if the change went wrong a little later, so a soak is worth the wait.
    pub can_be_watched: bool,
}

/// A resource before and after. They are never equal.
pub type Difference<'a> = (Option<&'a Resource>, Option<&'a Resource>);

pub fn differences<'a>(
    Resources(old): &'a Resources,
    Resources(new): &'a Resources,
) -> BTreeMap<ResourceKey, Difference<'a>> {
    // Most resources are the same, and have kept their place from one end or the other.
    let same_tail = old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| old == new).count();
    let (old, new) = (&old[..old.len() - same_tail], &new[..new.len() - same_tail]);
    let mut pairs: BTreeMap<&ResourceKey, (Option<&Prepared>, Option<&Prepared>)> = BTreeMap::new();
    for place in (0..old.len().max(new.len())).filter(|place| old.get(*place) != new.get(*place)) {
        old.get(place).into_iter().for_each(|old| pairs.entry(&old.key).or_default().0 = Some(old));
        new.get(place).into_iter().for_each(|new| pairs.entry(&new.key).or_default().1 = Some(new));
    }
    let resource = |side: Option<&'a Prepared>| side.map(|prepared| &prepared.resource);
    let differing = pairs.into_iter().filter(|(_, (old, new))| old != new);
    differing.map(|(key, (old, new))| (key.clone(), (resource(old), resource(new)))).collect()
}

/// Whether the node would fetch and try another agent.
pub fn upgrades(old: &Rendered, new: &Rendered, build: &Build) -> bool {
    let attempt = |state: &Rendered| state.agent.as_ref().map(|agent| (agent.binary, agent.asked_in));
    let Some(wanted) = new.agent.as_ref().filter(|agent| agent.binary.is_some()) else { return false };
    attempt(old) != attempt(new) && !wanted.is_met_by(&build.commit, build.binary)
}

/// Whether this resource only says which backends get connections.
pub fn steers_backends(key: &str) -> bool {
    [Resource::BALANCER_KEY, Resource::DRAIN_KEY].contains(&key)
}

/// Whether this resource tells a node about the peers of a VIP.
pub fn steers_peers(key: &str) -> bool {
    key.starts_with("vip:")
}

impl Change {
    /// For a node of whose state nothing is known, so that all of `new` counts as changed.
    pub fn from_nothing(new: &Rendered, build: &Build) -> Self {
        Self::between(&Rendered { enforce: true, ..Rendered::default() }, new, build)
    }

    pub fn between(old: &Rendered, new: &Rendered, build: &Build) -> Self {
        let none = Resources::default();
        let differences = match (old.enforce, new.enforce) {
            (_, false) => BTreeMap::new(),
            (true, true) => differences(&old.resources, &new.resources),
            // Nothing of the old state was ever applied.
            (false, true) => {
                differences(&old.resources, &none).into_iter().chain(differences(&none, &new.resources)).collect()
            }
        };
        let touched = || differences.values().flat_map(|(old, new)| [old, new]).flatten();
        let upgrades = upgrades(old, new, build);
        // The roster brings that in, once the holder is on the revision. So getting there takes a wave.
        let changes_dialect =
            old.traffic.wanted.iter().any(|(vip, was)| new.traffic.wanted.get(vip).is_some_and(|is| is != was));
        let triggers = || {
            touched().flat_map(|resource| if let Resource::File(file) = resource { &file.triggers[..] } else { &[] })
        };
        let is_plain_file = |resource: &&Resource| matches!(resource, Resource::File(file) if file.triggers.is_empty());
        let plain_files = differences.iter().filter(|(_, (old, new))| old.iter().chain(new).all(is_plain_file));
        let stops_unit = differences.values().any(super::host::restarts);
        let interrupts = |resource: &&Resource| match resource {
            Resource::File(file) => !file.triggers.is_empty(),
            Resource::Held { .. } => false,
            other => other.is_kept_on_machine(),
        };
        let dialect_key = changes_dialect.then(|| Resource::KEEPALIVED_KEY.to_owned());
        Self {
            upgrades,
            interrupts: changes_dialect || touched().any(interrupts),
            restarts: stops_unit || triggers().any(|trigger| !matches!(trigger, Trigger::Reload(_))),
            stops_service: stops_unit || triggers().any(|trigger| matches!(trigger, Trigger::Restart(_))),
            can_be_watched: upgrades
                || touched().any(|resource| matches!(resource, Resource::Keepalived(_) | Resource::Balancer(_)))
                || new.resources.iter().any(|resource| matches!(resource, Resource::Check(_))),
            keys: differences.keys().cloned().chain(dialect_key).collect(),
            plain_files: plain_files.map(|(key, _)| key.clone()).collect(),
        }
    }

    /// It only says where connections go, and breaks none.
    pub fn only_steers(&self) -> bool {
        !self.upgrades && self.keys.difference(&self.plain_files).all(|key| steers_backends(key) || steers_peers(key))
    }

    pub fn is_nothing(&self) -> bool {
        self.keys.is_empty() && !self.upgrades
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn resources() -> impl Strategy<Value = Vec<(u8, u8)>> {
        proptest::collection::btree_map(0..6u8, 0..2u8, 0..6).prop_map(Vec::from_iter).prop_shuffle()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn differences_are_by_key_whatever_the_order(old in resources(), new in resources()) {
            let prepare = |all: &[(u8, u8)]| {
                let held = |(key, reason): &(u8, u8)| Resource::Held { key: key.to_string(), reason: reason.to_string() };
                Resources(all.iter().map(held).map(Prepared::new).collect())
            };
            let lone = old.iter().filter(|one| !new.contains(one)).chain(new.iter().filter(|one| !old.contains(one)));
            let expected: BTreeSet<_> = lone.map(|(key, _)| key.to_string()).collect();
            prop_assert_eq!(differences(&prepare(&old), &prepare(&new)).into_keys().collect::<BTreeSet<_>>(), expected);
        }
    }
}
