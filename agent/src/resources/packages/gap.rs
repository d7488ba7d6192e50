//! What lies between the packages that are wanted and those that are there. No I/O.

use std::collections::BTreeSet;

use muster_shared::desired::{PackageState, PackagesSpec};
use serde::{Deserialize, Serialize};

use super::needed;
use crate::host::packages::{Installed, Transaction};

/// What Muster has to answer for. It is on disk before the package manager runs.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Owned {
    /// The names that were asked for. They may be virtual.
    pub listed: BTreeSet<String>,
    /// The packages that were not there before, dependencies included.
    pub brought: BTreeSet<String>,
    pub held: BTreeSet<String>,
}

impl Owned {
    /// Those among `going` that Muster has no right to remove.
    pub fn bystanders(&self, spec: &PackagesSpec, installed: &[Installed], going: &BTreeSet<String>) -> Vec<String> {
        let may_go = |name: &String| {
            spec.packages.get(name) == Some(&PackageState::Absent)
                || (self.brought.contains(name) && !installed.iter().any(|one| one.name == *name && serves(one, spec)))
        };
        going.iter().filter(|name| !may_go(name)).cloned().collect()
    }
}

#[derive(Debug, Default)]
pub struct Gap {
    /// In words, all but `leaving`.
    pub ways: Vec<String>,
    pub transaction: Transaction,
    /// Muster installed these for an entry that has gone. They go unless another package needs them.
    pub leaving: Vec<String>,
    pub hold: Vec<String>,
    pub release: Vec<String>,
}

impl Gap {
    pub fn between(spec: &PackagesSpec, owned: &Owned, installed: &[Installed]) -> Self {
        let mut gap = Self::default();
        let named = |name: &str| installed.iter().find(|package| package.name == name);
        for (name, state) in &spec.packages {
            let found = named(name);
            let trouble = found.map_or("is not installed", |_| "is half installed");
            match state {
                PackageState::Present if !installed.iter().any(|one| one.is_whole && one.answers_to(name)) => {
                    gap.ways.push(format!("{name} {trouble}"));
                    gap.transaction.install.push((name.clone(), None));
                }
                PackageState::Absent if found.is_some() => {
                    gap.ways.push(format!("{name} is installed"));
                    gap.transaction.remove.push(name.clone());
                }
                PackageState::Pinned(version) => gap.pin(name, version, installed, trouble),
                _ => {}
            }
        }
        for package in installed {
            let name = &package.name;
            if owned.held.contains(name)
                && package.is_held == Some(true)
                && !matches!(spec.packages.get(name), Some(PackageState::Pinned(_)))
            {
                gap.ways.push(format!("{name} is still held"));
                gap.release.push(name.clone());
                gap.transaction.moves_held = true;
            }
            let was_listed = owned.listed.iter().any(|listed| package.answers_to(listed));
            if was_listed && owned.brought.contains(name) && !serves(package, spec) && !spec.packages.contains_key(name)
            {
                gap.leaving.push(name.clone());
            }
        }
        gap
    }

    fn pin(&mut self, name: &str, version: &str, installed: &[Installed], trouble: &str) {
        let fits = |own: &String| version.strip_suffix('*').map_or(own == version, |stem| own.starts_with(stem));
        // A kernel, for one, can be there in several versions.
        let all = || installed.iter().filter(|package| package.name == name);
        let found = all().find(|package| package.versions.iter().any(fits)).or(all().next());
        let is_held = found.map_or(Some(false), |package| package.is_held);
        match found.filter(|package| package.is_whole) {
            Some(package) if package.versions.iter().any(fits) => {
                self.ways.extend((is_held == Some(false)).then(|| format!("{name} is not held")));
            }
            whole => {
                let own = whole.and_then(|package| package.versions.first());
                self.ways
                    .push(own.map_or(format!("{name} {trouble}"), |own| format!("{name} is {own}, not {version}")));
                self.transaction.install.push((name.to_owned(), Some(version.to_owned())));
                self.transaction.moves_held |= is_held == Some(true);
            }
        }
        self.hold.extend((is_held == Some(false)).then(|| name.to_owned()));
    }
}

/// Whether an entry needs it, under its own name or one that it provides.
fn serves(package: &Installed, spec: &PackagesSpec) -> bool {
    needed(spec).any(|name| package.answers_to(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn package(name: &str, version: &str) -> Installed {
        let (versions, provides) = (vec![version.to_owned()], vec![format!("any-{name}")]);
        Installed { name: name.to_owned(), versions, provides, is_whole: true, is_held: Some(false) }
    }

    fn names(names: &str) -> BTreeSet<String> {
        names.split(' ').map(str::to_owned).collect()
    }

    fn spec<const N: usize>(packages: [(&str, PackageState); N]) -> PackagesSpec {
        PackagesSpec { packages: packages.map(|(name, state)| (name.to_owned(), state)).into() }
    }

    #[test]
    fn a_released_note_opens_whole() {
        let entry: serde_json::Value = include_str!("../../record/tests/ledger.json").parse().unwrap();
        let note = &entry["entry"]["original"]["notes"][crate::resources::note::OWNED];
        let owned = Owned::deserialize(note).unwrap();
        crate::record::tests::assert_keeps(note, &serde_json::to_value(owned).unwrap(), "");
    }

    #[test]
    fn each_difference_is_named_and_a_provider_will_do() {
        use PackageState::{Absent, Pinned, Present};
        let broken = Installed { is_whole: false, ..package("broken", "1") };
        let installed = [package("a", "1.10"), package("b", "1.2-3"), package("c", "1"), broken];
        let pins = [Pinned("1.1".into()), Pinned("1.2*".into())];
        let [a, b] = pins;
        let wanted =
            spec([("a", a), ("any-a", Present), ("any-b", Absent), ("b", b), ("broken", Present), ("c", Absent)]);
        let ways = Gap::between(&wanted, &Owned::default(), &installed).ways;
        assert_eq!(ways, ["a is 1.10, not 1.1", "b is not held", "broken is half installed", "c is installed"]);
    }

    #[test]
    fn only_what_muster_brought_and_nothing_asks_for_may_go() {
        let installed = ["theirs", "ours", "virtual", "kept"].map(|name| package(name, "1"));
        let (listed, brought) = (names("theirs ours any-virtual kept"), names("ours virtual kept library"));
        let (owned, wanted) =
            (Owned { listed, brought, ..Owned::default() }, spec([("any-kept", PackageState::Present)]));
        assert_eq!(Gap::between(&wanted, &owned, &installed).leaving, ["ours", "virtual"]);
        assert_eq!(owned.bystanders(&wanted, &installed, &names("ours library kept theirs")), ["kept", "theirs"]);
    }
}
