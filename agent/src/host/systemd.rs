//! Units, by way of `systemctl`.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use muster_shared::clock;

use super::process::Process;

const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than systemd's own defaults for a stop and a start together.
const JOB_TIMEOUT: Duration = Duration::from_secs(200);
/// How long a unit must live after a start or reload for that to count as a success.
const SETTLE: Duration = Duration::from_secs(1);

/// The name with its type, which `systemctl` lets people leave out.
pub fn full_name(unit: &str) -> String {
    unit.parse::<muster_shared::names::Unit>().map_or_else(|_| unit.to_owned(), |unit| unit.in_full().to_string())
}

/// Whether systemd reads this file only on `daemon-reload`.
pub fn is_unit_file(path: &str) -> bool {
    unit_of_file(path).is_some()
}

/// The unit that this file, or this drop-in, defines.
pub fn unit_of_file(path: &str) -> Option<&str> {
    let prefixes = ["/etc", "/run", "/lib", "/usr/lib", "/usr/local/lib"];
    let rest = prefixes.iter().find_map(|prefix| path.strip_prefix(prefix)?.strip_prefix("/systemd/system/"))?;
    Some(rest.split_once(".d/").map_or(rest, |(unit, _)| unit))
}

#[derive(Debug, Default)]
pub struct UnitState {
    /// Its own name, if it was asked for by an alias.
    pub id: String,
    remains: bool,
    load: String,
    active: String,
    sub: String,
    unit_file: String,
    service_type: String,
    /// Differs for each start.
    invocation: String,
    has_job: bool,
    pub main_pid: i32,
}

impl UnitState {
    /// Asks up to three times: systemd gives no answer while it re-executes, and that says nothing about the unit.
    pub fn of(unit: &str) -> Result<Self> {
        let again = |_| {
            thread::sleep(SETTLE);
            Self::within(unit, QUERY_TIMEOUT)
        };
        Self::within(unit, QUERY_TIMEOUT).or_else(again).or_else(again)
    }

    pub fn within(unit: &str, timeout: Duration) -> Result<Self> {
        let properties =
            "--property=Id,RemainAfterExit,LoadState,ActiveState,SubState,UnitFileState,Type,InvocationID,MainPID,Job";
        let output = Process::new("systemctl", ["show", properties, "--", unit], timeout).run()?;
        let value = |name: &str| {
            output.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default().to_owned()
        };
        if value("ActiveState").is_empty() {
            bail!("systemctl does not tell the state of {unit}: {}", output.trim());
        }
        Ok(Self {
            id: value("Id"),
            remains: value("RemainAfterExit") == "yes",
            load: value("LoadState"),
            active: value("ActiveState"),
            sub: value("SubState"),
            unit_file: value("UnitFileState"),
            service_type: value("Type"),
            invocation: value("InvocationID"),
            has_job: !value("Job").is_empty(),
            main_pid: value("MainPID").parse().unwrap_or(0),
        })
    }

    pub fn exists(&self) -> bool {
        self.load != "not-found"
    }

    pub fn is_running(&self) -> bool {
        matches!(self.active.as_str(), "active" | "reloading" | "refreshing")
    }

    /// It stopped by itself, as opposed to having been stopped or never started.
    pub fn has_crashed(&self) -> bool {
        self.active == "failed" || self.sub.starts_with("auto-restart")
    }

    pub fn is_stopped(&self) -> bool {
        matches!(self.active.as_str(), "inactive" | "deactivating")
    }

    pub fn is_enabled(&self) -> bool {
        matches!(self.unit_file.as_str(), "enabled" | "static" | "generated" | "indirect" | "alias")
    }

    /// systemd is about to start it, or is at it, as during a boot.
    pub fn is_starting(&self) -> bool {
        self.has_job && matches!(self.active.as_str(), "inactive" | "activating") && !self.has_crashed()
    }

    /// Running, or on its way there.
    pub fn is_up(&self) -> bool {
        !self.is_stopped() && !self.has_crashed()
    }

    /// It does its work and ends, so it cannot be kept running.
    pub fn is_one_shot(&self) -> bool {
        self.service_type == "oneshot" && !self.remains
    }

    /// It is enabled in a way that `systemctl disable` ends.
    pub fn can_be_disabled(&self) -> bool {
        self.unit_file == "enabled"
    }

    pub fn summary(&self) -> String {
        if self.exists() { format!("{} ({})", self.active, self.sub) } else { "not installed".to_owned() }
    }
}

pub fn systemctl(verb: &str, unit: &str) -> Result<()> {
    Process::new("systemctl", ["--no-ask-password", "--quiet", verb, "--", unit], JOB_TIMEOUT).run().map(drop)
}

pub fn daemon_reload() -> Result<()> {
    Process::new("systemctl", ["daemon-reload"], JOB_TIMEOUT).run().map(drop)
}

/// Does `start`, `restart` or `reload`, and fails if the unit dies right afterwards.
pub fn drive(verb: &str, unit: &str, withhold_log: bool) -> Result<()> {
    if verb != "reload" {
        // A unit that a bad file has run into its start limit would refuse the good file too.
        let _ = systemctl("reset-failed", unit);
    }
    let began = clock::now();
    systemctl(verb, unit).and_then(|()| survives(unit)).map_err(|error| {
        match log(unit, &["--lines=8", "--output=cat", &format!("--since=@{began}")]) {
            Ok(log) if !withhold_log && !log.trim().is_empty() => anyhow!("{error:#}\n{}", log.trim()),
            _ => error,
        }
    })
}

fn survives(unit: &str) -> Result<()> {
    let first = UnitState::of(unit)?;
    if first.service_type == "oneshot" && !first.has_crashed() {
        return Ok(());
    }
    thread::sleep(SETTLE);
    let then = UnitState::of(unit)?;
    if !then.is_running() {
        bail!("{unit} did not stay up: it is {}", then.summary());
    }
    if then.invocation != first.invocation {
        bail!("{unit} did not stay up: systemd had to start it again");
    }
    Ok(())
}

/// The end of a unit's journal in this boot.
pub fn log(unit: &str, options: &[&str]) -> Result<String> {
    let arguments = ["--quiet", "--no-pager", "--boot", "--unit", unit].into_iter().chain(options.iter().copied());
    Process::new("journalctl", arguments, QUERY_TIMEOUT).run().context("cannot read the journal")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_has_one_name_however_it_is_written() {
        assert_eq!(full_name("nginx"), "nginx.service");
        assert_eq!(full_name("php8.2-fpm"), "php8.2-fpm.service");
        assert_eq!(full_name("backup.timer"), "backup.timer");
    }

    #[test]
    fn drop_ins_count_as_unit_files() {
        assert!(is_unit_file("/etc/systemd/system/nginx.service.d/limits.conf"));
        assert!(!is_unit_file("/etc/systemd/journald.conf"));
    }
}
