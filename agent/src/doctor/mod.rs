//! `muster-agent doctor`. It changes nothing, and begins no session, so a running agent keeps its own.

mod link;

use std::fs;
use std::os::unix::fs::MetadataExt;

use muster_shared::checkup::Checkup;
use muster_shared::clock;
use muster_shared::desired::Resource;
use muster_shared::text::roughly;
use serde_json::Value;

use crate::control::{self, Ask};
use crate::host::process::is_installed;
use crate::layout::{Layout, STATE_DIR};
use crate::membership::{self, Application, Departure, Identity};
use crate::record::Record;
use crate::service::{self, UNIT};
use crate::steward::Mandate;
use crate::upgrade::History;
use crate::{daemon, pause};

/// For an upgrade, and the contents of two states.
const AMPLE_ROOM: u64 = 64 << 20;
const INSTALL: &str = "`muster-agent install` puts it right";
const JOIN: &str = "`muster-agent install --join TOKEN`";

pub fn examine(layout: &Layout) -> Checkup {
    let mut checkup = Checkup::default();
    if !layout.is_confined() {
        check_service(&mut checkup);
    }
    if !check_directory(&mut checkup, layout) {
        return checkup;
    }
    let status = check_process(&mut checkup, layout);
    let before = checkup.0.len();
    let identity = readable(&mut checkup, Identity::read(layout));
    let application = readable(&mut checkup, Application::read(layout));
    let mandate = readable(&mut checkup, Mandate::read(layout));
    readable(&mut checkup, Departure::read(layout));
    readable(&mut checkup, History::read(layout));
    readable(&mut checkup, crate::launcher::Slots::read(layout));
    readable(
        &mut checkup,
        crate::reconcile::check_records(layout).map(Some).map_err(|error| std::io::Error::other(format!("{error:#}"))),
    );
    if checkup.0.len() == before {
        checkup.ok("state files", "they can be read");
    }

    let route = match (&identity, application) {
        (Some(identity), _) => identity.node_key().map(|key| {
            check_certificate(&mut checkup, identity);
            let addresses = [identity.all_addresses(), identity.formerly_advertised.clone()];
            (addresses, identity.ca, Some((key, identity.certificate.clone())))
        }),
        (None, Some(application)) => application.token().map(|token| {
            checkup.fault("identity", "a token is stored, and has not been answered", "see the addresses below");
            ([token.addresses, Vec::new()], token.ca, None)
        }),
        (None, None) if layout.state(Identity::FILE).exists() => Err(anyhow::anyhow!("it cannot be read")),
        (None, None) => Err(anyhow::anyhow!(membership::why_idle(layout))),
    };
    let tried = route.and_then(|(addresses, ca, credentials)| {
        daemon::block_on(async {
            link::check(&mut checkup, addresses, ca, credentials).await;
            Ok(())
        })
    });
    if let Err(error) = tried {
        checkup.fault("identity", &format!("{error:#}"), JOIN);
    }
    if let Some(status) = &status {
        check_status(&mut checkup, status);
    }
    match pause::until(layout) {
        Some(until) => {
            let message = format!("the agent changes nothing for {} more", roughly(pause::left(until)));
            checkup.warn("pause", &message, "`muster-agent resume` ends it");
        }
        None => checkup.ok("pause", "there is none"),
    }
    if let Some(mandate) = mandate.filter(|_| !layout.is_confined()) {
        check_programs(&mut checkup, &mandate.in_force(), is_installed);
    }
    checkup
}

fn readable<T>(checkup: &mut Checkup, read: std::io::Result<Option<T>>) -> Option<T> {
    let next = "do that, unless a newer agent wrote the file and is to come back";
    read.inspect_err(|error| checkup.fault("state files", &error.to_string(), next)).ok()?
}

fn check_service(checkup: &mut Checkup) {
    match service::missing_file() {
        Some(missing) => checkup.fault("install", &format!("there is no {missing}"), INSTALL),
        None if !service::has_systemd() => {
            checkup.fault("install", "systemd is not running", "boot the machine with it")
        }
        None if service::systemctl(&["is-enabled", "--quiet", UNIT]).is_err() => {
            checkup.fault("install", "the service does not start at boot", INSTALL)
        }
        None => checkup.ok("install", "the launcher is in place, and its service starts at boot"),
    }
}

