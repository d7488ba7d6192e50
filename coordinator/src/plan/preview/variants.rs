//! Shows each change once, with all the nodes that get the very same.

use std::collections::BTreeMap;

use muster_shared::blob::Hash;
use muster_shared::desired::ResourceKey;

use super::{Action, PlannedChange};

/// Nodes whose renders all differ are not shown one by one.
const MOST_VARIANTS: usize = 3;

#[derive(Default)]
pub struct Variants {
    shown: BTreeMap<ResourceKey, Vec<(Hash, PlannedChange)>>,
    others: BTreeMap<ResourceKey, (blake3::Hasher, Vec<String>)>,
}

impl Variants {
    pub fn add(&mut self, node: &str, subject: &str, variant: Hash, describe: impl FnOnce() -> PlannedChange) {
        let variants = self.shown.entry(subject.to_owned()).or_default();
        if let Some((_, change)) = variants.iter_mut().find(|(known, _)| *known == variant) {
            change.nodes.push(node.to_owned());
        } else if variants.len() < MOST_VARIANTS {
            variants.push((variant, PlannedChange { nodes: vec![node.to_owned()], ..describe() }));
        } else {
            let (hasher, nodes) = self.others.entry(subject.to_owned()).or_default();
            hasher.update(&variant.0);
            nodes.push(node.to_owned());
        }
    }

    pub fn finish(mut self, salt: Hash) -> Vec<PlannedChange> {
        let mut changes = Vec::new();
        for (subject, variants) in self.shown {
            let action = variants.last().map_or(Action::Change, |(_, change)| change.action);
            changes.extend(variants.into_iter().map(|(_, change)| change));
            if let Some((mut hasher, nodes)) = self.others.remove(&subject) {
                let detail =
                    format!("further variants, not shown ({:.8})", Hash::from(hasher.update(&salt.0).finalize()));
                changes.push(PlannedChange { nodes, ..PlannedChange::new(action, subject, detail) });
            }
        }
        changes
    }
}
