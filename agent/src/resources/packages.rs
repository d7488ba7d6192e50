//! A node's packages. Only those that Muster installed go with their entry, and none takes another's with it.

mod gap;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use muster_shared::desired::{PackageState, PackagesSpec, Resource};

use self::gap::{Gap, Owned};
use super::note::OWNED;
use super::{Detail, Difference, Kind, Machine, Original, Stage};
use crate::host::lock;
use crate::host::packages::{self, Forecast, Installed, Manager, Mark, Transaction};
use crate::host::systemd::UnitState;

impl Kind for PackagesSpec {
    fn stage(&self) -> Stage {
        Stage::Packages
    }

    fn paths(&self) -> Vec<&Path> {
        Vec::new()
    }

    fn remark(&self, machine: &Machine) -> Option<String> {
        machine.leaves_out("touch packages")
    }

    fn remember(&self, _: &Machine) -> Result<Original> {
        Ok(Original::default())
    }

    fn remember_more(&self, machine: &Machine, original: &mut Original) -> Result<()> {
        let Some(manager) = manager(machine)? else { return Ok(()) };
        let (mut owned, _turn) = (owned(Some(original))?, packages::turn());
        if !look(manager, self, &owned)?.0.transaction.install.is_empty() {
            // What another program is installing just now must not pass for Muster's.
            manager.settle()?;
        }
        let (gap, _) = look(manager, self, &owned)?;
        if !gap.transaction.install.is_empty() {
            let forecast = packages::with_fresh_lists(manager, || manager.foresee(&gap.transaction));
            owned.brought.extend(forecast.context("nothing was installed")?.comes);
        }
        owned.held.extend(gap.hold);
        owned.listed.extend(needed(self).map(str::to_owned));
        original.notes.insert(OWNED.to_owned(), serde_json::to_value(owned)?);
        Ok(())
    }

    fn forget_rest(&self, machine: &Machine, original: &mut Original) {
        let (Ok(Some(manager)), Ok(mut owned)) = (manager(machine), owned(Some(original))) else { return };
        owned.listed.retain(|name| needed(self).any(|needed| needed == name));
        owned.held.retain(|name| matches!(self.packages.get(name), Some(PackageState::Pinned(_))));
        if let Ok(there) = manager.installed(&owned.brought.iter().map(String::as_str).collect()) {
            owned.brought.retain(|name| there.iter().any(|package| package.name == *name));
        }
        original.notes.extend(serde_json::to_value(owned).map(|note| (OWNED.to_owned(), note)));
    }

    fn compare(&self, machine: &Machine, original: Option<&Original>, detail: Detail) -> Result<Option<Difference>> {
        let Some(manager) = manager(machine)? else { return Ok(None) };
        let (gap, _) = look(manager, self, &owned(original)?)?;
        let leaving = gap.leaving.iter().map(|name| format!("{name} would be removed"));
        let mut ways: Vec<_> = gap.ways.into_iter().chain(leaving).collect();
        // The plan that ends report-only mode shows these words.
        if detail == Detail::Diff && !ways.is_empty() {
            ways.push("changing that cannot be undone in full".to_owned());
        }
        Ok(Difference::of(ways))
    }

    fn apply(&self, machine: &Machine, original: &Original) -> Result<()> {
        let Some(manager) = manager(machine)? else { return Ok(()) };
        let (owned, _turn) = (owned(Some(original))?, packages::turn());
        let (gap, _) = look(manager, self, &owned)?;
        if !(gap.ways.is_empty() && gap.leaving.is_empty()) {
            manager.settle()?;
            let attempt = || transact(manager, self, &owned, machine);
            // Lists are fresh after `remember_more`, but not when a repair comes months later.
            match attempt() {
                Err(_) if !gap.transaction.install.is_empty() => packages::with_fresh_lists(manager, attempt),
                done => done,
            }?;
        }
        let (gap, _) = look(manager, self, &owned)?;
        for (names, mark) in [(&gap.hold, Mark::Held), (&gap.release, Mark::NotHeld), (&gap.leaving, Mark::Dependency)]
        {
            if !names.is_empty() {
                manager.mark(names, mark)?;
            }
        }
        let (gap, _) = look(manager, self, &owned)?;
        ensure!(gap.ways.is_empty(), "the package manager has run, and yet {}", gap.ways.join("; "));
        Ok(())
    }

