//! Muster's own HAProxy, beside any of the user's. A running one is reloaded, never restarted.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use muster_shared::desired::{BalancerSpec, Command};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};

use super::candidate::Candidate;
use super::{Detail, Difference, Kind, Machine, Original, Stage, file};
use crate::host::packages;
use crate::host::shape::{Attributes, Shape, Source};
use crate::host::systemd::{self, UnitState};
use crate::vrrp::balancer::files::{self, CONFIG, UNCHECKED, UNIT, UNIT_FILE, UNIT_TEXT};
use crate::vrrp::balancer::glance;
use crate::vrrp::tracks;

const PROGRAM: &str = "haproxy";
/// The master ignores the signal while it is busy with another reload, so it gets several.
const RELOADS: usize = 4;
const RELOAD_TIMEOUT: Duration = Duration::from_secs(4);
/// How long the first checks are followed closely, so that a new backend is let in at once.
const FIRST_CHECKS: Duration = Duration::from_millis(500);

impl Kind for BalancerSpec {
    fn stage(&self) -> Stage {
        Stage::Balancer
    }

    /// Not the unit file, or each change of a backend would make systemd read all of its units.
    fn paths(&self) -> Vec<&Path> {
        [CONFIG, UNCHECKED].map(Path::new).into()
    }

    fn remark(&self, machine: &Machine) -> Option<String> {
        machine.leaves_out("check, start or reload HAProxy")
    }

    fn is_starting(&self, machine: &Machine) -> bool {
        machine.is_starting(UNIT)
    }

    /// The paths are Muster's own, so what a former agent has left there is nothing to go back to.
    fn remember(&self, _: &Machine) -> Result<Original> {
        Ok(Original::default())
    }

    fn compare(&self, machine: &Machine, _: Option<&Original>, detail: Detail) -> Result<Option<Difference>> {
        for (path, text) in contents(self).iter().rev() {
            let source = Source::Bytes(text.as_bytes());
            if let Some(difference) = file::compare(machine, Path::new(path), &file::shape_of(text), source, detail)? {
                return Ok(Some(Difference { triggers: false, ..difference }));
            }
        }
        let summary = match service(machine)? {
            Some(service) if !service.is_running() => "HAProxy is not running",
            Some(service) if !service.is_enabled() => "HAProxy is not enabled",
            Some(_) if !runs(self, machine)? => "HAProxy has not loaded it",
            _ => return Ok(None),
        };
        Ok(Some(Difference::new(summary)))
    }

    fn validate(&self, machine: &Machine, _: &Original, sensitive: bool) -> Result<()> {
        if machine.layout.is_confined() {
            return Ok(());
        }
        install()?;
        let (text, arguments) = (files::config(&self.config).0, ["-c", "-f", "{path}"].map(str::to_owned).into());
        let (source, attributes) = (Source::Bytes(text.as_bytes()), Attributes::of_new_file());
        Candidate { path: Path::new(CONFIG), source, attributes, sensitive }
            .validate(machine, &Command { program: PROGRAM.to_owned(), arguments })?;
        // A new worker that cannot bind makes the old one stop listening for seconds, on every port.
        files::bound_addresses(&self.config).try_for_each(|address| match try_bind(address) {
            Err(Errno::EADDRINUSE) => bail!(
                "another program listens on port {} of {} or of every address; bind it to the node's own address",
                address.port(),
                address.ip()
            ),
            bound => bound.with_context(|| format!("cannot listen on {address}")),
        })
    }

    fn apply(&self, machine: &Machine, _: &Original) -> Result<()> {
        let is_live = !machine.layout.is_confined();
        let is_new_unit = machine.files.compare(Path::new(UNIT_FILE), &file::shape_of(UNIT_TEXT))?.is_some();
        if is_live {
            install()?;
        }
        for (path, text) in contents(self) {
            machine.files.put(Path::new(path), &file::shape_of(&text), Source::Bytes(text.as_bytes()))?;
        }
        if is_new_unit && is_live { systemd::daemon_reload() } else { Ok(()) }
    }

    fn activate(&self, machine: &Machine, sensitive: bool) -> Result<()> {
        let Some(service) = service(machine)? else { return Ok(()) };
        if !service.is_running() {
            systemd::drive("start", UNIT, sensitive).context("cannot start HAProxy")?;
        }
        if !service.is_enabled() {
            systemd::systemctl("enable", UNIT).context("cannot enable HAProxy")?;
        }
        for _ in 0..RELOADS {
            // This also saves the states of the backends, for the reload.
            if runs(self, machine)? {
                break;
            }
            systemd::systemctl("reload", UNIT)?;
            within(RELOAD_TIMEOUT, || runs(self, machine).unwrap_or(false));
        }
        if !runs(self, machine)? {
            let log = systemd::log(UNIT, &["--lines=8", "--output=cat"]).unwrap_or_default();
            bail!("HAProxy did not load its new config\n{}", log.trim());
        }
        within(FIRST_CHECKS, || glance(&machine.layout).is_ok_and(|glance| glance.is_settled));
        Ok(())
    }

    fn compare_original(&self, machine: &Machine, _: &Original, _: Detail) -> Result<Option<Difference>> {
        let is_there = [CONFIG, UNCHECKED, UNIT_FILE].iter().any(|path| machine.layout.locate(path).exists());
        Ok(is_there.then(|| Difference::new("it would be removed")))
    }

    fn restore(&self, machine: &Machine, _: &Original) -> Result<()> {
        let remove = |path| machine.files.put(Path::new(path), &Shape::Absent, Source::Bytes(&[]));
        // First, which tells the unit that this stop is no reason to move a VIP.
        [CONFIG, UNCHECKED].into_iter().try_for_each(remove)?;
        let is_loaded = service(machine)?.is_some_and(|service| service.exists());
        if is_loaded {
            systemd::systemctl("stop", UNIT)?;
            let _ = ["disable", "reset-failed"].map(|verb| systemd::systemctl(verb, UNIT));
        }
        remove(UNIT_FILE)?;
        tracks::remove(&machine.layout, true);
        if is_loaded { systemd::daemon_reload() } else { Ok(()) }
    }
}

/// In the order to write them. Power fails before the config: the old one starts, with states for some other servers.
fn contents(spec: &BalancerSpec) -> [(&'static str, String); 3] {
    let unchecked = files::states(&spec.config, &BTreeSet::new());
    [(UNIT_FILE, UNIT_TEXT.to_owned()), (UNCHECKED, unchecked), (CONFIG, files::config(&spec.config).0)]
}

/// `None` when confined.
fn service(machine: &Machine) -> Result<Option<UnitState>> {
    machine.unit(UNIT)
}

fn install() -> Result<()> {
    packages::provide(PROGRAM, PROGRAM, "haproxy.service")
}

/// Asks twice, since a worker that is being replaced may hang up.
fn runs(spec: &BalancerSpec, machine: &Machine) -> Result<bool> {
    let glance = glance(&machine.layout).or_else(|_| glance(&machine.layout)).context("HAProxy does not answer")?;
    Ok(glance.digest == files::config(&spec.config).1)
}

fn within(limit: Duration, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() && began.elapsed() < limit {
        sleep(Duration::from_millis(10));
    }
}

/// As HAProxy binds, but without listening, so that it takes no connection.
fn try_bind(address: SocketAddr) -> nix::Result<()> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let socket = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&socket, sockopt::ReuseAddr, &true)?;
    socket::setsockopt(&socket, sockopt::ReusePort, &true)?;
    socket::setsockopt(&socket, sockopt::IpFreebind, &true)?;
    socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(address))
}
