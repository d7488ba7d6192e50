//! keepalived with a given config: installed, enabled and running. A running one is reloaded, never restarted.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use muster_shared::blob::Blob;
use muster_shared::desired::{Command, DRAIN_FILE, KEEPALIVED_CONFIG, KeepalivedSpec, OnRemove, Resource, Trigger};

use super::candidate::Candidate;
use super::note::{ENABLED, RUNNING};
use super::{Detail, Difference, Kind, Machine, Original, Stage, file};
use crate::host::shape::{Attributes, Shape, Source};
use crate::host::systemd::{self, UnitState};
use crate::host::{lock, packages};
use crate::vrrp::config::Config;
use crate::vrrp::{dump, takeover, tracks};

pub const UNIT: &str = "keepalived.service";
const PROGRAM: &str = "keepalived";
/// Only where there are generated instances.
const DROP_IN: &str = "/etc/systemd/system/keepalived.service.d/muster.conf";
const DROP_IN_TEXT: &[u8] = include_bytes!("../vrrp/keepalived-drop-in.conf");
/// A busy machine must not make adverts late. Not vrrp_rt_priority: at a reload 2.2.7 sets its limit of real-time CPU
/// to 0, and where it may not raise that again, the kernel kills it.
const PRIORITY: &str = "    vrrp_priority -20\n";

impl Kind for KeepalivedSpec {
    fn stage(&self) -> Stage {
        Stage::Keepalived
    }

    fn paths(&self) -> Vec<&Path> {
        vec![config()]
    }

    fn triggers(&self) -> Vec<Trigger> {
        UNIT.parse().map(Trigger::Reload).into_iter().filter(|_| !is_idle(self)).collect()
    }

    fn on_remove(&self) -> OnRemove {
        self.on_remove
    }

    fn is_sensitive(&self) -> bool {
        self.sensitive
    }

    fn remark(&self, machine: &Machine) -> Option<String> {
        machine.leaves_out("check, start or reload keepalived")
    }

    fn is_starting(&self, machine: &Machine) -> bool {
        machine.is_starting(UNIT)
    }

    fn remember(&self, machine: &Machine) -> Result<Original> {
        let mut original = Original::default();
        if let Some(service) = service(machine)? {
            // One that is still starting at boot counts as running.
            original.notes.insert(RUNNING.to_owned(), service.is_up().into());
            original.notes.insert(ENABLED.to_owned(), service.is_enabled().into());
        }
        original.save_file(machine, "keepalived", config())?;
        Ok(original)
    }

    fn compare(&self, machine: &Machine, original: Option<&Original>, detail: Detail) -> Result<Option<Difference>> {
        let text = text(self, machine)?;
        let wanted = Shape::File { content: Blob::of(&text), attributes: attributes(self, machine, original)? };
        let mut of_config = file::compare(machine, config(), &wanted, Source::Bytes(&text), detail)?;
        let lacks_drain_file = !machine.layout.locate(DRAIN_FILE).exists();
        if lacks_drain_file && Config::of(&machine.layout, &text).tracked.contains(DRAIN_FILE) {
            // keepalived has given up on a file whose directory was missing.
            let summary = format!("{DRAIN_FILE} is missing");
            of_config = of_config.or(Some(Difference { summary, diff: None, triggers: true }));
        }
        let of_service = service(machine)?.and_then(|service| match service {
            _ if is_idle(self) => {
                (service.is_enabled() || !service.is_stopped()).then_some("keepalived would be stopped")
            }
            _ if !service.exists() => Some("keepalived is not installed"),
            _ if !service.is_running() => Some("keepalived is not running"),
            _ if !service.is_enabled() => Some("keepalived is not enabled"),
            _ => None,
        });
        let of_drop_in = machine.files.compare(Path::new(DROP_IN), &drop_in(self.generated.is_some()))?;
        let of_rest = (of_drop_in.map(|_| "its systemd drop-in differs"))
            .or((lacks_drain_file && original.is_some()).then_some("the drain file is missing"));
        Ok(combine(of_config, of_service.or(of_rest)))
    }

    fn validate(&self, machine: &Machine, original: &Original, sensitive: bool) -> Result<()> {
        let Some(service) = service(machine)? else { return Ok(()) };
        let text = text(self, machine)?;
        if service.is_running() && (self.generated.is_some() || is_idle(self)) {
            let mut running = Config::on_disk(&machine.layout);
            if running.instances.iter().any(|instance| !instance.is_generated) {
                running.instances = dump::ask(service.main_pid).context("keepalived does not tell what it runs")?;
            }
            let is_ours = original.compare_file(machine, config(), Detail::Summary)?.is_some();
            takeover::check(&running, &Config::of(&machine.layout, &text), is_ours)?;
        }
        if is_idle(self) {
            return Ok(());
        }
        install()?;
        let arguments = ["--config-test", "--use-file", "{path}"].map(str::to_owned).into();
        let attributes = attributes(self, machine, Some(original))?;
        Candidate { path: config(), source: Source::Bytes(&text), attributes, sensitive }
            .validate(machine, &Command { program: PROGRAM.to_owned(), arguments })
    }

