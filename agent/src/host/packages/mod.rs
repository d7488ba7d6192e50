//! The machine's own package manager.

pub(crate) mod apt;
pub(crate) mod dnf;

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::process::{Process, is_installed};

/// Generous, because a package manager that is killed leaves its database half changed.
const TIMEOUT: Duration = Duration::from_secs(1800);
const QUERY_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_LISTING: usize = 16 << 20;

/// Runs a command during which some units cannot start, and then disables others.
///
/// The condition lapses with the shell, so whatever becomes of it or of the agent, no unit stays barred.
const WITH_UNITS_BARRED: &str = r#"set -f; barred=$1 disabled=$2; shift 2
cd /run/systemd/system || exec "$@"
for unit in $barred; do
  mkdir -p "$unit.d" && printf '[Unit]\nConditionPathExists=!/proc/%s\n' $$ >"$unit.d/muster-install.conf"
done
(cd / && exec "$@"); status=$?
exec >/dev/null 2>&1
for unit in $barred; do rm "$unit.d/muster-install.conf"; rmdir "$unit.d"; done
for unit in $disabled; do systemctl --no-reload disable -- "$unit"; done
systemctl daemon-reload
exit $status"#;

#[derive(Debug, Default)]
pub struct Installed {
    pub name: String,
    /// Each way to write its version, the usual one first.
    pub versions: Vec<String>,
    pub provides: Vec<String>,
    /// Its installation was seen through.
    pub is_whole: bool,
    /// `None` where packages cannot be held.
    pub is_held: Option<bool>,
}

impl Installed {
    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.provides.iter().any(|provided| provided == name)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Transaction {
    /// Each with its version, if it is pinned.
    pub install: Vec<(String, Option<String>)>,
    pub remove: Vec<String>,
    /// It may change packages that are held.
    pub moves_held: bool,
    pub skips_recommended: bool,
    /// Units that its packages may not start, and those that they may not enable either.
    pub barred: Vec<String>,
    pub disabled: Vec<String>,
}

/// The packages that a transaction may add, and those that it would remove.
#[derive(Debug, Default, PartialEq)]
pub struct Forecast {
    pub comes: BTreeSet<String>,
    pub goes: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mark {
    Held,
    NotHeld,
    /// It is only there for the sake of others.
    Dependency,
}

pub trait Manager {
    /// Those that have or provide one of these names.
    fn installed(&self, names: &BTreeSet<&str>) -> Result<Vec<Installed>>;

    /// Waits for other programs to finish, and finishes what was cut off.
    fn settle(&self) -> Result<()>;

    fn refresh(&self) -> Result<()>;

    fn foresee(&self, transaction: &Transaction) -> Result<Forecast>;

    fn carry_out(&self, transaction: &Transaction) -> Result<()>;

    fn mark(&self, names: &[String], mark: Mark) -> Result<()>;
}

pub fn manager() -> Result<&'static dyn Manager> {
    match () {
        () if is_installed("apt-get") => Ok(&apt::Apt),
        () if is_installed("dnf") => Ok(&dnf::Dnf),
        () => bail!("this machine has neither apt-get nor dnf"),
    }
}

/// To be held while packages are changed.
pub fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    super::lock(&TURN)
}

/// Does `work` with new lists. One broken source fails the refresh but not the work, so it counts only if that fails.
pub fn with_fresh_lists<T>(manager: &dyn Manager, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let refreshed = manager.refresh();
    work().map_err(|error| match refreshed {
        Ok(()) => error,
        Err(stale) => anyhow::anyhow!("{error:#}\nand the package lists could not be refreshed: {stale:#}"),
    })
}

/// Installs a program that Muster needs and the machine lacks, without its package starting or enabling its unit.
pub fn provide(program: &str, package: &str, unit: &str) -> Result<()> {
    if is_installed(program) {
        return Ok(());
    }
    let transaction = Transaction {
        install: vec![(package.to_owned(), None)],
        skips_recommended: true,
        barred: vec![unit.to_owned()],
        disabled: vec![unit.to_owned()],
        ..Transaction::default()
    };
    let install = || {
        let (manager, _turn) = (manager()?, turn());
        if manager.installed(&[package].into())?.iter().any(|found| found.name == package && found.is_whole) {
            return Ok(());
        }
        tracing::info!("installing {package}");
        manager.settle()?;
        // A fresh image has no package lists, or stale ones.
        manager.carry_out(&transaction).or_else(|_| with_fresh_lists(manager, || manager.carry_out(&transaction)))
    };
    install().with_context(|| format!("cannot install {package}"))
}

fn query(program: &str, arguments: &[&str]) -> Process {
    Process::new(program, arguments, QUERY_TIMEOUT).keep_output(MAX_LISTING)
}

/// A command that changes packages. It runs to its end even if the agent does not.
fn change(program: &str, arguments: &[&str], transaction: &Transaction) -> Process {
    if transaction.barred.is_empty() {
        return Process::new(program, arguments, TIMEOUT).outlive_agent();
    }
    let [barred, disabled] = [&transaction.barred, &transaction.disabled].map(|units| units.join(" "));
    let wrapper = ["-c", WITH_UNITS_BARRED, "sh", &barred, &disabled, program];
    Process::new("sh", wrapper.iter().chain(arguments), TIMEOUT).called(program).outlive_agent()
}
