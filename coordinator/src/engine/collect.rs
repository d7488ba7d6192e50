//! Lets go of old revisions, and of the releases, secrets and blobs that only they needed.

use std::collections::BTreeSet;

use muster_shared::blob::Hash;

use super::{Effect, Engine};
use crate::store::blobs::UNUSED_GRACE;
use crate::world::{Now, Revision};

/// Revisions to keep for `rollback`, beside those that are in use.
const KEPT_REVISIONS: usize = 20;
/// Releases to keep beside those that a kept revision wants or a node runs.
const KEPT_RELEASES: usize = 5;

fn blobs_of(revision: &Revision) -> impl Iterator<Item = Hash> {
    revision.fleet.blobs().chain(revision.agent.binaries.values().copied()).map(|blob| blob.hash)
}

impl Engine {
    pub(super) fn collect(&mut self, now: Now) {
        let world = &mut self.world;

        let mut in_use: BTreeSet<u64> = world.nodes.values().flat_map(|node| [node.revision, node.fallback]).collect();

        in_use.extend(world.transit.wave.as_ref().map(|wave| wave.revision));
        in_use.extend([world.control.stable, world.control.pools_from]);
        in_use.extend(world.rosters.values().map(|roster| roster.revision));

        in_use.extend(world.revisions.keys().next_back());
        self.renderer.forget_revisions(|number| in_use.contains(&number));

        // However many failed since, `rollback` needs the good revision before the stable one.
        let whole = world.rollouts.iter().rev().filter(|(_, rollout)| rollout.went_out_whole());
        let mut kept = in_use;
        kept.extend(whole.take(2).map(|(number, _)| number).chain(world.revisions.keys().rev().take(KEPT_REVISIONS)));
        world.rollouts.remove_where(|number, _| !kept.contains(number));
        let mut spent: BTreeSet<_> =
            world.revisions.remove_where(|number, _| !kept.contains(number)).iter().flat_map(blobs_of).collect();

        let mut used: BTreeSet<_> = world.revisions.values().flat_map(blobs_of).collect();
        used.extend(world.nodes.values().filter_map(|node| Some(node.build.as_ref()?.binary)));
        let mut releases: Vec<_> = world.releases.values().collect();
        releases.sort_by_key(|release| (release.stamp.commit == self.commit, release.added_at));
        used.extend(releases.iter().rev().take(KEPT_RELEASES).map(|release| release.blob.hash));
        spent.extend(
            world
                .releases
                .remove_where(|_, release| !used.contains(&release.blob.hash))
                .iter()
                .map(|release| release.blob.hash),
        );
        // What an earlier collection in this batch found unused may be in use again by now.
        for earlier in self.effects.extract_if(.., |effect| matches!(effect, Effect::Collect { .. })) {
            if let Effect::Collect { spent: also_spent, .. } = earlier {
                spent.extend(also_spent);
            }
        }
        self.effects.push(Effect::Collect { used, spent });

        let is_old = |since| now.wall.duration_since(since).as_secs() > UNUSED_GRACE.as_secs() as i64;
        // An expired token stays for a while, so that whoever tries it is told that it has expired.
        world.join_tokens.remove_where(|_, token| is_old(token.expires_at));
        self.collect_secrets(None, now);
    }
}
