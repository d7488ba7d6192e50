//! Installs a package with the machine's own package manager.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::process::{Process, is_installed};

/// How long another program may hold the package manager's lock.
const LOCK_WAIT: Duration = Duration::from_secs(600);
/// Generous, because a package manager that is killed leaves its database half changed.
const TIMEOUT: Duration = Duration::from_secs(1800);

/// Installs a package and leaves its unit stopped and disabled, where Debian would start and enable it.
pub fn install_idle(package: &str, unit: &str) -> Result<()> {
    install(package)?;
    ["stop", "disable"].into_iter().try_for_each(|verb| super::systemd::systemctl(verb, unit))
}

pub fn install(package: &str) -> Result<()> {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = super::lock(&TURN);
    tracing::info!("installing {package}");
    let installed = if is_installed("apt-get") {
        let keep_configs = "-oDpkg::Options::=--force-confold";
        let install = || apt_get(&["install", "--no-install-recommends", "--no-remove", keep_configs, package]);
        // A fresh image has no package lists, or stale ones. One broken source fails the update but not the install.
        install().or_else(|_| {
            let updated = apt_get(&["update"]);
            install().or_else(|error| updated.and(Err(error)))
        })
    } else if is_installed("dnf") {
        Process::new("dnf", ["--assumeyes", "--quiet", "install", package], TIMEOUT).run().map(drop)
    } else {
        bail!("{package} is not installed, and this machine has neither apt-get nor dnf; install it by other means");
    };
    installed.with_context(|| format!("cannot install {package}"))
}

fn apt_get(arguments: &[&str]) -> Result<()> {
    let began = Instant::now();
    loop {
        let result = Process::new("apt-get", ["--yes", "-qq"].iter().chain(arguments), TIMEOUT)
            .env("DEBIAN_FRONTEND", "noninteractive")
            // On Ubuntu, needrestart would restart services that have nothing to do with this package.
            .env("NEEDRESTART_SUSPEND", "1")
            .run();
        match result {
            // apt's own DPkg::Lock::Timeout does not cover the locks on its lists and its cache.
            Err(error) if error.to_string().contains("Could not get lock") && began.elapsed() < LOCK_WAIT => {
                thread::sleep(Duration::from_secs(2));
            }
            result => return result.map(drop),
        }
    }
}
