//! Allowances that grow back with time.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::lock;

/// A debt beyond this is forgiven, so that whoever stops is soon served again.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// One unit is given back each `interval`, up to `burst`.
#[derive(Clone, Copy)]
pub struct Rate {
    pub interval: Duration,
    pub burst: u32,
}

impl Rate {
    /// When all will have been given back after `units` more, and how long it is until those are allowed.
    pub fn after(self, paid_until: Option<Instant>, units: u32, now: Instant) -> (Instant, Duration) {
        let allowed = now + self.interval * self.burst;
        let until =
            (paid_until.map_or(now, |until| until.max(now)) + self.interval * units).min(allowed + LONGEST_WAIT);
        (until, until.saturating_duration_since(allowed))
    }
}

/// An allowance for each key. It keeps only those that are in debt.
pub struct Accounts<K> {
    rate: Rate,
    paid_until: Mutex<HashMap<K, Instant>>,
}

impl<K: Hash + Eq> Accounts<K> {
    pub fn new(rate: Rate) -> Self {
        Self { rate, paid_until: Mutex::default() }
    }

    /// How long the spender must wait. With no units, that only asks.
    pub fn spend(&self, key: K, units: u32, now: Instant) -> Duration {
        let mut accounts = lock(&self.paid_until);
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, until| *until > now);
            // Room for as many again, so that the next sweep is far off.
            let kept = accounts.len();
            accounts.reserve(kept);
        }
        let (until, wait) = self.rate.after(accounts.get(&key).copied(), units, now);
        accounts.insert(key, until);
        wait
    }
}

/// Who an address counts as. One machine commonly has a whole /64.
pub fn source(ip: IpAddr) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_free_the_rest_waits_and_those_who_have_paid_are_forgotten() {
        let (second, start) = (Duration::from_secs(1), Instant::now());
        let accounts = Accounts::new(Rate { interval: second, burst: 3 });
        assert_eq!([2, 1, 1, 0, 1, 99].map(|units| accounts.spend(0, units, start).as_secs()), [0, 0, 1, 1, 2, 10]);
        assert_eq!(accounts.spend(1, 3, start), Duration::ZERO);
        for key in 20..10_000 {
            assert_eq!(accounts.spend(key, 3, start + second * key), Duration::ZERO);
        }
        assert!(accounts.paid_until.lock().unwrap().capacity() < 50);
    }
}
