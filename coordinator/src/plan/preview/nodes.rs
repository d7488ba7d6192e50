//! Renders each node from the proposal, and compares that with what it has.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use muster_shared::blob::Hash;
use muster_shared::desired::Resource;
use muster_shared::report::ResourceState;
use muster_shared::wire;

use super::resources::describe;
use super::variants::Variants;
use super::{Action, PlannedChange, Preview, is_nameless};
use crate::plan::change::{self, differences};
use crate::plan::naming::Register;
use crate::plan::render::{Member, Rendered, Renderer};
use crate::plan::{recovery, vip};
use crate::world::Node;

impl Preview<'_> {
    pub(super) fn node_changes(&self, mut after: Vec<Node>, warnings: &mut Vec<String>) -> Vec<PlannedChange> {
        let fleet = &self.proposal.fleet;
        after.sort_by(|a, b| (&a.pool, a.index).cmp(&(&b.pool, b.index)));
        let mut register = Register::of(after.iter());
        let mut renderer = if self.is_blind { Renderer::default().blinded() } else { Renderer::default() };
        for node in &mut after {
            if let Some(renamed) = register.renamed(node, fleet) {
                register.remove(node);
                register.add(&renamed);
                *node = renamed;
            }
            node.reports_only = fleet.pools.get(&node.pool).is_some_and(|pool| !pool.enforce);
            renderer.observe(&node.id, Some(node));
            renderer.publish(&node.id, self.world.seen.exports.get(&node.id));
        }

        renderer.observe_floating(&self.world.seen.floating);
        for (name, roster) in vip::selection::forecast(self.world, self.proposal, &after, self.now.wall) {
            renderer.observe_roster(&name, Some((&roster, self.proposal)));
        }

        let mut variants = Variants::default();
        let (mut reached, mut left_out) = (HashSet::new(), BTreeSet::new());
        let nothing = Arc::new(Rendered { enforce: true, ..Rendered::default() });
        for node in after.iter().filter(|node| node.approved) {
            let (old, new) =
                (self.outputs.get(&node.id).unwrap_or(&nothing), renderer.render(self.proposal, &Member::of(node)));
            for key in new.resources.keys() {
                if !reached.contains(key) {
                    reached.insert(key.clone());
                }
            }
            left_out.extend(new.left_out.iter().flat_map(|all| all.iter().take(5)).map(ToString::to_string));
            let label = match (self.world.nodes.get(&node.id), &node.claim) {
                (Some(present), _) => present.name.to_string(),
                (None, Some(claim)) if is_nameless(node, fleet) => claim.access.machine(),
                (None, _) => node.name.to_string(),
            };
            self.compare(node, &label, old, &new, &mut variants);
        }

        warnings.extend(left_out.iter().take(20).map(|warning| self.world.seen.mask.of_whole_secrets().hide(warning)));

        // Entries that select no node yet are still part of what is applied.
        let known = self.world.goal().map(|(goal, _)| goal.fleet.entries.iter().map(|entry| entry.resource.key()));
        reached.extend(known.into_iter().flatten());
        let unreached =
            fleet.entries.iter().map(|entry| entry.resource.key()).filter(|key| reached.insert(key.clone()));
        let unreached = unreached.map(|key| PlannedChange::new(Action::Add, key, "no node is selected yet".into()));
        variants.finish(self.salt).into_iter().chain(unreached).collect()
    }

    fn compare(&self, node: &Node, label: &str, old: &Rendered, new: &Rendered, variants: &mut Variants) {
        let mut note = |action, subject: &str, detail: String| {
            variants.add(label, subject, Hash::of(detail.as_bytes()), || {
                PlannedChange::new(action, subject.to_owned(), detail.clone())
            });
        };
        if let Some((notes, has_it)) = recovery::plan_notes(self.world, node, old, new) {
            notes.into_iter().for_each(|(subject, detail)| note(Action::Change, subject, detail));
            if has_it {
                return;
            }
        }
        if let Some((build, wanted)) = node.build.as_ref().zip(new.agent.as_ref()) {
            let versions = format!("{} -> {}", build.commit.short(), wanted.commit.short());
            if change::upgrades(old, new, build) {
                note(Action::Change, "agent", versions);
            } else if wanted.binary.is_none() && !wanted.is_met_by(&build.commit, build.binary) {
                note(Action::Hold, "agent", format!("{versions}: there is no binary for {}", wanted.arch));
            }
        }
        match (old.enforce, new.enforce) {
            (true, false) => {
                note(Action::Change, "enforce", "off: differences are reported, and nothing is changed".into())
            }
            (false, true) => {
                note(Action::Change, "enforce", "on: the differences that were reported are put right".into())
            }
            _ => {}
        }

        let differences = differences(&old.resources, &new.resources);
        // A VIP is described once, and not for each of its peers.
        let is_of_vip = |side: &Option<&Resource>| side.is_none_or(|resource| matches!(resource, Resource::Vip(_)));
        for (key, (before, after)) in
            differences.iter().filter(|(_, (before, after))| !is_of_vip(before) || !is_of_vip(after))
        {
            // A machine that has not joined is only a forecast: it has no facts, and perhaps no name.
            let unjoined = node.facts.is_none();
            if unjoined && key == Resource::HOSTNAME_KEY {
                continue;
            }
            let variant = {
                let [old, new] = [before, after].map(|side| side.map_or([0; 32], |side| wire::resource_digest(side).0));
                Hash::of(&[&old[..], &new, &[u8::from(unjoined)]].concat())
            };
            variants.add(label, key, variant, || match after {
                Some(Resource::Held { reason, .. }) if unjoined => PlannedChange::new(
                    Action::Add,
                    key.clone(),
                    format!("rendered once the machines have joined ({reason})"),
                ),
                _ => describe(key, before.map(|before| (before, old)), after.map(|after| (after, new)), self.read),
            });
        }
        let status = self.world.seen.presence.get(&node.id).and_then(|presence| presence.status.as_ref());
        let reported = status.iter().flat_map(|status| &status.resources).filter(|_| new.enforce && !old.enforce);
        for resource in reported.filter(|r| r.state == ResourceState::Differs && !differences.contains_key(&r.key)) {
            let variant = Hash::of(format!("{:?}{:?}", resource.message, resource.diff).as_bytes());
            let detail = resource.message.clone().unwrap_or_else(|| "it differs on the machine".to_owned());
            let change = || PlannedChange {
                diff: resource.diff.clone(),
                ..PlannedChange::new(Action::Change, resource.key.clone(), detail)
            };
            variants.add(label, &resource.key, variant, change);
        }
    }
}
