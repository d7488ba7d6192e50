//! Keeps the facts and the sample in the node's reports fresh.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use crate::facts::addresses::Changes;
use crate::facts::{self, Sampler};
use crate::layout::Layout;
use crate::link::Reports;
use crate::reconcile::Outcome;
use crate::record::{Record, record};
use crate::vrrp::config::Config;

const KEEPALIVED_PID: &str = "/run/keepalived.pid";
const SAMPLE_INTERVAL: Duration = Duration::from_secs(30);

/// The addresses that VRRP moves. They are stored, because the first report after a start comes before the
/// reconciler knows them, and a VIP taken for the node's own address would change what templates render.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Vips {
    addresses: BTreeSet<IpAddr>,
}

record!(Vips, "vips.json");

#[derive(Clone)]
pub struct Survey {
    layout: Layout,
    reports: watch::Sender<Reports>,
    vips: watch::Sender<Vips>,
}

impl Survey {
    pub fn new(layout: Layout, reports: watch::Sender<Reports>) -> Self {
        let vips = watch::Sender::new(Vips::read_or_default(&layout));
        Self { layout, reports, vips }
    }

    pub fn follow(&self, outcome: &Outcome) {
        let known = self.vips.borrow().clone();
        let mut vips = if outcome.serial > 0 && outcome.busy.is_none() { Vips::default() } else { known.clone() };
        vips.addresses.extend(outcome.vrrp.iter().flat_map(|instance| &instance.addresses));
        if vips != known {
            if let Err(error) = vips.write(&self.layout) {
                tracing::warn!("{error}");
            }
            self.vips.send_replace(vips);
        }
        self.refresh();
    }

    fn refresh(&self) {
        if self.layout.is_simulated() {
            return;
        }
        let mut vips = Vec::from_iter(self.vips.borrow().addresses.iter().copied());
        // keepalived may put an address up before the reconciler has heard of it, or even has a target.
        if self.layout.locate(KEEPALIVED_PID).exists() {
            vips.extend(Config::on_disk(&self.layout).addresses());
        }
        let last = self.reports.borrow().facts.clone();
        let facts = facts::refreshed(last, &self.layout, &vips);
        self.reports.send_if_modified(|reports| std::mem::replace(&mut reports.facts, facts) != reports.facts);
    }

    /// Also notices, a little late, whatever has no event of its own.
    pub async fn sample(&self) -> Infallible {
        let mut sampler = Sampler::default();
        loop {
            let sample = sampler.sample().await;
            self.reports.send_modify(|reports| reports.sample = sample);
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            self.refresh();
        }
    }

    /// A new address may also be what the link has been waiting for.
    pub async fn watch_addresses(&self, wake_link: Arc<Notify>) -> Infallible {
        match Changes::new() {
            Ok(mut changes) => loop {
                changes.next().await;
                self.refresh();
                wake_link.notify_waiters();
            },
            Err(error) => {
                tracing::warn!("cannot watch this machine's addresses, so changes are reported late: {error}");
                std::future::pending().await
            }
        }
    }
}
