//! When the next request to an account may go.

use std::time::{Duration, Instant};

use crate::fleet::cloud::Cloud;

/// A request that would queue for longer is turned away.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

pub struct Pace {
    next: Instant,
    gap: Duration,
    quota: Option<Quota>,
}

struct Quota {
    /// Requests that are left above the nodes' reserve.
    spare: u32,
    /// The time in which one request comes back.
    refill: Duration,
}

impl Pace {
    pub fn new(cloud: Cloud, now: Instant) -> Self {
        // IBM Cloud is said to take 50 calls a second, and the nodes need some.
        Self { next: now, gap: Duration::from_millis(if cloud == Cloud::Ibm { 25 } else { 5 }), quota: None }
    }

    /// How long to wait before sending; or, as an error, before asking again.
    pub fn turn(&mut self, now: Instant) -> Result<Duration, Duration> {
        let wait = self.next.saturating_duration_since(now);
        if wait > LONGEST_WAIT {
            return Err(wait);
        }
        let gap = match &mut self.quota {
            // At half the rate of the refill, the reserve grows back.
            Some(Quota { spare: 0, refill }) => *refill * 2,
            Some(Quota { spare, .. }) => {
                *spare -= 1;
                self.gap
            }
            None => self.gap,
        };
        self.next = now + wait + gap;
        Ok(wait)
    }

    /// Takes note of an hourly limit. A sixth of it is left to the nodes that move addresses.
    pub fn observe(&mut self, limit: u32, left: u32) {
        let refill = Duration::from_secs(3600) / limit.max(60);
        self.quota = Some(Quota { spare: left.saturating_sub(limit / 6), refill });
    }

    pub fn hold(&mut self, until: Instant) {
        self.next = self.next.max(until);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_coordinator_that_never_rests_leaves_the_nodes_their_reserve() {
        let start = Instant::now();
        let (mut pace, mut now, mut sent) = (Pace::new(Cloud::Hetzner, start), start, 0);
        while now < start + Duration::from_secs(7200) {
            now += pace.turn(now).unwrap();
            sent += 1;
            let left = 3600 + (now - start).as_secs() as u32 - sent;
            assert!(left >= 598, "{left} left after {sent}");
            pace.observe(3600, left);
        }
        assert!(sent > 10_000, "only {sent} were sent");
    }

    #[test]
    fn a_long_wait_is_left_to_the_caller() {
        let now = Instant::now();
        let mut pace = Pace::new(Cloud::Cloudscale, now);
        pace.hold(now + Duration::from_secs(60));
        assert_eq!(pace.turn(now), Err(Duration::from_secs(60)));
        assert_eq!(pace.turn(now + Duration::from_secs(55)), Ok(Duration::from_secs(5)));
    }
}
