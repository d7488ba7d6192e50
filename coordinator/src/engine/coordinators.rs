//! What the engine knows of the other coordinators, where several share the fleet.

use std::collections::BTreeSet;

use muster_shared::blob::Blob;
use muster_shared::names::{Commit, Endpoint};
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
        if let Some(commit) = agreed.or(self.world.goal().map(|(goal, _)| &goal.agent.commit)) {
            self.commit = commit.clone();
        }
        for (stamp, blob) in agents {
            let mut known = self.world.releases.values().map(|release| &release.stamp);
            if !known.any(|known| known.commit == stamp.commit && known.arch == stamp.arch) {
                self.register_release(stamp, blob, &"muster".to_owned(), now);
            }
        }
    }

    /// Those of a fleet's files, and of the agents that it asks for, that no revision has yet.
    pub fn new_blobs(&self, mut blobs: BTreeSet<Blob>, commit: Option<&Commit>) -> Vec<Blob> {
        let releases = self.world.releases.values();
        let wanted = releases.filter(|release| release.stamp.commit.answers_to(commit.unwrap_or(&self.commit)));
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
