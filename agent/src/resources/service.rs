//! A systemd unit that is running or stopped, and enabled or not.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use muster_shared::desired::ServiceSpec;

use super::note::{ENABLED, RUNNING};
use super::{Detail, Difference, Kind, Machine, Original, Stage};
use crate::host::lock;
use crate::host::systemd::{self, UnitState};

impl Kind for ServiceSpec {
    fn stage(&self) -> Stage {
        Stage::Service
    }

    fn paths(&self) -> Vec<&Path> {
        Vec::new()
    }

    fn remark(&self, machine: &Machine) -> Option<String> {
        machine.leaves_out("touch services")
    }

    fn is_starting(&self, machine: &Machine) -> bool {
        machine.is_starting(self.unit.as_str())
    }

    fn remember(&self, _: &Machine) -> Result<Original> {
        Ok(Original::default())
    }

    /// Notes how the unit was before, for as long as Muster decides that.
    fn remember_more(&self, machine: &Machine, original: &mut Original) -> Result<()> {
        let Some(unit) = look(self, machine)? else { return Ok(()) };
        for (note, wanted, was) in
            [(RUNNING, self.running, unit.is_up()), (ENABLED, self.enabled, unit.can_be_disabled())]
        {
            if wanted.is_some() {
                original.notes.entry(note.to_owned()).or_insert(was.into());
            }
        }
        Ok(())
    }

    fn forget_rest(&self, _: &Machine, original: &mut Original) {
        original.notes.retain(|note, _| if note == RUNNING { self.running.is_some() } else { self.enabled.is_some() });
    }

    fn compare(&self, machine: &Machine, original: Option<&Original>, _: Detail) -> Result<Option<Difference>> {
        let Some(unit) = look(self, machine)? else { return Ok(None) };
        let gap = Gap::between(self, original, &unit)?;
        let running = gap.running.map(|_| format!("it is {}", unit.summary()));
        let enabled = gap.enabled.map(|wanted| format!("it is {}enabled", if wanted { "not " } else { "" }));
        Ok(Difference::of(running.into_iter().chain(enabled)))
    }

    fn apply(&self, machine: &Machine, original: &Original) -> Result<()> {
        let Some(unit) = look(self, machine)? else { return Ok(()) };
        let gap = Gap::between(self, Some(original), &unit)?;
        if let Some(wanted) = gap.enabled {
            let verb = if wanted { "enable" } else { "disable" };
            systemd::systemctl(verb, &unit.id).with_context(|| format!("cannot {verb} {}", self.unit))?;
        }
        match gap.running {
            Some(true) => {
                // Its log may quote any file, and nothing tells which of them it reads.
                let wanted = lock(&machine.wanted).clone();
                let sensitive = wanted.iter().filter_map(super::kind).any(Kind::is_sensitive);
                systemd::drive("start", &unit.id, sensitive).with_context(|| format!("cannot start {}", self.unit))
            }
            Some(false) => {
                systemd::systemctl("stop", &unit.id).with_context(|| format!("cannot stop {}", self.unit))?;
                // A trigger would start a unit that is marked as failed.
                let _ = systemd::systemctl("reset-failed", &unit.id);
                Ok(())
            }
            None => Ok(()),
        }
    }

    fn compare_original(&self, machine: &Machine, original: &Original, detail: Detail) -> Result<Option<Difference>> {
        unmanaged(self).compare(machine, Some(original), detail)
    }

    fn restore(&self, machine: &Machine, original: &Original) -> Result<()> {
        unmanaged(self).apply(machine, original)
    }
}

/// What the unit should be and is not.
#[derive(Default)]
struct Gap {
    running: Option<bool>,
    enabled: Option<bool>,
}

impl Gap {
    /// What the spec leaves open goes back to how it was, if Muster has had a hand in it.
    fn between(spec: &ServiceSpec, original: Option<&Original>, unit: &UnitState) -> Result<Self> {
        if !unit.exists() {
            ensure!(spec.running != Some(true) && spec.enabled != Some(true), "this machine has no unit {}", spec.unit);
            return Ok(Self::default());
        }
        if spec.running == Some(true) && unit.is_one_shot() {
            bail!("{} ends by itself, so it cannot be kept running; give `enabled` alone, or start a timer", spec.unit);
        }
        let was = |note| original?.notes.get(note)?.as_bool();
        let running = spec.running.or(was(RUNNING)).filter(|run| if *run { !unit.is_up() } else { !unit.is_stopped() });
        let enabled = spec.enabled.or(was(ENABLED));
        Ok(Self {
            running,
            enabled: enabled.filter(|on| if *on { !unit.is_enabled() } else { unit.can_be_disabled() }),
        })
    }
}

fn unmanaged(spec: &ServiceSpec) -> ServiceSpec {
    ServiceSpec { unit: spec.unit.clone(), running: None, enabled: None }
}

/// `None` when confined.
fn look(spec: &ServiceSpec, machine: &Machine) -> Result<Option<UnitState>> {
    machine.unit(spec.unit.as_str())
}
