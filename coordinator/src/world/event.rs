//! The audit trail: who did what, when, and what came of it.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use muster_shared::names::Hostname;
use muster_shared::text;
use serde::{Deserialize, Serialize};

use super::{Now, World};

/// The trail keeps this many events of each of its two sorts, so that a flapping node cannot push out what people did.
const RETAINED: usize = 5000;

/// Of those, what nobody did is kept only up to this many for one node, so that it cannot push out the others either.
const OF_ONE_NODE: usize = 500;

/// A user of the control host, or `token:NAME` for the holder of an API token.
pub type Author = String;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Event {
    pub id: u64,
    #[schemars(with = "super::Moment")]
    pub at: Timestamp,
    pub kind: EventKind,
    /// `None` for what Muster did or saw by itself.
    pub author: Option<Author>,
    pub node: Option<Hostname>,
    /// The VIP or VRRP instance that it is about.
    pub vip: Option<String>,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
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
    /// A webhook began or ceased to fail, lost a notice, or was tested.
    Webhook,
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
                | Self::Webhook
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
        self.seen.tally.repairs.inc_by((kind == EventKind::Repair).into());
        let message = text::clip(&text::one_line(&self.seen.mask.hide(message)), 1000);
        let subject = node.map_or(String::new(), |node| format!("{node}: "));
        tracing::info!("{subject}{message}{}", author.map_or(String::new(), |author| format!(" (by {author})")));
        self.events.insert(
            id,
            Event { id, at: now.wall, kind, author: author.cloned(), node: node.cloned(), vip: None, message },
        );
        // Pruning reads the whole trail, so it is done for many events at once.
        if id.is_multiple_of(500) {
            let unwanted = surplus(self.events.values());
            self.events.remove_where(|id, _| unwanted.contains(id));
        }
    }
}

/// The IDs of the events that are no longer kept.
fn surplus<'a>(trail: impl DoubleEndedIterator<Item = &'a Event>) -> HashSet<u64> {
    let (mut of_sort, mut of_node) = ([0; 2], HashMap::new());
    let is_one_too_many = |count: &mut usize, most| {
        *count += 1;
        *count > most
    };
    let unwanted = trail.rev().filter(|event| {
        let node = event.node.as_ref().filter(|_| event.author.is_none());
        node.is_some_and(|node| is_one_too_many(of_node.entry(node).or_default(), OF_ONE_NODE))
            || is_one_too_many(&mut of_sort[usize::from(event.kind.is_observation())], RETAINED)
    });
    unwanted.map(|event| event.id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noisy_node_pushes_out_only_its_own_events_and_many_nodes_none_of_what_people_did() {
        let kept = |node_of: fn(u64) -> String| {
            let event = |id| Event {
                id,
                at: Timestamp::UNIX_EPOCH,
                kind: if id == 0 { EventKind::Exec } else { EventKind::Check },
                author: (id == 0).then(|| "operator".into()),
                node: (if id == 1 { "quiet".into() } else { node_of(id) }).parse().ok(),
                vip: None,
                message: String::new(),
            };
            let unwanted = surplus(Vec::from_iter((0..10_000).map(event)).iter());
            Vec::from_iter((0..10_000).filter(|id| !unwanted.contains(id)))
        };
        assert_eq!(kept(|_| "noisy".into()), Vec::from_iter([0, 1].into_iter().chain(9500..10_000)));
        assert_eq!(kept(|id| format!("node-{id}")), Vec::from_iter([0].into_iter().chain(5000..10_000)));
    }
}