    fn apply(&self, machine: &Machine, original: &Original) -> Result<()> {
        match service(machine)? {
            Some(service) if is_idle(self) => retire(&service, true, true)?,
            Some(_) => install()?,
            None => {}
        }
        let is_drained = lock(&machine.wanted).contains(&Resource::Drain);
        tracks::prepare_drain(&machine.layout, is_drained)?;
        if self.generated.is_some() && !machine.layout.is_confined() {
            tracks::prepare(&machine.layout)?;
        }
        put_drop_in(machine, self.generated.is_some())?;
        let (text, attributes) = (text(self, machine)?, attributes(self, machine, Some(original))?);
        machine.files.put(config(), &Shape::File { content: Blob::of(&text), attributes }, Source::Bytes(&text))
    }

    fn activate(&self, machine: &Machine, sensitive: bool) -> Result<()> {
        let Some(service) = service(machine)?.filter(|_| !is_idle(self)) else { return Ok(()) };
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
        let [runs, is_enabled] = [RUNNING, ENABLED].map(|note| was(original, note) && !is_idle(self));
        let service = service(machine)?.filter(UnitState::exists);
        service.iter().try_for_each(|service| retire(service, !runs, !is_enabled))?;
        original.restore_file(machine, config())?;
        put_drop_in(machine, false)?;
        tracks::remove(&machine.layout, false);
        tracks::remove_drain(&machine.layout);
        if runs && service.is_some_and(|service| !service.is_running()) {
            systemd::drive("start", UNIT, self.sensitive)?;
        }
        Ok(())
    }
}

fn is_idle(spec: &KeepalivedSpec) -> bool {
    spec.content.is_none() && spec.generated.is_none()
}

/// The user's own config comes first, so that keepalived's complaints have its line numbers.
fn text(spec: &KeepalivedSpec, machine: &Machine) -> Result<Vec<u8>> {
    let mut text = spec.content.map_or(Ok(Vec::new()), |content| read(machine, content))?;
    if is_idle(spec) {
        text.extend(b"# Muster has moved this node's VIPs elsewhere.\n");
    }
    let Some(generated) = &spec.generated else { return Ok(text) };
    let taken = Config::of(&machine.layout, &text).globals;
    let Some(fifo) = ["vrrp_notify_fifo", "notify_fifo"].into_iter().find(|keyword| !taken.contains(*keyword)) else {
        bail!("[[keepalived]] sets both notify_fifo and vrrp_notify_fifo, and the VIPs on this node need one of them");
    };
    let priority = if taken.contains("vrrp_priority") { "" } else { PRIORITY };
    let globals = format!("global_defs {{\n    {fifo} {} root\n{priority}}}\n", tracks::FIFO);
    text.extend(format!("\n# Generated by Muster, which puts back any change.\n{globals}{generated}").bytes());
    Ok(text)
}

fn read(machine: &Machine, content: Blob) -> Result<Vec<u8>> {
    let bytes = fs::read(machine.blobs.path(content.hash)).context("cannot read the agent's copy of it")?;
    if Blob::of(&bytes) != content {
        machine.blobs.discard(content.hash);
        bail!("the agent's copy of it is damaged");
    }
    Ok(bytes)
}

fn drop_in(is_wanted: bool) -> Shape {
    let attributes = Attributes::of_new_file();
    if is_wanted { Shape::File { content: Blob::of(DROP_IN_TEXT), attributes } } else { Shape::Absent }
}

fn put_drop_in(machine: &Machine, is_wanted: bool) -> Result<()> {
    let (path, shape) = (Path::new(DROP_IN), drop_in(is_wanted));
    if machine.files.compare(path, &shape)?.is_none() {
        return Ok(());
    }
    machine.files.put(path, &shape, Source::Bytes(DROP_IN_TEXT))?;
    // The agent dies here: systemd reads it later, and until then the agent starts a keepalived that has died.
    if machine.layout.is_confined() { Ok(()) } else { systemd::daemon_reload() }
}

fn retire(service: &UnitState, stops: bool, disables: bool) -> Result<()> {
    if stops && service.exists() {
        systemd::systemctl("stop", UNIT)?;
        // The reload that follows would start a unit that is marked as failed.
        let _ = systemd::systemctl("reset-failed", UNIT);
    }
    if disables && service.is_enabled() { systemd::systemctl("disable", UNIT) } else { Ok(()) }
}

fn config() -> &'static Path {
    Path::new(KEEPALIVED_CONFIG)
}

/// `None` when confined.
fn service(machine: &Machine) -> Result<Option<UnitState>> {
    machine.unit(UNIT)
}

fn was(original: &Original, note: &str) -> bool {
    original.notes.get(note).is_some_and(|value| value == true)
}

fn install() -> Result<()> {
    packages::provide(PROGRAM, PROGRAM, UNIT)
}

fn attributes(spec: &KeepalivedSpec, machine: &Machine, original: Option<&Original>) -> Result<Attributes> {
    let mut attributes = Original::attributes(original, machine, config(), spec.sensitive)?;
    let has_password = spec.generated.as_ref().is_some_and(|text| text.contains(" auth_pass "));
    // keepalived refuses a config that is executable.
    attributes.mode &= if spec.sensitive || has_password { 0o600 } else { 0o666 };
    Ok(attributes)
}

fn combine(of_config: Option<Difference>, of_service: Option<&str>) -> Option<Difference> {
    match (of_config, of_service) {
        (Some(config), Some(service)) => {
            Some(Difference { summary: format!("{}; {service}", config.summary), ..config })
        }
        (None, Some(service)) => Some(Difference::new(service)),
        (config, None) => config,
    }
}
