//! When the readers of an input hear of its changes: of a lone one at once, and of a wave a few times.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_shared::names::NodeId;

/// With this many nodes taking part, a burst is a wave.
const CROWD: usize = 20;
/// What each reader adds to the pause after a release, so that one restless node cannot keep a large fleet busy.
const REST_PER_READER: Duration = Duration::from_millis(1);

/// The recent changes of one input.
#[derive(Debug, Default)]
pub struct Burst {
    /// The nodes that have made them, up to a crowd.
    sources: BTreeSet<NodeId>,
    /// Those of the changes that are not released yet; two at most.
    waiting: BTreeSet<NodeId>,
    has_newcomer: bool,
    changed_at: Duration,
    released_at: Option<Duration>,
    rest: Duration,
}

impl Burst {
    pub fn note(&mut self, source: &NodeId, now: Duration) {
        self.has_newcomer |= self.sources.len() < CROWD && self.sources.insert(source.clone());
        if self.waiting.len() < 2 {
            self.waiting.insert(source.clone());
        }
        self.changed_at = now;
    }

    /// How long a silence means that it is over: from 40 ms, to 2 s for a crowd.
    fn lull(&self) -> Duration {
        Duration::from_millis((5 * self.sources.len().pow(2)).max(40) as u64)
    }

    pub fn due(&self) -> Option<Duration> {
        self.waiting.first()?;
        let Some(released_at) = self.released_at else { return Some(self.changed_at) };
        Some((self.changed_at + self.lull()).min(released_at + 15 * self.lull()).max(released_at + self.rest))
    }

    pub fn release(&mut self, readers: usize, now: Duration) {
        let is_lone = self.waiting.len() == 1 && !self.has_newcomer;
        if now >= self.changed_at + self.lull() && (is_lone || self.sources.len() == CROWD) {
            self.sources.clear();
        }
        self.waiting.clear();
        (self.has_newcomer, self.released_at, self.rest) = (false, Some(now), REST_PER_READER * readers as u32);
    }

    /// The next change would be a lone one.
    pub fn is_over(&self, now: Duration) -> bool {
        let memory = self.rest.max(2 * self.lull()).max(Duration::from_secs(2));
        self.waiting.is_empty() && self.released_at.is_some_and(|released_at| now >= released_at + memory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each release happens, in milliseconds, given the time and the node of each change.
    fn releases(changes: impl IntoIterator<Item = (u64, u16)>, readers: usize) -> Vec<u64> {
        let (mut burst, mut released) = (Burst::default(), Vec::new());
        for (at, node) in changes.into_iter().chain([(u64::MAX / 2, 0)]) {
            let (now, [a, b]) = (Duration::from_millis(at), node.to_be_bytes());
            if let Some(due) = burst.due().map(|due| due.max(burst.changed_at)).filter(|due| *due <= now) {
                burst.release(readers, due);
                released.push(due.as_millis() as u64);
            }
            if burst.is_over(now) {
                burst = Burst::default();
            }
            burst.note(&NodeId::from_bytes([0, 0, 0, 0, a, b]), now);
        }
        released
    }

    #[test]
    fn a_lone_change_goes_at_once_and_one_nodes_burst_twice() {
        assert_eq!(releases([(0, 1), (1000, 1), (9000, 2)], 3), [0, 1000, 9000]);
        assert_eq!(releases((0..50).map(|n| (n * 10, 1)), 3), [0, 530]);
    }

    #[test]
    fn a_thousand_joins_are_a_few_releases_at_any_pace_and_the_last_is_soon_after_them() {
        for (spacing, most) in [(1, 2), (20, 2), (100, 9), (1000, 50)] {
            let released = releases((0..1000).map(|n| (n * spacing, n as u16)), 1);
            assert!(released.len() <= most, "{spacing} ms apart: {released:?}");
            assert!((999 * spacing..=999 * spacing + 2000).contains(released.last().unwrap()), "{released:?}");
        }
    }

    #[test]
    fn after_a_wave_a_single_node_is_served_promptly_again() {
        let released = releases((0..100).map(|n| (n, n as u16)).chain([(2200, 7), (2400, 7)]), 1);
        assert_eq!(released, [0, 2099, 2240, 2440]);
    }

    #[test]
    fn one_restless_node_reaches_a_thousand_readers_once_a_second() {
        assert_eq!(releases((0..30).map(|n| (n * 100, 1)), 1000), [0, 1000, 2000, 3000]);
    }
}
