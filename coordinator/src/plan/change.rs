//! What moving a node from one desired state to another would do to it.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::desired::{Resource, ResourceKey, Trigger};

use super::render::Rendered;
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

pub fn differences<'a>(old: &'a [Resource], new: &'a [Resource]) -> BTreeMap<ResourceKey, Difference<'a>> {
    let mut pairs: BTreeMap<_, Difference<'a>> = old.iter().map(|old| (old.key(), (Some(old), None))).collect();
    for resource in new {
        pairs.entry(resource.key()).or_default().1 = Some(resource);
    }
    pairs.retain(|_, (old, new)| old != new);
    pairs
}

/// Whether the node would fetch and try another agent.
pub fn upgrades(old: &Rendered, new: &Rendered, build: &Build) -> bool {
    let attempt = |state: &Rendered| state.agent.as_ref().map(|agent| (agent.binary, agent.asked_in));
    let Some(wanted) = new.agent.as_ref().filter(|agent| agent.binary.is_some()) else { return false };
    attempt(old) != attempt(new) && !wanted.is_met_by(&build.commit, build.binary)
}

impl Change {
    pub fn between(old: &Rendered, new: &Rendered, build: &Build) -> Self {
        let differences = match (old.enforce, new.enforce) {
            (_, false) => BTreeMap::new(),
            (true, true) => differences(&old.resources, &new.resources),
            // Nothing of the old state was ever applied.
            (false, true) => {
                differences(&old.resources, &[]).into_iter().chain(differences(&[], &new.resources)).collect()
            }
        };
        let touched = || differences.values().flat_map(|(old, new)| [old, new]).flatten();
        let upgrades = upgrades(old, new, build);
        // The roster brings that in, once the holder is on the revision. So getting there takes a wave.
        let changes_dialect =
            old.traffic.wanted.iter().any(|(vip, was)| new.traffic.wanted.get(vip).is_some_and(|is| is != was));
        Self {
            upgrades,
            interrupts: changes_dialect || touched().any(|resource| match resource {
                Resource::File(file) => !file.triggers.is_empty(),
                Resource::Held { .. } => false,
                other => other.is_kept_on_machine(),
            }),
            restarts: differences.values().any(super::host::restarts) || touched().any(|resource| {
                matches!(resource, Resource::File(file) if file.triggers.iter().any(|t| !matches!(t, Trigger::Reload(_))))
            }),
            stops_service: differences.values().any(super::host::restarts)
                || touched().any(|resource| matches!(resource, Resource::File(file) if file.triggers.iter().any(|t| matches!(t, Trigger::Restart(_))))),
            can_be_watched: upgrades
                || touched().any(|resource| matches!(resource, Resource::Keepalived(_) | Resource::Balancer(_)))
                || new.resources.iter().any(|resource| matches!(resource, Resource::Check(_))),
            keys: differences.keys().cloned().chain(changes_dialect.then(|| Resource::KEEPALIVED_KEY.to_owned())).collect(),
plain_files: differences.iter().filter(|(_, (old, new))| old.iter().chain(new).all(|side| matches!(side, Resource::File(file) if file.triggers.is_empty()))).map(|(key, _)| key.clone()).collect(),
        }
    }

    /// It only says where connections go, and breaks none.
    pub fn only_steers(&self) -> bool {
        let steers = |key: &ResourceKey| {
            [Resource::BALANCER_KEY, Resource::DRAIN_KEY].contains(&key.as_str()) || key.starts_with("vip:")
        };
        !self.upgrades && self.keys.difference(&self.plain_files).all(steers)
    }

    pub fn is_nothing(&self) -> bool {
        self.keys.is_empty() && !self.upgrades
    }
}
