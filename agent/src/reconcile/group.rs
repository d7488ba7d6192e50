//! Sorts a target and the ledger into groups, each of which is applied and reverted as one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use muster_shared::blob::{Blob, Hash};
use muster_shared::desired::{Resource, ResourceKey};
use muster_shared::report::ResourceState;

use super::action::Action;
use super::ledger::{Contents, Entry};
use super::order::Step;
use super::{Mode, Target};
use crate::host::systemd;
use crate::resources::{self, Kind, Stage};

#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "nearly every goal is a version")]
pub enum Goal {
    Version(Resource),
    Gone,
    /// Keep the last good version, if there is one, and report this.
    Standing(ResourceState, String),
}

impl Goal {
    /// Whether it is not what the ledger has as good.
    pub fn is_change(&self, entry: Option<&Entry>) -> bool {
        match self {
            Self::Version(version) => entry.and_then(|entry| entry.good.as_ref()) != Some(version),
            Self::Gone => entry.is_some_and(|entry| entry.original.is_some()),
            Self::Standing(..) => false,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Group {
    pub mode: Mode,
    /// That of its latest member.
    pub stage: Stage,
    /// All of its members go.
    pub is_removal: bool,
    pub has_actions: bool,
    /// Those that its members define, trigger or are.
    pub units: BTreeSet<String>,
    /// In the order to apply them. Removals go first, so that a validator sees the directory as it will be.
    pub members: Vec<(ResourceKey, Goal)>,
    /// The members that go, and are among [`Target::unconfirmed`].
    pub withdrawn: BTreeSet<ResourceKey>,
}

impl Group {
    pub fn step(&self) -> Step {
        Step { stage: self.stage, is_removal: self.is_removal, since: None }
    }
    pub fn keys(&self) -> impl Iterator<Item = &ResourceKey> {
        self.members.iter().map(|(key, _)| key)
    }

    fn versions(&self) -> impl Iterator<Item = &Resource> {
        self.members.iter().filter_map(|(_, goal)| if let Goal::Version(version) = goal { Some(version) } else { None })
    }

    pub fn contents(&self) -> impl Iterator<Item = Blob> {
        self.versions().filter_map(Resource::content)
    }

    /// Identifies what is wanted of the group. A fix to one file must give the others another chance too.
    pub fn fingerprint(&self) -> Hash {
        Hash::of(&serde_json::to_vec(&self.versions().collect::<Vec<_>>()).unwrap_or_default())
    }
}

/// In their order, each with whether it has a change to make.
pub fn groups(target: &Target, ledger: &Contents) -> Vec<(Arc<Group>, bool)> {
    let goals = Vec::from_iter(goals(target, ledger));
    let kinds: Vec<Vec<&dyn Kind>> = (goals.iter())
        .map(|(key, goal)| {
            let wanted = if let Goal::Version(version) = goal { resources::kind(version) } else { None };
            wanted.into_iter().chain(ledger.entries.get(key).into_iter().flat_map(Entry::kinds)).collect()
        })
        .collect();

    let stage = |index: usize| kinds[index].first().map_or(Stage::PlainFile, |kind| kind.stage());
    let mut units = vec![Vec::new(); goals.len()];
    let mut sets = Sets((0..goals.len()).collect());
    let mut by_subject = BTreeMap::new();
    let mut by_path: BTreeMap<&Path, usize> = BTreeMap::new();
    let mut has_actions = vec![false; goals.len()];
    for (index, (key, goal)) in goals.iter().enumerate() {
        if let Goal::Version(Resource::Service(service)) = goal {
            units[index].push(service.unit.to_string());
        }
        let owed = ledger.entries.get(key).into_iter().flat_map(|entry| entry.owed.iter().cloned());
        for action in kinds[index].iter().flat_map(|kind| Action::all_of(*kind)).chain(owed) {
            has_actions[index] = true;
            if let Some(subject) = action.subject() {
                if let Action::Reload(unit) = &subject {
                    units[index].push(unit.clone());
                }
                // Packages come between an early file and the others, so each side runs the trigger for itself.
                sets.join(index, *by_subject.entry((stage(index) == Stage::EarlyFile, subject)).or_insert(index));
            }
        }
        for path in kinds[index].iter().flat_map(|kind| kind.paths()) {
            units[index].extend(path.to_str().and_then(systemd::unit_of_file).map(str::to_owned));
            sets.join(index, *by_path.entry(path).or_insert(index));
        }
    }
    // Where a file gives way to a directory of the same name, or the reverse, the removal has to come first.
    for (path, index) in &by_path {
        path.ancestors().filter_map(|above| by_path.get(above)).for_each(|other| sets.join(*index, *other));
    }

    let mut order: Vec<_> = (0..goals.len()).collect();
    order.sort_by_key(|index| match goals[*index].1 {
        Goal::Gone => (None, Reverse(Some(stage(*index)))),
        _ => (Some(stage(*index)), Reverse(None)),
    });
    let mut groups = BTreeMap::new();
    for index in order {
        let empty = || Group {
            mode: target.mode,
            stage: stage(index),
            is_removal: true,
            has_actions: false,
            units: BTreeSet::new(),
            members: Vec::new(),
            withdrawn: BTreeSet::new(),
        };
        let group = groups.entry(sets.find(index)).or_insert_with(empty);
        group.stage = group.stage.max(stage(index));
        group.has_actions |= has_actions[index];
        group.units.extend(std::mem::take(&mut units[index]));
        let (key, goal) = goals[index].clone();
        group.is_removal &= goal == Goal::Gone;
        if goal == Goal::Gone && target.unconfirmed.contains(&key) {
            group.withdrawn.insert(key.clone());
        }
        group.members.push((key, goal));
    }
    let mut groups: Vec<_> = groups.into_values().map(Arc::new).collect();
    groups.sort_by_key(|group| group.step().rank());
    let is_changing = |group: &Group| {
        target.mode == Mode::Enforce && group.members.iter().any(|(key, goal)| goal.is_change(ledger.entries.get(key)))
    };
    groups.into_iter().map(|group| (group.clone(), is_changing(&group))).collect()
}

fn goals(target: &Target, ledger: &Contents) -> BTreeMap<ResourceKey, Goal> {
    let mut goals: BTreeMap<_, _> = ledger.entries.keys().map(|key| (key.clone(), Goal::Gone)).collect();
    for key in ledger.foreign.keys() {
        let why = "a newer agent manages this, and this one leaves it as it is".to_owned();
        let goal =
            if target.mode == Mode::LetGo { Goal::Gone } else { Goal::Standing(ResourceState::Unsupported, why) };
        goals.insert(key.clone(), goal);
    }
    for resource in target.resources.iter().filter(|_| target.mode != Mode::LetGo) {
        let goal = match resource {
            _ if !resource.is_kept_on_machine() => continue,
            Resource::Held { reason, .. } => Goal::Standing(ResourceState::Held, reason.clone()),
            Resource::Unknown { kind, .. } => {
                Goal::Standing(ResourceState::Unsupported, format!("this agent does not know the kind {kind:?}"))
            }
            _ if ledger.foreign.contains_key(&resource.key()) => continue,
            _ => Goal::Version(resource.clone()),
        };
        goals.insert(resource.key(), goal);
    }
    goals
}

/// Disjoint sets of indices. Each points towards the lowest of its set.
struct Sets(Vec<usize>);

impl Sets {
    fn find(&mut self, mut index: usize) -> usize {
        while self.0[index] != index {
            self.0[index] = self.0[self.0[index]];
            index = self.0[index];
        }
        index
    }

    fn join(&mut self, one: usize, other: usize) {
        let (one, other) = (self.find(one), self.find(other));
        self.0[one.max(other)] = one.min(other);
    }
}
