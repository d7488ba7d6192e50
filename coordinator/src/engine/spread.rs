//! Tells a large fleet to take its time when it comes back after a restart or an election.
//!
//! All at once, handshakes would wait until the nodes gave up and began again, and few would ever be finished.

use std::time::Duration;

use muster_shared::wire::Message;

use super::{Effect, Engine};

/// A smaller fleet is back before any node's patience ends.
const CROWD: usize = 512;
const FOR_EACH_NODE: Duration = Duration::from_millis(2);
/// Well inside the time for which a node that has not called is unknown, and not yet offline.
const LONGEST: Duration = Duration::from_secs(15);

/// It changes only when the fleet has doubled, because every node is told then.
fn spread_for(nodes: usize) -> Duration {
    if nodes < CROWD { Duration::ZERO } else { LONGEST.min(FOR_EACH_NODE * (1 << nodes.ilog2().min(20))) }
}

impl Engine {
    pub(super) fn tell_spread(&mut self, session: u64) {
        if !self.world.seen.spread.is_zero() {
            let message = Box::new(Message::Spread(self.world.seen.spread.as_millis() as u32));
            self.effects.push(Effect::Tell { session, message });
        }
    }

    /// The nodes of a fleet that has shrunk learn of it in their next session.
    pub(super) fn follow_fleet_size(&mut self) {
        let spread = spread_for(self.world.nodes.len());
        if std::mem::replace(&mut self.world.seen.spread, spread) < spread {
            let sessions = Vec::from_iter(self.world.seen.presence.values().map(|presence| presence.session));
            sessions.into_iter().for_each(|session| self.tell_spread(session));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spread_doubles_with_the_fleet_up_to_a_limit() {
        let spreads = [0, 511, 512, 1023, 1024, 8191, 10_000, usize::MAX].map(|nodes| spread_for(nodes).as_millis());
        assert_eq!(spreads, [0, 0, 1024, 1024, 2048, 8192, 15_000, 15_000]);
    }
}
