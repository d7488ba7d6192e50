//! Changes the settings that the peers of a VIP must share.
//!
//! Two peers that differ in them both become master. So all go on speaking the old dialect, whichever revision each is
//! on, until the holder is on its goal. Then the backups stop, the holder changes, and the backups start again.

use super::Definition;
use super::roster::{Review, refusal};
use crate::world::{Peer, Phase, RefusedDialect, Roster};

impl<'a> Review<'a> {
    pub(super) fn settle_dialect(&mut self, roster: &mut Roster) {
        if roster.switcher.is_none() && !roster.peers.iter().any(|peer| peer.lists.is_some() && self.runs(peer)) {
            return self.goal.into_iter().for_each(|goal| self.bring_in(roster, goal));
        }
        let active = || roster.peers.iter().filter(|peer| peer.phase == Phase::Active && self.own(peer).is_some());
        let named = roster.switcher.as_ref().or(roster.holder.as_ref());
        let leader = active().find(|peer| Some(&peer.node) == named).or_else(|| active().next());
        let leader = leader.and_then(|peer| Some((self.world.nodes.get(&peer.node)?, self.own(peer)?)));
        let Some((leader, own)) = leader.filter(|(node, _)| node.revision == self.world.goal_of(node)) else {
            return roster.switcher = None;
        };
        if own.dialect(roster) == self.in_force.dialect(roster) {
            return self.bring_in(roster, own);
        }
        if let Some(RefusedDialect { reason, .. }) =
            roster.refused.as_ref().filter(|refused| refused.revision == own.revision.number)
        {
            self.remarks
                .failures
                .insert(leader.id.clone(), format!("VIP {} keeps its old settings: {reason}", self.name));
            return;
        }

        let is_unable = |peer: &&Peer| {
            let presence = self.world.seen.presence.get(&peer.node);
            self.is_incumbent(peer) || (peer.may_run() && presence.is_none_or(|presence| presence.is_paused()))
        };
        let unable = roster.peers.iter().find(is_unable).and_then(|peer| self.world.nodes.get(&peer.node));
        // Once the holder may have changed, only it can say which dialect the others are to start in.
        let unable = unable.filter(|_| !roster.is_switching(&leader.id));
        let wait = unable.map_or("its backups stop, and then it changes".to_owned(), |node| {
            format!("{} cannot take part", node.name)
        });
        self.remarks.waits.insert(leader.id.clone(), format!("changing the settings of VIP {}: {wait}", self.name));
        roster.switcher = unable.is_none().then(|| leader.id.clone());
        if roster.switcher.is_none() {
            return;
        }
        let backups = roster.peers.iter_mut().filter(|peer| peer.node != leader.id && peer.phase == Phase::Active);
        backups.for_each(|peer| peer.phase = Phase::Stopped);
        if !roster.is_switching(&leader.id) {
            return;
        }
        forget_lists(roster);
        let settled = self.world.seen.presence.get(&leader.id).and_then(|presence| presence.settled());
        let dialect = own.dialect(roster);
        match settled
            .filter(|(_, traffic)| traffic.instances.get(self.name).is_some_and(|(spoken, _)| *spoken == dialect))
        {
            Some((status, _)) if let Some(reason) = refusal(status) => {
                (roster.switcher, roster.refused) =
                    (None, Some(RefusedDialect { revision: own.revision.number, reason }))
            }
            Some(_) => self.bring_in(roster, own),
            None => {}
        }
    }

    fn bring_in(&mut self, roster: &mut Roster, next: Definition<'a>) {
        if next.dialect(roster) != self.in_force.dialect(roster) {
            forget_lists(roster);
        }
        (roster.revision, roster.router_id) = (next.revision.number, next.router_id(roster));
        (roster.switcher, roster.refused, self.in_force) = (None, None, next);
    }
}

/// Whom a peer lists in another dialect does not count.
fn forget_lists(roster: &mut Roster) {
    roster.peers.iter_mut().flat_map(|peer| &mut peer.lists).for_each(|lists| lists.clear());
}
