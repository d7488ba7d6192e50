//! When a node counts as lost, and when as back.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use jiff::Timestamp;
use muster_shared::names::{Name, NodeId};

use super::{MOST_LISTED, PAUSE};
use crate::engine::Engine;
use crate::fleet::webhook::Topic;
use crate::world::{Absentee, Missed, News, Now, START_GRACE};

/// Nodes that are cut off together time out one by one, within this.
const STRAGGLING: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Absences {
    /// The date of each missing node's absence, and from when it counts.
    missing: HashMap<NodeId, (Timestamp, Duration)>,
    paused_until: BTreeMap<(Name, Topic), Duration>,
}

impl Engine {
    /// Says when to be called again, if no node changes before.
    pub(super) fn review_absences(&mut self, now: Now) -> Option<Duration> {
        let webhooks = self.world.fleet().into_iter().flat_map(|fleet| &fleet.webhooks);
        let webhooks: BTreeMap<_, _> = webhooks.map(|(name, webhook)| (name.clone(), webhook.lost_after)).collect();
        let world = &mut self.world;
        world.missed_nodes.update_where(
            |missed| missed.by.iter().any(|name| !webhooks.contains_key(name)),
            |missed| missed.by.retain(|name| webhooks.contains_key(name)),
        );
        let absences = &mut self.lookout.absences;
        let before = std::mem::take(&mut absences.missing);
        for node in world.nodes.values().take_while(|_| !webhooks.is_empty()).filter(|node| node.is_missing()) {
            let Some(since) = node.absence.as_ref().map(|absence| absence.since) else { continue };
            let known = before.get(&node.id).copied().filter(|(known, _)| *known == since);
            // A stored absence may have ended while no coordinator ran, so the node gets its time to call.
            let has_called = world.seen.lost_at.contains_key(&node.id);
            let counts_from = if has_called { now.up } else { now.up.max(START_GRACE) };
            absences.missing.insert(node.id.clone(), known.unwrap_or((since, counts_from)));
        }
        let mut wakes = Vec::new();
        for (webhook, lost_after) in &webhooks {
            wakes.extend(self.announce_returns(webhook, now));
            wakes.extend(self.announce_losses(webhook, *lost_after, now));
        }
        let nodes = &self.world.nodes;
        self.world.missed_nodes.remove_where(|id, missed| missed.by.is_empty() || !nodes.contains_key(id));
        wakes.into_iter().min()
    }

    fn announce_losses(&mut self, webhook: &Name, lost_after: Duration, now: Now) -> Option<Duration> {
        let is_told = |id: &NodeId| self.world.missed_nodes.get(id).is_some_and(|missed| missed.by.contains(webhook));
        let untold = self.lookout.absences.missing.iter().filter(|(id, _)| !is_told(id));
        let untold: Vec<_> = untold.map(|(id, (since, from))| (id.clone(), *since, *from + lost_after)).collect();
        let first = untold.iter().map(|(.., due)| *due).min()?;
        let last_straggler = untold.iter().map(|(.., due)| *due).filter(|due| *due <= first + STRAGGLING).max()?;
        let send_at = last_straggler.max(self.pause_ends(webhook, Topic::NodeLost));
        if now.up < send_at {
            return Some(send_at);
        }
        let (lost, later): (Vec<_>, Vec<_>) = untold.into_iter().partition(|(.., due)| *due <= now.up);
        let lost: Vec<_> = lost.into_iter().map(|(id, since, _)| (id, since)).collect();
        for (id, since) in &lost {
            let mut by = self.world.missed_nodes.get(id).map_or_else(BTreeSet::new, |missed| missed.by.clone());
            by.insert(webhook.clone());
            self.world.missed_nodes.insert(id.clone(), Missed { since: *since, by });
        }
        self.post(webhook, News::NodeLost { count: lost.len(), nodes: self.absentees(&lost) }, now);
        self.pause_for(webhook, Topic::NodeLost, now);
        (!later.is_empty()).then_some(now.up + PAUSE)
    }

    fn announce_returns(&mut self, webhook: &Name, now: Now) -> Option<Duration> {
        let missed = self.world.missed_nodes.iter().filter(|(_, missed)| missed.by.contains(webhook));
        let back = missed.filter(|(id, _)| self.world.nodes.get(*id).is_some_and(|node| node.absence.is_none()));
        let back: Vec<_> = back.map(|(id, missed)| (id.clone(), missed.since)).collect();
        let send_at = back.first().map(|_| self.pause_ends(webhook, Topic::NodeBack))?;
        if now.up < send_at {
            return Some(send_at);
        }
        for (id, _) in &back {
            self.world.missed_nodes.update(id, |missed| _ = missed.by.remove(webhook));
        }
        self.post(webhook, News::NodeBack { count: back.len(), nodes: self.absentees(&back) }, now);
        self.pause_for(webhook, Topic::NodeBack, now);
        None
    }

    fn pause_ends(&self, webhook: &Name, topic: Topic) -> Duration {
        self.lookout.absences.paused_until.get(&(webhook.clone(), topic)).copied().unwrap_or_default()
    }

    fn pause_for(&mut self, webhook: &Name, topic: Topic, now: Now) {
        self.lookout.absences.paused_until.insert((webhook.clone(), topic), now.up + PAUSE);
    }

    fn absentees(&self, all: &[(NodeId, Timestamp)]) -> Vec<Absentee> {
        let mut nodes: Vec<_> =
            all.iter().filter_map(|(id, since)| Some((self.world.nodes.get(id)?, *since))).collect();
        nodes.sort_by_key(|(node, _)| (&node.pool, node.index));
        let listed = nodes.into_iter().take(MOST_LISTED).map(|(node, offline_since)| Absentee {
            id: node.id.clone(),
            name: node.name.clone(),
            pool: node.pool.clone(),
            offline_since,
        });
        listed.collect()
    }
}
