//! What the engine knows of the other coordinators, where several share the fleet.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_shared::blob::Blob;
use muster_shared::names::{Commit, Endpoint, NodeId};
use muster_shared::stamp::Stamp;
use muster_shared::wire::Message;

use super::{Effect, Engine};
use crate::world::Now;

impl Engine {
    /// With the commit of each coordinator that is up, and those of their agents that this one holds.
    ///
    /// It starts no rollout. It decides only what the next apply means by a fleet file that names no commit: the
    /// coordinators' own, once two or more agree on it and none differs, and until then the one that is wanted.
    pub fn follow_coordinators(&mut self, commits: &[Commit], agents: Vec<(Stamp, Blob)>, now: Now) {
        let agreed = commits.first().filter(|first| commits.len() > 1 && commits.iter().all(|other| other == *first));
        self.world.seen.coordinators_differ = agreed.is_none();
        if let Some(commit) = agreed {
            self.commit = commit.clone();
        }
        for (stamp, blob) in agents {
            let mut known = self.world.releases.values().map(|release| &release.stamp);
            if !known.any(|known| known.commit == stamp.commit && known.arch == stamp.arch) {
                self.register_release(stamp, blob, &"muster".to_owned(), now);
            }
        }
    }

    /// What a fleet file means that names no commit.
    pub(super) fn default_commit(&self) -> &Commit {
        let goal = self.world.goal().filter(|_| self.world.seen.coordinators_differ);
        goal.map_or(&self.commit, |(goal, _)| &goal.agent.commit)
    }

    /// The coordinator that had the node's link is lost, which says nothing of the node. So it is unknown, as after a
    /// start: neither online nor offline.
    pub fn lose_sight_of(&mut self, id: &NodeId, session: u64, now: Now) {
        if self.world.seen.presence.get(id).is_some_and(|presence| presence.session == session) {
            self.world.seen.presence.remove(id);
            self.world.seen.lost_at.insert(id.clone(), now.up);
            self.stirred.insert(id.clone());
        }
    }

    /// Once it has had time to turn up elsewhere.
    pub fn stop_waiting_for(&mut self, id: &NodeId, lost_at: Duration, why: &str, now: Now) {
        if !self.world.seen.presence.contains_key(id) && self.world.seen.lost_at.get(id) == Some(&lost_at) {
            self.world.seen.lost_at.insert(id.clone(), now.up);
            self.mark_absent(id, why, false, now);
        }
    }

    /// Those of a fleet's files, and of the agents that it asks for, that no revision has yet.
    pub fn new_blobs(&self, mut blobs: BTreeSet<Blob>, commit: Option<&Commit>) -> Vec<Blob> {
        let releases = self.world.releases.values();
        let wanted =
            releases.filter(|release| release.stamp.commit.answers_to(commit.unwrap_or(self.default_commit())));
        blobs.extend(wanted.map(|release| release.blob));
        for revision in self.world.revisions.values() {
            revision
                .fleet
                .blobs()
                .chain(revision.agent.binaries.values().copied())
                .for_each(|old| _ = blobs.remove(&old));
        }
        blobs.into_iter().collect()
    }

    pub fn tell_addresses(&mut self, addresses: &[Endpoint]) {
        for presence in self.world.seen.presence.values() {
            let message = Box::new(Message::Addresses(addresses.to_vec()));
            self.effects.push(Effect::Tell { session: presence.session, message });
        }
    }
}
