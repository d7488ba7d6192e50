//! When a changed set is published: a lone change at once, and a burst once it pauses.

use std::time::Duration;

use tokio::time::Instant;

/// A change this soon after another belongs to a burst.
const QUIET: Duration = Duration::from_millis(50);
/// A burst that never pauses is published this often.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pace {
    last_change: Option<Instant>,
    /// When the oldest unpublished change came, and when it is due.
    held: Option<(Instant, Instant)>,
}

impl Pace {
    pub fn note_change(&mut self, now: Instant) {
        let in_burst = self.last_change.replace(now).is_some_and(|last| now < last + QUIET);
        self.held = Some(match self.held {
            Some((since, due)) if due <= now => (since, due),
            Some((since, _)) => (since, (now + QUIET).min(since + LONGEST_HOLD)),
            None => (now, if in_burst { now + QUIET } else { now }),
        });
    }

    pub fn due(&self) -> Option<Instant> {
        self.held.map(|(_, due)| due)
    }

    /// Whether to publish now. `urgent`: somebody waits for these very values.
    pub fn take_due(&mut self, now: Instant, urgent: bool) -> bool {
        self.held.take_if(|(_, due)| urgent || *due <= now).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn published_at(changes: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let (start, mut pace, changes) = (Instant::now(), Pace::default(), Vec::from_iter(changes));
        let is_due = |millis: &u64| {
            let now = start + Duration::from_millis(*millis);
            if changes.contains(millis) {
                pace.note_change(now);
            }
            pace.take_due(now, false)
        };
        (0..5000).filter(is_due).collect()
    }

    #[test]
    fn a_lone_change_goes_at_once_and_a_burst_twice_and_an_endless_one_each_second() {
        assert_eq!(published_at([10, 100]), [10, 100]);
        assert_eq!(published_at((0..=500).step_by(10)), [0, 550]);
        assert_eq!(published_at((0..=2500).step_by(10)), [0, 1010, 2020, 2550]);
    }
}
