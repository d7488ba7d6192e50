//! The plan: what a proposed revision would change, as a value that can be shown, saved and compared.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use muster_shared::blob::Hash;
use muster_shared::desired::{Resource, ResourceKey};
use muster_shared::names::{Name, NodeId};
use muster_shared::report::ResourceState;
use muster_shared::wire;
use serde::{Deserialize, Serialize};

use super::change::{self, differences};
use super::claims::{Availability, Survey};
use super::cloud;
use super::describe::{Read, describe};
use super::naming::Register;
use super::render::{Member, Rendered, Renderer};
use super::reshape::Newcomer;
use super::vip;
use crate::fleet::Fleet;
use crate::world::{Node, Now, Revision, World};

/// Nodes whose renders all differ are not shown one by one.
const MOST_VARIANTS: usize = 3;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Plan {
    pub fleet: Name,
    pub changes: Vec<PlannedChange>,
    pub warnings: Vec<String>,
    /// Changes with the proposal, with the latest revision and with any of the changes. `apply` refuses a stale one.
    pub fingerprint: Hash,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct PlannedChange {
    pub action: Action,
    /// A resource's key, or `pool:NAME`, `machine:ADDRESS`, `node:NAME`, `agent`, `enforce` or `settings`.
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
    pub(super) fn new(action: Action, subject: String, detail: String) -> Self {
        Self { action, subject, nodes: Vec::new(), details: vec![detail], diff: None, destroys: false }
    }
}

pub struct Preview<'a> {
    pub world: &'a World,
    /// Each managed node's present desired state.
    pub outputs: &'a BTreeMap<NodeId, Arc<Rendered>>,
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
        let mut after: Vec<_> = self.reshaped.values().filter(|node| !node.leaving).cloned().collect();
        changes.extend(self.claims(&mut after, &mut warnings));
        changes.extend(cloud::preview::changes(self.world, fleet, &mut after, &mut warnings, self.now));
        if revises {
            changes.extend(self.secret_changes());
            changes.extend(vip::describe::changes(self.world, self.proposal));
            changes.extend(self.node_changes(after, &mut warnings));
            let goal = self.world.goal().map(|(goal, _)| goal);
            let same = goal.is_some_and(|goal| goal.fleet == *fleet && goal.agent.is_same_build(&self.proposal.agent));
            if changes.is_empty() && !same {
                changes.push(PlannedChange::new(Action::Change, "settings".into(), "no node is touched".into()));
            }
        }
        let texts = changes.iter_mut().flat_map(|change| change.details.iter_mut().chain(&mut change.diff));
        self.world.seen.mask.hide_in(texts);
        self.world.seen.mask.hide_in_keys(changes.iter_mut().map(|change| &mut change.subject));
        let basis = (self.salt, &self.proposal.pins, self.proposal.number, &**fleet, &self.proposal.agent, &changes);
        let fingerprint = Hash::of(&serde_json::to_vec(&basis).unwrap_or_default());
        Plan { fleet: fleet.name.clone(), changes, warnings, fingerprint }
    }

    fn secret_changes(&self) -> impl Iterator<Item = PlannedChange> {
        self.proposal.pins.iter().filter_map(|(name, new)| {
            let old = self.world.goal()?.0.pins.get(name).filter(|old| *old != new)?;
            let detail = format!("version {} -> {}", old.number, new.number);
            Some(PlannedChange::new(Action::Change, format!("secret:{name}"), detail))
        })
    }

    fn pool_changes(&self) -> Vec<PlannedChange> {
        let (old, new) = (self.world.fleet(), &self.proposal.fleet);
        let had = |pool: &Name| old.is_some_and(|old| old.pools.contains_key(pool));
        let mut changes = Vec::new();
        if let Some(old) = old.filter(|old| old.name != new.name) {
            let detail =
                format!("this coordinator keeps fleet {}, and the file describes fleet {}", old.name, new.name);
            changes.push(PlannedChange {
                destroys: !self.world.nodes.is_empty(),
                ..PlannedChange::new(Action::Change, "fleet".into(), detail)
            });
        }
        for (name, pool) in new.pools.iter().filter(|(name, _)| !had(name)) {
            let (action, detail) = match (&pool.renamed_from, &pool.rack) {
                (Some(from), _) if had(from) => (Action::Change, format!("renamed from {from}")),
                (_, Some(rack)) => {
                    (Action::Add, format!("{} of {} machines from {}", rack.size, rack.machines.len(), rack.provider))
                }
                (_, None) => match &pool.cloud {
                    Some(cloud) => (
                        Action::Add,
                        format!("{} machines from {} ({})", cloud.size, cloud.account.name, cloud.account.cloud),
                    ),
                    None => (Action::Add, "machines join it with a token".to_owned()),
                },
            };
            changes.push(PlannedChange::new(action, format!("pool:{name}"), detail));
        }
        let lives_on = |name: &Name| {
            new.pools.contains_key(name) || new.pools.values().any(|pool| pool.renamed_from.as_ref() == Some(name))
        };
        for name in old.iter().flat_map(|old| old.pools.keys()).filter(|name| !lives_on(name)) {
            changes.push(PlannedChange::new(
                Action::Remove,
                format!("pool:{name}"),
                "it is no longer in the file".into(),
            ));
        }

        let is_out = |node: &Node| {
            self.world.is_singled_out(node) && self.world.nodes.get(&node.id).is_some_and(|present| present.leaving)
        };
        let mut leaving: Vec<_> = self.reshaped.values().filter(|node| node.leaving && !is_out(node)).collect();
        leaving.sort_by_key(|node| (&node.pool, node.index));
        changes.extend(leaving.into_iter().map(|node| {
            if let Some(server) = self.world.servers.get(&node.id) {
                return cloud::preview::removal(node, server);
            }
            let detail = match &node.claim {
                Some(claim) => {
                    format!("release {}: its files are restored and the agent is removed", claim.access.machine())
                }
                None => "its files are restored, and it cannot come back without a new token".to_owned(),
            };
            PlannedChange {
                destroys: node.claim.is_none(),
                ..PlannedChange::new(Action::Remove, format!("node:{}", node.name), detail)
            }
        }));
        changes
    }

    /// Adds the nodes that claims are expected to bring to `after`. Nothing is contacted, so it is a forecast.
    fn claims(&self, after: &mut Vec<Node>, warnings: &mut Vec<String>) -> Vec<PlannedChange> {
        let (fleet, survey) = (&self.proposal.fleet, Survey::new(self.world));
        let mut register = Register::of(after.iter());
        let claimed: BTreeSet<_> =
            after.iter().filter_map(|node| Some(node.claim.as_ref()?.access.machine())).collect();
        let mut serial = self.world.control.last_serial;
        let mut changes = Vec::new();
        for (pool, rack) in fleet.racks() {
            let (have, open): (Vec<_>, Vec<_>) =
                rack.machines.iter().partition(|m| claimed.contains(&m.access.machine()));
            let lack = rack.size.saturating_sub(have.len());
            if open.len() < lack {
                warnings.push(format!(
                    "no machines left in pool {pool}: it wants {}, and lists {}",
                    rack.size,
                    rack.machines.len()
                ));
            }
            let trouble = |id: &String| match survey.availability(id) {
                Availability::Unavailable(_) => self.world.seen.visits.get(id).and_then(|visit| visit.trouble()),
                _ => None,
            };
            let mut open: Vec<_> = open.into_iter().map(|machine| (machine, machine.access.machine())).collect();
            open.sort_by_key(|(_, id)| trouble(id).is_some());
            for (machine, id) in open.into_iter().take(lack) {
                warnings.extend(trouble(&id).map(|why| format!("{id} was not available when last tried: {why}")));
                serial += 1;

                let Ok(arch) = std::env::consts::ARCH.parse() else { continue };
                let newcomer = Newcomer {
                    id: Newcomer::forecast_id(serial),
                    serial,
                    pool,
                    own_name: "",
                    in_zones: &BTreeMap::new(),
                    machine: Some((machine, arch)),
                };
                let Some(node) = newcomer.into_node(fleet, &register, self.now) else { continue };
                let name = if is_nameless(&node, fleet) {
                    "under its own name".to_owned()
                } else {
                    format!("as {}", node.name)
                };
                changes.push(PlannedChange::new(
                    Action::Add,
                    format!("machine:{id}"),
                    format!("claim it for pool {pool}, {name}, if it is free"),
                ));
                register.add(&node);
                after.push(node);
            }
        }
        changes
    }

    fn node_changes(&self, mut after: Vec<Node>, warnings: &mut Vec<String>) -> Vec<PlannedChange> {
        let fleet = &self.proposal.fleet;
        after.sort_by(|a, b| (&a.pool, a.index).cmp(&(&b.pool, b.index)));
        let mut register = Register::of(after.iter());
        let mut renderer = Renderer::default();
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

        let mut gathered = Gathered::default();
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
            self.compare(node, &label, old, &new, &mut gathered);
        }

        warnings.extend(left_out.iter().take(20).map(|warning| self.world.seen.mask.hide(warning)));

        // Entries that select no node yet are still part of what is applied.
        let known = self.world.goal().map(|(goal, _)| goal.fleet.entries.iter().map(|entry| entry.resource.key()));
        reached.extend(known.into_iter().flatten());
        let unreached =
            fleet.entries.iter().map(|entry| entry.resource.key()).filter(|key| reached.insert(key.clone()));
        let unreached = unreached.map(|key| PlannedChange::new(Action::Add, key, "no node is selected yet".into()));
        gathered.finish(self.salt).into_iter().chain(unreached).collect()
    }

    fn compare(&self, node: &Node, label: &str, old: &Rendered, new: &Rendered, gathered: &mut Gathered) {
        let mut note = |action, subject: &str, detail: String| {
            gathered.add(label, subject, Hash::of(detail.as_bytes()), || {
                PlannedChange::new(action, subject.to_owned(), detail.clone())
            });
        };
        if let Some((notes, has_it)) = super::recovery::fate(self.world, node, old, new) {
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
            gathered.add(label, key, variant, || match after {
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
            gathered.add(label, &resource.key, variant, change);
        }
    }
}

fn is_nameless(node: &Node, fleet: &Fleet) -> bool {
    fleet.pools.get(&node.pool).is_none_or(|pool| pool.hostname.is_none())
}

/// Changes, with the nodes that get the very same one together.
#[derive(Default)]
struct Gathered {
    variants: BTreeMap<ResourceKey, Vec<(Hash, PlannedChange)>>,
    others: BTreeMap<ResourceKey, (blake3::Hasher, Vec<String>)>,
}

impl Gathered {
    fn add(&mut self, node: &str, subject: &str, variant: Hash, describe: impl FnOnce() -> PlannedChange) {
        let variants = self.variants.entry(subject.to_owned()).or_default();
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

    fn finish(mut self, salt: Hash) -> Vec<PlannedChange> {
        let mut changes = Vec::new();
        for (subject, variants) in self.variants {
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
