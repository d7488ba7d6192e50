//! What follows a change: the triggers of its resources, and what systemd needs besides.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use muster_shared::blob::Hash;
use muster_shared::desired::{Command, Trigger};
use serde::{Deserialize, Serialize};

use crate::host::process::{self, Process};
use crate::host::systemd::{self, UnitState};
use crate::resources::{KEEPALIVED_UNIT, Kind, Machine};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    DaemonReload,
    Run(Command),
    Restart(String),
    Reload(String),
}

/// What an action needs to know of the change that it follows.
#[derive(Clone, Copy)]
pub struct Occasion {
    /// Only removals call for it, so its unit or program may have gone with them.
    pub removal: bool,
    pub sensitive: bool,
}

impl Action {
    pub fn all_of(kind: &dyn Kind) -> Vec<Self> {
        let has_unit_file = kind.paths().iter().any(|path| systemd::is_unit_file(&path.to_string_lossy()));
        let triggers = kind.triggers().into_iter().map(|trigger| match trigger {
            Trigger::Run(command) => Self::Run(command),
            Trigger::Restart(unit) => Self::Restart(systemd::full_name(unit.as_str())),
            Trigger::Reload(unit) => Self::Reload(systemd::full_name(unit.as_str())),
        });
        has_unit_file.then_some(Self::DaemonReload).into_iter().chain(triggers).collect()
    }

    /// Each once, in the order to run them: a command may prepare what a service reads, and a restart is a reload too.
    pub fn in_order<'a>(actions: impl Iterator<Item = &'a Self>) -> Vec<Self> {
        let mut ordered = Vec::new();
        for action in actions {
            if !ordered.contains(action) {
                ordered.push(action.clone());
            }
        }
        let all = ordered.clone();
        ordered.retain(|action| !matches!(action, Self::Reload(unit) if all.contains(&Self::Restart(unit.clone()))));
        ordered.sort_by_key(|action| match action {
            Self::DaemonReload => 0,
            Self::Run(_) => 1,
            Self::Restart(_) | Self::Reload(_) => 2,
        });
        ordered
    }

    /// Resources whose actions have the same subject change together.
    pub fn subject(&self) -> Option<Self> {
        match self {
            Self::DaemonReload => None,
            Self::Restart(unit) => Some(Self::Reload(unit.clone())),
            _ => Some(self.clone()),
        }
    }

    /// What to do, once the old files are back, after this action has failed.
    pub fn recovery(&self) -> Self {
        match self {
            // A restart of keepalived would drop its addresses.
            Self::Reload(unit) if unit != KEEPALIVED_UNIT => Self::Restart(unit.clone()),
            _ => self.clone(),
        }
    }

    /// Returns a remark if there was nothing to do.
    pub fn run(&self, machine: &Machine, occasion: Occasion) -> Result<Option<String>> {
        let layout = &machine.layout;
        match self {
            Self::Run(command) => {
                let process = Process::new(&command.program, &command.arguments, COMMAND_TIMEOUT).in_root(layout);
                let marker = layout.state(format!("running/{:.32}", Hash::of(command.to_string().as_bytes())));
                match process.never_twice_at_once(marker).withhold_output(occasion.sensitive).run() {
                    Err(error) if occasion.removal && process::is_missing(&error) => Ok(None),
                    result => result.map(|_| None),
                }
            }
            _ if layout.is_confined() => Ok(None),
            Self::DaemonReload => systemd::daemon_reload().map(|()| None),
            Self::Restart(unit) => act_on(unit, "restart", occasion, machine.wants_running(unit)),
            Self::Reload(unit) => act_on(unit, "reload", occasion, machine.wants_running(unit)),
        }
        .with_context(|| format!("{self} failed"))
    }
}

fn act_on(unit: &str, verb: &str, occasion: Occasion, wanted_running: Option<bool>) -> Result<Option<String>> {
    let state = UnitState::of(unit)?;
    // A service that has an entry is started by that, once, and when all that it needs is there.
    if wanted_running.is_some_and(|running| !running || state.is_stopped()) {
        return Ok(None);
    }
    if occasion.removal && (!state.exists() || state.is_stopped()) {
        return Ok(None);
    }
    if !state.exists() {
        bail!("this machine has no unit {unit}");
    }
    if verb == "reload" && state.is_stopped() {
        return Ok((unit != KEEPALIVED_UNIT).then(|| format!("{unit} was not running, so it was not reloaded")));
    }
    // The new files may be the cure for a unit that has crashed, and it cannot take them by a reload.
    let verb = if state.has_crashed() { "restart" } else { verb };
    systemd::drive(verb, unit, occasion.sensitive).map(|()| None)
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DaemonReload => f.write_str("daemon-reload"),
            Self::Run(_) => f.write_str("on_change"),
            Self::Restart(unit) => write!(f, "restart of {unit}"),
            Self::Reload(unit) => write!(f, "reload of {unit}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_touched_once_and_after_everything_that_it_may_need() {
        let run = Action::Run(Command { program: "postmap".into(), arguments: Vec::new() });
        let (reload, restart) = (Action::Reload("a.service".into()), Action::Restart("a.service".into()));
        let owed = [&reload, &restart, &run, &Action::DaemonReload, &run, &restart];
        assert_eq!(Action::in_order(owed.into_iter()), [Action::DaemonReload, run, restart]);
    }
}