/// Says whether there is more to look at.
fn check_directory(checkup: &mut Checkup, layout: &Layout) -> bool {
    let (subject, path) = ("state directory", layout.locate(STATE_DIR));
    let shown = path.display().to_string();
    match fs::read_dir(&path).and_then(|_| fs::metadata(&path)) {
        Ok(found) if found.mode() & 0o077 == 0 => checkup.ok(subject, &shown),
        Ok(_) => checkup.fault(subject, &format!("{shown} is open to other users"), "chmod 700 it"),
        Err(error) => {
            let next = if error.kind() == std::io::ErrorKind::NotFound { JOIN } else { "run this as root" };
            checkup.fault(subject, &format!("{shown}: {error}"), next);
            return false;
        }
    }
    if let Ok(disk) = rustix::fs::statvfs(&path) {
        checkup.room(disk.f_bavail.saturating_mul(disk.f_frsize), disk.f_files == 0 || disk.f_favail > 0, AMPLE_ROOM);
    }
    true
}

/// Gives the running agent's status.
fn check_process(checkup: &mut Checkup, layout: &Layout) -> Option<Value> {
    let next = "`systemctl restart muster-agent`; `journalctl -u muster-agent` has its log";
    match control::ask(layout, Ask::Status) {
        Ok(Some(answer)) => {
            checkup.ok("agent", &format!("it runs, as commit {}", answer.json["commit"].as_str().unwrap_or("?")));
            return Some(answer.json);
        }
        Ok(None) => checkup.fault("agent", "it is not running", next),
        Err(error) => checkup.fault("agent", &format!("{error:#}"), next),
    }
    None
}

fn check_certificate(checkup: &mut Checkup, identity: &Identity) {
    let left = identity.expires_at.saturating_sub(clock::now());
    if left > 0 {
        return checkup
            .ok("identity", &format!("node {}, whose certificate lasts {} more", identity.node, clock::span(left)));
    }
    let message = format!("by this machine's clock, the certificate expired {} ago", clock::span(left));
    checkup.warn("identity", &message, "check the clock; the agent renews it once it reaches the coordinator");
}

fn check_status(checkup: &mut Checkup, status: &Value) {
    let link = status["link"].as_str().unwrap_or_default();
    match status["connected"] == true {
        true => checkup.ok("session", link),
        false => checkup.fault("session", link, "mend what is named above, if anything; the agent keeps trying"),
    }
    if let Some(offset) = status["clock_offset_seconds"].as_i64() {
        match clock::discrepancy(offset) {
            Some(how) => checkup.warn("clock", &format!("it is {how} the coordinator's"), "set the one that is wrong"),
            None => checkup.ok("clock", "it agrees with the coordinator's"),
        }
    }
    if let Some(failure) = status["failure"].as_str() {
        checkup.fault("desired state", failure, "`muster-agent status` has more");
    }
}

fn check_programs(checkup: &mut Checkup, resources: &[Resource], is_installed: fn(&str) -> bool) {
    let mut missing = Vec::new();
    for resource in resources {
        let any_of: &[&str] = match resource {
            Resource::Keepalived(_) => &["keepalived"],
            Resource::Vip(_) => &["ip"],
            Resource::Balancer(_) => &["haproxy"],
            Resource::Firewall(_) => &["nft"],
            Resource::Packages(_) => &["apt-get", "dnf"],
            Resource::Service(_) => &["systemctl"],
            _ => continue,
        };
        if !any_of.iter().any(|program| is_installed(program)) && !missing.contains(&any_of.join(" or ")) {
            missing.push(any_of.join(" or "));
        }
    }
    match missing.is_empty() {
        true => checkup.ok("programs", "all that its desired state needs are there"),
        false => checkup.fault(
            "programs",
            &format!("missing: {}", missing.join(", ")),
            "install them, by hand or with [[packages]]",
        ),
    }
}

#[cfg(test)]
mod tests {
    use muster_shared::desired::PackagesSpec;

    use super::*;

    #[test]
    fn only_the_programs_that_the_state_needs_are_missed_and_either_package_manager_will_do() {
        let missed = |resources: &[Resource], is_installed: fn(&str) -> bool| {
            let mut checkup = Checkup::default();
            check_programs(&mut checkup, resources, is_installed);
            checkup.has_fault().then(|| checkup.0[0].message.clone())
        };
        let packages = [Resource::Packages(PackagesSpec::default())];
        assert_eq!(missed(&[Resource::Drain], |_| false), None);
        assert_eq!(missed(&packages, |program| program == "dnf"), None);
        assert_eq!(missed(&packages, |_| false).unwrap(), "missing: apt-get or dnf");
    }
}
