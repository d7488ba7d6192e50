//! When nodes renew their certificates, and the rotation of the CA that signs them.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_shared::names::NodeId;
use muster_shared::wire::Message;

use super::{Effect, Engine, Refusal};
use crate::pki::{CHAIN, Keys, NODE_CERTIFICATE_LIFE};
use crate::world::{Author, EventKind, Node, Now};

/// How often all sessions are looked at. A renewal that has failed is asked for again then.
const REVIEW: Duration = Duration::from_secs(3600);
/// So many nodes are asked at a time, which leaves the engine free for others during a rotation.
const BATCH: usize = 50;
const BETWEEN_BATCHES: Duration = Duration::from_millis(100);
/// A certificate that lasts this many seconds too long was issued while the clock was ahead.
const EXCESS: i64 = 86_400;

#[derive(Default)]
pub struct Renewals {
    waiting: BTreeSet<NodeId>,
    next_batch: Duration,
    next_review: Duration,
}

impl Engine {
    fn is_due_for_renewal(&self, id: &NodeId, now: Now) -> bool {
        self.world.nodes.get(id).and_then(|node| node.credential).is_some_and(|credential| {
            let left = credential.expires_at.saturating_sub(now.wall.as_second());
            !(NODE_CERTIFICATE_LIFE / 2..=NODE_CERTIFICATE_LIFE + EXCESS).contains(&left)
                || Some(credential.ca) != self.world.keys.current()
        })
    }

    pub(super) fn consider_renewal(&mut self, id: &NodeId, now: Now) {
        if self.is_due_for_renewal(id, now) {
            self.renewals.waiting.insert(id.clone());
        }
    }

    pub(super) fn review_renewals(&mut self) {
        self.renewals.next_review = Duration::ZERO;
    }

    /// Says when to be called again.
    pub(super) fn tend_renewals(&mut self, now: Now) -> Option<Duration> {
        if self.renewals.next_review <= now.up {
            let due = self.world.seen.presence.keys().filter(|id| self.is_due_for_renewal(id, now));
            (self.renewals.waiting, self.renewals.next_review) = (due.cloned().collect(), now.up + REVIEW);
        }
        if self.renewals.next_batch <= now.up && !self.renewals.waiting.is_empty() {
            self.renewals.next_batch = now.up + BETWEEN_BATCHES;
            for id in std::iter::from_fn(|| self.renewals.waiting.pop_first()).take(BATCH) {
                let session = self.world.seen.presence.get(&id).map(|presence| presence.session);
                self.effects.extend(session.map(|session| Effect::Tell { session, message: Message::Renew.into() }));
            }
        }
        Some(if self.renewals.waiting.is_empty() { self.renewals.next_review } else { self.renewals.next_batch })
    }

    /// Makes a new CA. One record has the new key in place of the old, so a crash leaves one CA or the other in charge.
    pub fn rotate_ca(&mut self, author: &Author, now: Now) -> Result<(), Refusal> {
        let keys = self.world.keys.rotated(&self.vault, now.wall);
        let keys = keys.map_err(|error| Refusal::Conflict(format!("cannot make a new CA: {error:#}")))?;
        let too_old: BTreeSet<_> = keys.authorities.iter().rev().skip(CHAIN).map(|ca| ca.fingerprint()).collect();
        let is_stranded = |node: &&Node| node.credential.is_some_and(|credential| too_old.contains(&credential.ca));
        if let Some(node) = self.world.nodes.values().find(is_stranded) {
            return Err(Refusal::Conflict(format!(
                "{} has missed {} rotations, and could not come back after another; bring it online, or remove it",
                node.name,
                CHAIN - 1
            )));
        }
        let number = keys.authorities.len();
        let message = format!("CA {number} takes over, and the key of CA {} is destroyed", number - 1);
        self.world.record(now, EventKind::Coordinator, Some(author), None, &message);
        self.replace_keys(keys);
        self.review_renewals();
        Ok(())
    }

    /// Stops taking certificates from any CA but the current one. A node that has one gets a new one when it calls.
    pub fn retire_cas(&mut self, author: &Author, now: Now) {
        let mut keys = self.world.keys.clone();
        keys.authorities.iter_mut().rev().skip(1).for_each(|ca| ca.retired = true);
        if keys != *self.world.keys {
            let message = format!("certificates from before CA {} are no longer accepted", keys.authorities.len());
            self.world.record(now, EventKind::Coordinator, Some(author), None, &message);
            self.replace_keys(keys);
        }
    }

    fn replace_keys(&mut self, keys: Keys) {
        self.world.keys.update(|stored| stored.clone_from(&keys));
        self.effects.push(Effect::Keys(Box::new(keys)));
    }
}
