//! What `muster-agent status` shows.

use std::fmt::{self, Display};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use muster_shared::names::{Commit, Hostname, Name, NodeId};
use muster_shared::report::{BackendStatus, CheckStatus, ResourceState, ResourceStatus, Status, Upgrade, VrrpStatus};
use muster_shared::stamp::Stamp;
use muster_shared::text::{one_line, roughly};
use muster_shared::transport::Transport;
use serde::{Serialize, Serializer};

use crate::control::Answer;
use crate::layout::Layout;
use crate::link::{LinkState, Reports};
use crate::membership::{self, Application, Identity};
use crate::pause;
use crate::record::Record;
use crate::steward::Mandate;
use crate::upgrade::History;

/// A field that `muster node show --json` has too has the same name and form.
#[derive(Serialize)]
struct Overview {
    running: bool,
    /// Of the agent, not its launcher.
    pid: Option<u32>,
    /// Of the running agent; if there is none, of this binary.
    commit: Commit,
    version: String,
    id: Option<NodeId>,
    name: Option<Hostname>,
    pool: Option<Name>,
    fleet: Option<Name>,
    connected: bool,
    /// The address in use, or why there is no link.
    link: String,
    /// Seconds by which this machine's clock is ahead of the coordinator's.
    clock_offset_seconds: Option<i64>,
    certificate_expires_at: Option<Moment>,
    transport: Option<Transport>,
    revision: Option<u64>,
    enforce: Option<bool>,
    converged: bool,
    healthy: bool,
    busy: Option<String>,
    failure: Option<String>,
    paused_until: Option<Moment>,
    resources: Vec<ResourceStatus>,
    checks: Vec<CheckStatus>,
    vrrp: Vec<VrrpStatus>,
    backends: Vec<BackendStatus>,
    upgrade: Upgrade,
}

/// Seconds since 1970, shown as in RFC 3339.
#[derive(Clone, Copy)]
struct Moment(u64);

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        const END_OF_9999: u64 = 253_402_300_799;
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(self.0.min(END_OF_9999));
        serializer.collect_str(&humantime::format_rfc3339_seconds(time))
    }
}

impl Overview {
    fn new(layout: &Layout, stamp: &Stamp, link: String, status: Status, upgrade: Upgrade) -> Self {
        let identity = Identity::read(layout).ok().flatten();
        let certificate_expires_at = identity.as_ref().map(|known| Moment(known.expires_at.try_into().unwrap_or(0)));
        let (id, name, pool, fleet) =
            identity.map(|known| (Some(known.node), known.name, known.pool, known.fleet)).unwrap_or_default();
        let Status { busy, failure, paused_until, resources, checks, vrrp, backends, .. } = status;
        Self {
            running: false,
            pid: None,
            commit: stamp.commit.clone(),
            version: stamp.version.clone(),
            id,
            name,
            pool,
            fleet,
            connected: false,
            link,
            clock_offset_seconds: None,
            certificate_expires_at,
            transport: None,
            revision: None,
            enforce: None,
            converged: false,
            healthy: false,
            busy,
            failure,
            paused_until: paused_until.map(Moment),
            resources,
            checks,
            vrrp,
            backends,
            upgrade,
        }
    }

    fn answer(self) -> Answer {
        Answer { text: self.to_string(), json: serde_json::to_value(&self).unwrap_or_default() }
    }
}

pub fn of_running(layout: &Layout, stamp: &Stamp, link: &LinkState, reports: &Reports) -> Answer {
    let clock_offset_seconds = link.session().map(|session| session.clock_offset());
    let transport = link.session().map(|session| session.channel.transport());
    let (connected, link) = match link {
        LinkState::Up(session) => (true, format!("connected to {}", session.channel)),
        LinkState::Down(cause) => (false, cause.clone()),
    };
    let status = &*reports.status;
    let has_verdict = status.about.is_some() && status.busy.is_none() && status.failure.is_none();
    Overview {
        running: true,
        pid: Some(std::process::id()),
        connected,
        clock_offset_seconds,
        transport,
        revision: reports.header.as_ref().map(|header| header.revision),
        enforce: reports.header.as_ref().map(|header| header.enforce),
        converged: has_verdict && status.resources.iter().all(|resource| resource.state == ResourceState::Converged),
        healthy: status.is_healthy(),
        ..Overview::new(layout, stamp, link, status.clone(), reports.upgrade.clone())
    }
    .answer()
}

/// What the files tell when no agent is running.
pub fn of_stopped(layout: &Layout, stamp: &Stamp) -> Result<Answer> {
    let link = match (Identity::read(layout)?, Application::read(layout)?) {
        (Some(_), _) => "the agent is not running".to_owned(),
        (None, Some(_)) => "a token is stored, and the machine joins when the agent starts".to_owned(),
        (None, None) => membership::why_idle(layout),
    };
    let (mandate, failure) =
        Mandate::read(layout).map_or_else(|error| (None, Some(error.to_string())), |mandate| (mandate, None));
    let status = Status { failure, paused_until: pause::until(layout), ..Status::default() };
    let upgrade =
        Upgrade { failed: History::read(layout).ok().flatten().and_then(|past| past.failed), ..Upgrade::default() };
    let (revision, enforce) = mandate.map(|mandate| (mandate.header.revision, mandate.header.enforce)).unzip();
    Ok(Overview { revision, enforce, ..Overview::new(layout, stamp, link, status, upgrade) }.answer())
}

