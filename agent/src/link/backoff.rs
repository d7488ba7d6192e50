//! Pauses between attempts.

use std::time::Duration;

use muster_shared::identity::random;

/// Doubles up to a cap. Each pause is cut by up to half at random, so that a fleet does not come back in step.
#[derive(Debug, Clone)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    failures: u32,
}

impl Backoff {
    pub fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap, failures: 0 }
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    pub fn pause(&mut self) -> Duration {
        let full = (self.first * (1 << self.failures)).min(self.cap);
        self.failures = (self.failures + 1).min(20);
        full - up_to(full / 2)
    }
}

/// At random, and evenly spread.
pub fn up_to(longest: Duration) -> Duration {
    longest * u32::from(random().map_or(0, u16::from_le_bytes)) / (1 << 16)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn pauses_begin_short_stay_under_the_cap_and_differ() {
        let (first, cap) = (Duration::from_millis(100), Duration::from_secs(15));
        let mut backoff = Backoff::new(first, cap);
        let pauses: Vec<_> = (0..100).map(|_| backoff.pause()).collect();
        assert!(pauses[0] <= first);
        assert!(pauses[10..].iter().all(|pause| (cap / 2..=cap).contains(pause)));
        assert!(pauses[10..].iter().collect::<BTreeSet<_>>().len() > 45);
        backoff.reset();
        assert!(backoff.pause() <= first);
    }
}
