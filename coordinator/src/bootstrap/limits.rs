//! How much of the coordinator a stranger can take up, from one address and from all.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::links::rate::{Rate, source};

struct Allowance {
    connections: usize,
    requests: Rate,
}

const EACH: Allowance = Allowance { connections: 8, requests: Rate { interval: Duration::from_secs(1), burst: 20 } };
const ALL: Allowance =
    Allowance { connections: 256, requests: Rate { interval: Duration::from_millis(50), burst: 200 } };

#[derive(Default)]
struct Usage {
    connections: usize,
    /// When all requests will have been given back.
    paid_until: Option<Instant>,
}

impl Usage {
    /// `None` if one more request is too many.
    fn after_request(&self, allowance: &Allowance, now: Instant) -> Option<Instant> {
        let (until, wait) = allowance.requests.after(self.paid_until, 1, now);
        wait.is_zero().then_some(until)
    }
}

#[derive(Default)]
pub struct Limits {
    all: Usage,
    /// Only sources with a connection or a debt, so the limits on all bound it.
    each: HashMap<IpAddr, Usage>,
}

impl Limits {
    /// Whether a connection may stay. If so, [`Self::close`] must follow.
    pub fn open(&mut self, ip: IpAddr) -> bool {
        let own = self.each.get(&source(ip)).map_or(0, |usage| usage.connections);
        let has_room = own < EACH.connections && self.all.connections < ALL.connections;
        if has_room {
            self.each.entry(source(ip)).or_default().connections += 1;
            self.all.connections += 1;
        }
        has_room
    }

    /// Whether an open connection's request is answered. One that is not costs the others nothing.
    pub fn request(&mut self, ip: IpAddr, now: Instant) -> bool {
        let own = self.each.entry(source(ip)).or_default();
        let granted = own.after_request(&EACH, now).zip(self.all.after_request(&ALL, now));
        granted.map(|(each, all)| (own.paid_until, self.all.paid_until) = (Some(each), Some(all))).is_some()
    }

    pub fn close(&mut self, ip: IpAddr, now: Instant) {
        self.each.entry(source(ip)).and_modify(|usage| usage.connections -= 1);
        self.all.connections -= 1;
        self.each.retain(|_, usage| usage.connections > 0 || usage.paid_until > Some(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answered(limits: &mut Limits, ips: impl Iterator<Item = IpAddr>, now: Instant) -> usize {
        let ask = |ip: &IpAddr| limits.open(*ip) && (limits.request(*ip, now), limits.close(*ip, now)).0;
        ips.filter(ask).count()
    }

    #[test]
    fn one_network_cannot_use_up_what_is_there_for_all_and_is_forgotten_in_time() {
        let (mut limits, start) = (Limits::default(), Instant::now());
        let one = || (1..1000).map(|host| IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, host]));
        let many = || (1..1000).map(|host| IpAddr::from(std::net::Ipv4Addr::from_bits(host).to_ipv6_mapped()));
        assert_eq!((answered(&mut limits, one(), start), answered(&mut limits, many(), start)), (20, 180));
        assert_eq!(answered(&mut limits, one(), start + Duration::from_secs(3)), 3);
        assert_eq!(limits.each.len(), 1);
        assert_eq!(one().filter(|ip| limits.open(*ip)).count(), 8);
        assert_eq!(many().filter(|ip| limits.open(*ip)).count(), 248);
    }
}
