//! The audit trail: who did what, when, and what came of it.

use jiff::Timestamp;
use muster_shared::names::Hostname;
use muster_shared::text;
use serde::{Deserialize, Serialize};

use super::{Now, World};

/// The trail keeps this many events of each of its two sorts, so that a flapping node cannot push out what people did.
pub const RETAINED: usize = 5000;

/// A user of the control host.
pub type Author = String;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub id: u64,
    pub at: Timestamp,
    pub kind: EventKind,
    /// `None` for what Muster did or saw by itself.
    pub author: Option<Author>,
    pub node: Option<Hostname>,
    /// The VIP or VRRP instance that it is about.
    pub vip: Option<String>,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Coordinator,
    Revision,
    Rollout,
    Release,
    Token,
    Secret,
    /// Somebody ran a command on nodes.
    Exec,
    /// A node was drained or rebooted.
    Maintenance,
    /// A node came, went or was renamed.
    Membership,
    Machine,
    Link,
    Upgrade,
    Check,
    Repair,
    Vrrp,
    /// A balancer saw a backend go down or come up.
    Backend,
    Export,
}

impl EventKind {
    fn is_observation(self) -> bool {
        matches!(
            self,
            Self::Machine
                | Self::Link
                | Self::Upgrade
                | Self::Check
                | Self::Repair
                | Self::Vrrp
                | Self::Backend
                | Self::Export
        )
    }
}

impl std::fmt::Display for EventKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl World {
    pub fn record_of_vip(&mut self, now: Now, kind: EventKind, vip: &str, node: Option<&Hostname>, message: &str) {
        self.record(now, kind, None, node, message);
        if let Some(id) = self.events.keys().next_back().copied() {
            self.events.update(&id, |event| event.vip = Some(vip.to_owned()));
        }
    }

    pub fn record(
        &mut self,
        now: Now,
        kind: EventKind,
        author: Option<&Author>,
        node: Option<&Hostname>,
        message: &str,
    ) {
        let id = self.events.last_key_value().map_or(1, |(id, _)| id + 1);
        let message = text::clip(&text::one_line(&self.seen.mask.hide(message)), 1000);
        let subject = node.map_or(String::new(), |node| format!("{node}: "));
        tracing::info!("{subject}{message}{}", author.map_or(String::new(), |author| format!(" (by {author})")));
        self.events.insert(
            id,
            Event { id, at: now.wall, kind, author: author.cloned(), node: node.cloned(), vip: None, message },
        );
        // Pruning reads the whole trail, so it is done for many events at once.
        if id.is_multiple_of(500) {
            for observations in [true, false] {
                let of_sort = |event: &Event| event.kind.is_observation() == observations;
                let newest_unwanted =
                    self.events.values().rev().filter(|event| of_sort(event)).nth(RETAINED).map(|event| event.id);
                self.events.remove_where(|id, event| of_sort(event) && Some(*id) <= newest_unwanted);
            }
        }
    }
}