    fn compare_original(&self, machine: &Machine, original: &Original, detail: Detail) -> Result<Option<Difference>> {
        Self::default().compare(machine, Some(original), detail)
    }

    fn restore(&self, machine: &Machine, original: &Original) -> Result<()> {
        Self::default().apply(machine, original)
    }
}

fn transact(manager: &dyn Manager, spec: &PackagesSpec, owned: &Owned, machine: &Machine) -> Result<()> {
    let (Gap { mut transaction, leaving, .. }, installed) = look(manager, spec, owned)?;
    let bystanders = |forecast: &Forecast| owned.bystanders(spec, &installed, &forecast.goes);
    let is_void = |transaction: &Transaction| transaction.install.is_empty() && transaction.remove.is_empty();
    let mut forecast = if is_void(&transaction) { Forecast::default() } else { manager.foresee(&transaction)? };
    if let names @ [_, ..] = &bystanders(&forecast)[..] {
        bail!("nothing was changed, as that would remove {}; if they may go, list them as absent", names.join(", "));
    }
    // Most often all can go, and one question is enough.
    let one_by_one = leaving.chunks(1).filter(|_| leaving.len() > 1);
    for names in [&leaving[..]].into_iter().chain(one_by_one) {
        if names.iter().all(|name| forecast.goes.contains(name)) {
            continue;
        }
        let wider = Transaction { remove: [&transaction.remove, names].concat(), ..transaction.clone() };
        let outcome = manager.foresee(&wider)?;
        if bystanders(&outcome).is_empty() && outcome.comes.is_subset(&forecast.comes) {
            (transaction, forecast) = (wider, outcome);
        }
    }
    for name in leaving.iter().filter(|name| !forecast.goes.contains(*name)) {
        tracing::info!("{name} stays, since another package needs it");
    }
    if is_void(&transaction) {
        return Ok(());
    }
    transaction.remove = forecast.goes.into_iter().collect();
    if !transaction.install.is_empty() {
        transaction.barred = new_services(machine)?;
    }
    let names = Vec::from_iter(transaction.install.iter().map(|(name, _)| name));
    tracing::info!("installing the packages {names:?}, and removing {:?}", transaction.remove);
    manager.carry_out(&transaction)
}

/// The units that a package may bring, and that the target starts or not once their files are there.
fn new_services(machine: &Machine) -> Result<Vec<String>> {
    let (wanted, mut units) = (lock(&machine.wanted).clone(), Vec::new());
    for resource in wanted.iter() {
        if let Resource::Service(service) = resource
            && service.running.is_some()
            && !UnitState::of(service.unit.as_str())?.is_up()
        {
            units.push(service.unit.to_string());
        }
    }
    Ok(units)
}

/// `None` when confined.
fn manager(machine: &Machine) -> Result<Option<&'static dyn Manager>> {
    (!machine.layout.is_confined()).then(packages::manager).transpose()
}

fn owned(original: Option<&Original>) -> Result<Owned> {
    let note = original.and_then(|original| original.notes.get(OWNED));
    note.map_or(Ok(Owned::default()), |note| Ok(serde_json::from_value(note.clone())?))
}

fn needed(spec: &PackagesSpec) -> impl Iterator<Item = &str> {
    spec.packages.iter().filter(|(_, state)| **state != PackageState::Absent).map(|(name, _)| name.as_str())
}

fn look(manager: &dyn Manager, spec: &PackagesSpec, owned: &Owned) -> Result<(Gap, Vec<Installed>)> {
    let names: BTreeSet<_> = spec.packages.keys().chain(&owned.listed).map(String::as_str).collect();
    let installed = manager.installed(&names)?;
    Ok((Gap::between(spec, owned, &installed), installed))
}
