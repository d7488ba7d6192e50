//! Puts the node's status together, for the link and for the upgrader.

use std::sync::Arc;

use muster_shared::report::{self, Status};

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

        let Outcome { mut resources, checks, vrrp, backends, .. } = outcome;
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