fn row(f: &mut fmt::Formatter<'_>, label: &str, text: impl Display) -> fmt::Result {
    writeln!(f, "{label:<9}{}", one_line(&text.to_string()))
}

fn item(f: &mut fmt::Formatter<'_>, state: impl Display, name: impl Display, remark: Option<&str>) -> fmt::Result {
    let remark = remark.map_or_else(String::new, |remark| format!(": {remark}"));
    writeln!(f, "  {:<12}{}", state.to_string(), one_line(&format!("{name}{remark}")))
}

impl Display for Overview {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let upgrade = &self.upgrade;
        match (&self.id, &self.name, &self.fleet) {
            (Some(id), Some(name), Some(fleet)) => row(f, "node", format_args!("{name} ({id}) of fleet {fleet}"))?,
            (Some(id), ..) => row(f, "node", id)?,
            _ => {}
        }
        let on_trial = if upgrade.on_trial { ", on trial" } else { "" };
        match self.running {
            true => {
                row(f, "agent", format_args!("running {}, commit {}{on_trial}", self.version, self.commit.short()))?
            }
            false => row(f, "agent", "not running")?,
        }
        row(f, "link", &self.link)?;
        if let Some(how) = self.clock_offset_seconds.and_then(muster_shared::clock::discrepancy) {
            row(f, "clock", format_args!("wrong here or there: it is {how} the coordinator's"))?;
        }
        if let Some(revision) = self.revision {
            let standing = match &self.busy {
                _ if !self.running => "stored",
                Some(busy) => busy,
                None if self.converged => "converged",
                None => "not converged",
            };
            let only_reports = if self.enforce == Some(false) { " (enforce = false: changing nothing)" } else { "" };
            row(f, "state", format_args!("revision {revision}: {standing}{only_reports}"))?;
        } else if self.connected {
            row(f, "state", "none yet; the node may be waiting for `muster node approve`")?;
        }
        self.failure.iter().try_for_each(|failure| row(f, "failure", failure))?;
        if let Some(Moment(until)) = self.paused_until {
            row(f, "paused", format_args!("for {} more; `muster-agent resume` ends it", roughly(pause::left(until))))?;
        }
        upgrade.busy.iter().chain(&upgrade.obstacle).try_for_each(|text| row(f, "upgrade", text))?;
        if let Some(failed) = &upgrade.failed {
            row(f, "upgrade", format_args!("{} failed here: {}", failed.commit.short(), failed.cause))?;
        }

        if !(self.resources.is_empty() && self.checks.is_empty()) {
            writeln!(f)?;
        }
        for resource in &self.resources {
            let repairs = (resource.repairs > 0).then(|| format!("changes by hand put back: {}", resource.repairs));
            item(f, resource.state, &resource.key, resource.message.as_deref().or(repairs.as_deref()))?;
            resource.diff.iter().flat_map(|diff| diff.lines()).try_for_each(|line| writeln!(f, "{:14}{line}", ""))?;
        }
        for check in &self.checks {
            item(f, check.state, format_args!("check:{}", check.name), check.message.as_deref())?;
        }
        for vrrp in &self.vrrp {
            let addresses = vrrp.addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            item(
                f,
                vrrp.state,
                format_args!("vrrp:{}", vrrp.instance),
                Some(addresses.as_str()).filter(|text| !text.is_empty()),
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use muster_shared::report::VrrpState;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_json_keeps_its_fields_and_a_node_with_a_vrrp_fault_is_not_healthy() {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        layout.prepare().unwrap();
        std::fs::write(layout.state(Identity::FILE), include_str!("record/tests/identity.json")).unwrap();
        let (commit, arch) = ("3f2c1ab".parse().unwrap(), "x86_64".parse().unwrap());
        let stamp = Stamp { program: String::new(), commit, version: "0.1.0".into(), arch };
        let vrrp = vec![crate::vrrp::instance::Instance::new("front", VrrpState::Fault).status()];
        let status = Status { paused_until: Some(u64::MAX), vrrp, ..Status::default() };
        let reports = Reports { status: status.into(), ..Reports::default() };

        let expected = json!({
            "running": true, "pid": std::process::id(), "commit": "3f2c1ab", "version": "0.1.0",
            "id": "0123456789ab", "name": "lb-1", "pool": "lb", "fleet": "prod",
            "connected": false, "link": "connecting", "transport": null, "clock_offset_seconds": null,
            "certificate_expires_at": "2027-01-15T08:00:00Z", "paused_until": "9999-12-31T23:59:59Z",
            "revision": null, "enforce": null, "converged": false, "healthy": false, "busy": null, "failure": null,
            "resources": [], "checks": [], "backends": [],
            "vrrp": [{
                "instance": "front", "router_id": null, "addresses": [], "state": "fault",
                "drainable": false, "problem": null, "repairs": 0
            }],
            "upgrade": {"on_trial": false, "busy": null, "obstacle": null, "failed": null}
        });
        assert_eq!(of_running(&layout, &stamp, &LinkState::Down("connecting".into()), &reports).json, expected);
    }
}
