//! Finds what webhooks are told of: a halted rollout, a failover, a lost node and its return.
//!
//! A notice is stored in the same commit as the record that keeps it from being made again.

mod absences;
mod failovers;

use std::time::Duration;

use muster_shared::names::{Hostname, Name};
use muster_shared::text;

use super::Engine;
use crate::world::{News, Now};

/// A review looks at every node, so reviews lie this far apart.
const BETWEEN_REVIEWS: Duration = Duration::from_secs(1);
/// After a notice about nodes or VIPs, more of the same is gathered for this long.
pub(super) const PAUSE: Duration = Duration::from_secs(60);
/// The most nodes or failovers that one notice lists.
const MOST_LISTED: usize = 100;

#[derive(Default)]
pub struct Lookout {
    /// [`crate::world::World::node_edits`], as last seen.
    edits: u64,
    reviewed_at: Duration,
    due: Option<Duration>,
    absences: absences::Absences,
}

impl Engine {
    /// Says when to be called again. It goes before [`Self::watch_vips`], which clears `vrrp_moved`.
    pub(super) fn tend_notices(&mut self, now: Now) -> Option<Duration> {
        let (lookout, edits) = (&mut self.lookout, self.world.node_edits());
        if std::mem::replace(&mut lookout.edits, edits) != edits || lookout.reviewed_at.is_zero() {
            lookout.due = lookout.due.into_iter().chain([lookout.reviewed_at + BETWEEN_REVIEWS]).min();
        }
        let is_due = lookout.due.is_some_and(|due| due <= now.up);
        // At once, because a drain that explains a move may be over a moment later.
        if is_due || self.vrrp_moved {
            self.follow_holders(now);
        }
        if is_due {
            let next = self.review_absences(now).map(|next| next.max(now.up + BETWEEN_REVIEWS));
            (self.lookout.reviewed_at, self.lookout.due) = (now.up, next);
        }
        self.lookout.due.into_iter().chain(self.tend_webhooks(now)).min()
    }

    pub(super) fn announce_halt(&mut self, revision: u64, node: &Hostname, why: &str, now: Now) {
        let reason = text::clip(&text::one_line(&self.world.seen.mask.hide(why)), 1000);
        for webhook in self.webhook_names() {
            self.post(&webhook, News::RolloutHalted { revision, node: node.clone(), reason: reason.clone() }, now);
        }
    }

    fn webhook_names(&self) -> Vec<Name> {
        self.world.fleet().into_iter().flat_map(|fleet| fleet.webhooks.keys().cloned()).collect()
    }
}
