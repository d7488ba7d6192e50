//! Puts the node's status together, for the link and for the upgrader.

use std::sync::Arc;

use muster_shared::desired::Resource;
use muster_shared::report::{self, CheckState, CheckStatus, Status};

use super::judge::progress;
use super::trial::Stage;
use super::{Mandate, Steward};
use crate::news;
use crate::reconcile::Outcome;
use crate::upgrade::Wish;

impl Steward {
    pub(super) fn publish(&mut self) {
        let outcome = self.wiring.outcomes.borrow().clone();
        let mandate = self.custody.mandate.as_ref();
        let is_current = outcome.serial == self.serial;
        let mut busy =
            if is_current { outcome.busy.clone() } else { Some("comparing the machine with its desired state".into()) };
        busy = busy.or_else(|| self.exports.busy());
        let mut failure = self.custody.failure.clone();
        let mut is_settled = is_current && (outcome.applied || self.serial == 0);
        if let Some(mandate) = mandate
            && let Some(trial) = &mandate.trial
        {
            let text = trial.describe(mandate.header.revision, mandate.confirm_timeout());
            if trial.stage == Stage::Blamed {
                failure = failure.or(Some(text));
            } else if self.paused_until.is_none() {
                is_settled = false;
                // Content that cannot be fetched holds a trial open, and must not hide the verdict on the rest.
                let is_starved = trial.stage == Stage::Trying && !progress(&outcome, self.serial, trial.stage).1;
                busy = busy.or((!is_starved).then_some(text));
            }
        }
        if let Some(cause) = &self.breakdown {
            (busy, failure, is_settled) = (None, Some(cause.clone()), true);
        }
        // Before the status, so that the coordinator never pairs a new hostname's verdict with the old name.
        self.wiring.survey.follow(&outcome);

        let Outcome { serial, mut resources, checks, vrrp, backends, .. } = outcome;
        let checks = if serial == 0 { mandate.map(unchecked).unwrap_or_default() } else { checks };
        resources.extend(self.exports.statuses());
        let failure = failure.as_deref().map(report::message);
        let status = Status {
            about: self.custody.about(),
            busy,
            failure,
            paused_until: self.paused_until,
            resources,
            checks,
            vrrp,
            backends,
        };
        let holds = mandate.filter(|mandate| mandate.is_understood()).map(Mandate::received);
        self.wiring.reports.send_if_modified(|reports| {
            let exports = self.exports.published().filter(|_| self.departure.is_none());
            let is_news = *reports.status != status || reports.retries != self.retries || reports.exports != exports;
            reports.exports = exports;
            (reports.status, reports.retries, reports.holds) = (Arc::new(status), self.retries, holds);
            reports.header = mandate.map(|mandate| mandate.header.clone());
            reports.addressee = mandate.map(|mandate| mandate.node.clone());
            is_news
        });
        let release = mandate.and_then(|mandate| mandate.agent.clone());
        let wish = Wish { release, paused: self.paused_until.is_some(), is_settled };
        news::publish(&self.wiring.wishes, wish);
    }
}

/// Until the reconciler runs, which a damaged ledger prevents, an empty list of checks would pass for good health.
fn unchecked(mandate: &Mandate) -> Vec<CheckStatus> {
    let unknown = |resource: &Resource| match resource {
        Resource::Check(check) => {
            Some(CheckStatus { name: check.name.clone(), state: CheckState::Unknown, message: None })
        }
        _ => None,
    };
    mandate.in_force().iter().filter_map(unknown).collect()
}

#[cfg(test)]
mod tests {
    use muster_shared::blob::Hash;
    use muster_shared::stamp::Stamp;
    use serde_json::{Value, json};
    use tokio::sync::watch;

    use super::*;
    use crate::layout::Layout;
    use crate::link::Reports;
    use crate::record::Record;

    #[tokio::test]
    async fn a_node_whose_checks_have_not_begun_is_not_healthy() {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        layout.prepare().unwrap();
        let mut stored: Value = include_str!("../record/tests/desired.json").parse().unwrap();
        stored["resources"].as_array_mut().unwrap().retain(|entry| entry["key"] == "check:web");
        stored["trial"] = json!(null);
        std::fs::write(layout.state(Mandate::FILE), stored.to_string()).unwrap();
        let (commit, arch) = ("3f2c1ab".parse().unwrap(), "x86_64".parse().unwrap());
        let stamp = Stamp { program: String::new(), commit, version: String::new(), arch };

        let reports = watch::Sender::new(Reports::default());
        let _never_run = crate::wiring::wire(layout, stamp, Hash([0; 32]), reports.clone()).unwrap();
        let status = reports.borrow().status.clone();
        let checks = Vec::from_iter(status.checks.iter().map(|check| (check.name.as_str(), check.state)));
        assert_eq!((checks, status.is_healthy()), (vec![("web", CheckState::Unknown)], false));
    }
}
