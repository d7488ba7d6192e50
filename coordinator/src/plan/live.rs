//! The parts of a desired state that reload one service, so that each can be held back by itself.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use muster_shared::desired::{FileSpec, KeepalivedSpec, Resource, ResourceKey};

use super::change::{Difference, differences};
use super::render::Rendered;
use super::resources::Prepared;
use crate::fleet::Fleet;

/// What a change sets off, in words: "reload nginx.service".
pub type Service = String;

pub fn triggers_of(file: &FileSpec) -> Option<Service> {
    file.triggers.iter().map(ToString::to_string).reduce(|all, next| format!("{all}, {next}"))
}

/// Only what templates and exports fill. What Muster writes for VIPs is never held back.
fn service_of(resource: &Resource) -> Option<Service> {
    match resource {
        Resource::File(file) => triggers_of(file),
        Resource::Keepalived(spec) if spec.content.is_some() => Some("reload keepalived".to_owned()),
        _ => None,
    }
}

/// Whether a change of pools or exports could ever disturb a service.
pub fn has_services(fleet: &Fleet) -> bool {
    let mut templated = fleet.entries.iter().filter(|entry| entry.template.is_some()).map(|entry| &entry.resource);
    templated.any(|resource| matches!(resource, Resource::Keepalived(_)) || service_of(resource).is_some())
        || fleet.collects.iter().any(|entry| !entry.like.triggers.is_empty())
}

fn disturbed(difference: &Difference<'_>) -> Option<Service> {
    match *difference {
        (_, Some(Resource::Held { .. })) => None,
        (Some(old @ Resource::Keepalived(_)), Some(new)) if old.content() == new.content() => None,
        (old, new) => service_of(new.or(old)?),
    }
}

/// The services that going from one state to the other disturbs, each with the keys that do so.
pub fn services(old: &Rendered, new: &Rendered) -> BTreeMap<Service, BTreeSet<ResourceKey>> {
    let mut services = BTreeMap::<_, BTreeSet<_>>::new();
    if old.resources.iter().chain(new.resources.iter()).any(|resource| service_of(resource).is_some()) {
        for (key, difference) in differences(&old.resources, &new.resources) {
            if let Some(service) = disturbed(&difference) {
                services.entry(service).or_default().insert(key);
            }
        }
    }
    services
}

/// `onto`, with these keys as they are in `from`.
pub fn graft(onto: &Rendered, from: &Rendered, keys: &BTreeSet<ResourceKey>) -> Rendered {
    let mut grafted = onto.clone();
    let mut own: BTreeMap<_, _> = grafted.resources.0.drain(..).map(|own| (own.key.clone(), own)).collect();
    let mut theirs: HashMap<_, _> = own.extract_if(.., |key, _| keys.contains(key)).collect();
    // In the order of `from`, so that a state in which all changes are undone is the old state, digest and all.
    for prepared in &from.resources.0 {
        let replaced = theirs.remove(&prepared.key);
        grafted.resources.0.extend(match (replaced.as_ref().map(|replaced| &replaced.resource), &prepared.resource) {
            _ if !keys.contains(&prepared.key) => own.remove(&prepared.key),
            (Some(Resource::Keepalived(spec)), Resource::Keepalived(other)) => {
                let (content, sensitive) = (other.content, spec.sensitive || other.sensitive);
                Some(Prepared::new(Resource::Keepalived(KeepalivedSpec { content, sensitive, ..spec.clone() })))
            }
            _ => Some(prepared.clone()),
        });
    }
    grafted.resources.0.extend(own.into_values());
    let hashes = grafted.resources.iter().filter_map(Resource::content).map(|blob| blob.hash);
    let bytes = |hash| Some((hash, onto.contents.get(&hash).or(from.contents.get(&hash))?.clone()));
    grafted.contents = hashes.filter_map(bytes).collect();
    grafted
}

/// The state with "keep what you have" for the files of these services. It stands for a state that a restart forgot.
pub fn unknown_before(state: &Rendered, is_chosen: impl Fn(&Service) -> bool) -> Rendered {
    let mut unknown = state.clone();
    // The peers of a generated VIP must go on hearing of each other.
    let is_generated = |resource: &Resource| matches!(resource, Resource::Keepalived(spec) if spec.generated.is_some());
    for prepared in unknown.resources.0.iter_mut().filter(|prepared| !is_generated(&prepared.resource)) {
        if service_of(&prepared.resource).is_some_and(|service| is_chosen(&service)) {
            let reason = "its change is being tried on another node".to_owned();
            *prepared = Prepared::new(Resource::Held { key: prepared.key.clone(), reason });
        }
    }
    unknown
}
