//! keepalived with a given config: installed, enabled and running. A running one is reloaded, never restarted.

use std::path::Path;

use anyhow::{Context, Result};
use muster_shared::desired::{Command, KEEPALIVED_CONFIG, KeepalivedSpec, OnRemove, Trigger};

use super::candidate::Candidate;
use super::{Detail, Difference, Kind, Machine, Original, Stage, file};
use crate::host::shape::{Attributes, Shape, Source};
use crate::host::systemd::{self, UnitState};
use crate::host::{packages, process};

pub const UNIT: &str = "keepalived.service";
const PROGRAM: &str = "keepalived";
// Notes of how the service was before.
const RUNNING: &str = "running";
const ENABLED: &str = "enabled";

impl Kind for KeepalivedSpec {
    fn stage(&self) -> Stage {
        Stage::Keepalived
    }

    fn paths(&self) -> Vec<&Path> {
        vec![config()]
    }

    fn triggers(&self) -> Vec<Trigger> {
        UNIT.parse().map(Trigger::Reload).into_iter().collect()
    }

    fn on_remove(&self) -> OnRemove {
        self.on_remove
    }

    fn is_sensitive(&self) -> bool {
        self.sensitive
    }

    fn remark(&self, machine: &Machine) -> Option<String> {
        machine.layout.is_confined().then(|| "a confined agent does not check, start or reload keepalived".to_owned())
    }

    fn remember(&self, machine: &Machine) -> Result<Original> {
        let mut original = Original::default();
        if let Some(service) = service(machine)? {
            // One that is still starting at boot counts as running.
            let running = !service.is_stopped() && !service.has_crashed();
            original.notes.insert(RUNNING.to_owned(), running.into());
            original.notes.insert(ENABLED.to_owned(), service.is_enabled().into());
        }
        original.save_file(machine, "keepalived", config())?;
        Ok(original)
    }

    fn compare(&self, machine: &Machine, original: Option<&Original>, detail: Detail) -> Result<Option<Difference>> {
        let wanted = Shape::File { content: own(self), attributes: attributes(self, machine, original)? };
        let stored = machine.blobs.path(own(self).hash);
        let of_config = file::compare(machine, config(), &wanted, Source::Stored(&stored), detail)?;
        let of_service = service(machine)?.and_then(|service| match service {
            _ if !service.exists() => Some("keepalived is not installed"),
            _ if !service.is_running() => Some("keepalived is not running"),
            _ if !service.is_enabled() => Some("keepalived is not enabled"),
            _ => None,
        });
        Ok(combine(of_config, of_service))
    }

    fn validate(&self, machine: &Machine, original: &Original, sensitive: bool) -> Result<()> {
        if machine.layout.is_confined() {
            return Ok(());
        }
        install()?;
        let arguments = ["--config-test", "--use-file", "{path}"].map(str::to_owned).into();
        let attributes = attributes(self, machine, Some(original))?;
        Candidate { path: config(), content: own(self), attributes, sensitive }
            .validate(machine, &Command { program: PROGRAM.to_owned(), arguments })
    }

    fn apply(&self, machine: &Machine, original: &Original) -> Result<()> {
        if !machine.layout.is_confined() {
            install()?;
        }
        file::put_blob(machine, config(), own(self), attributes(self, machine, Some(original))?)
    }

    fn activate(&self, machine: &Machine, sensitive: bool) -> Result<()> {
        let Some(service) = service(machine)? else { return Ok(()) };
        if !service.is_running() {
            systemd::drive("start", UNIT, sensitive).context("cannot start keepalived")?;
        }
        if !service.is_enabled() {
            systemd::systemctl("enable", UNIT).context("cannot enable keepalived")?;
        }
        Ok(())
    }

    fn compare_original(&self, machine: &Machine, original: &Original, detail: Detail) -> Result<Option<Difference>> {
        let of_service = service(machine)?.and_then(|service| match service {
            _ if service.is_running() && !was(original, RUNNING) => Some("keepalived would be stopped"),
            _ if service.is_enabled() && !was(original, ENABLED) => Some("keepalived would be disabled"),
            _ => None,
        });
        Ok(combine(original.compare_file(machine, config(), detail)?, of_service))
    }

    fn restore(&self, machine: &Machine, original: &Original) -> Result<()> {
        let Some(service) = service(machine)?.filter(UnitState::exists) else {
            return original.restore_file(machine, config());
        };
        if !was(original, RUNNING) {
            systemd::systemctl("stop", UNIT)?;
            // The reload that follows would start a unit that is marked as failed.
            let _ = systemd::systemctl("reset-failed", UNIT);
        }
        if !was(original, ENABLED) && service.is_enabled() {
            systemd::systemctl("disable", UNIT)?;
        }
        original.restore_file(machine, config())?;
        if was(original, RUNNING) && !service.is_running() {
            systemd::drive("start", UNIT, self.sensitive)?;
        }
        Ok(())
    }
}

fn config() -> &'static Path {
    Path::new(KEEPALIVED_CONFIG)
}

/// `None` when confined.
fn service(machine: &Machine) -> Result<Option<UnitState>> {
    if machine.layout.is_confined() { Ok(None) } else { UnitState::of(UNIT).map(Some) }
}

fn was(original: &Original, note: &str) -> bool {
    original.notes.get(note).is_some_and(|value| value == true)
}

fn install() -> Result<()> {
    if process::is_installed(PROGRAM) {
        return Ok(());
    }
    packages::install(PROGRAM)?;
    // Debian enables and starts what it installs. That must wait until a config has passed its check.
    ["stop", "disable"].into_iter().try_for_each(|verb| systemd::systemctl(verb, UNIT))
}

fn attributes(spec: &KeepalivedSpec, machine: &Machine, original: Option<&Original>) -> Result<Attributes> {
    let mut attributes = Original::attributes(original, machine, config(), spec.sensitive)?;
    // keepalived refuses a config that is executable.
    attributes.mode &= if spec.sensitive { 0o600 } else { 0o666 };
    Ok(attributes)
}

fn combine(of_config: Option<Difference>, of_service: Option<&str>) -> Option<Difference> {
    match (of_config, of_service) {
        (Some(config), Some(service)) => {
            Some(Difference { summary: format!("{}; {service}", config.summary), ..config })
        }
        (None, Some(service)) => Some(Difference { summary: service.to_owned(), diff: None, triggers: false }),
        (config, None) => config,
    }
}

fn own(spec: &KeepalivedSpec) -> muster_shared::blob::Blob {
    spec.content.unwrap_or(muster_shared::blob::Blob::of(b""))
}
