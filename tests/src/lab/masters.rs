//! Watches which hosts have an address.

use std::fs::File;
use std::net::{IpAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns};

use super::Host;

const INTERVAL: Duration = Duration::from_millis(5);
/// A booting host can bind any IPv4 address, this one too, until its loopback is up.
const NOBODYS: &str = "10.77.0.254:0";

#[derive(Debug, Default)]
pub struct Reign {
    /// The hosts that have been its only holder, in order.
    pub holders: Vec<usize>,
    /// The longest that two hosts had it, both with their cables in.
    pub overlap: Duration,
}

/// It stops when it is dropped.
pub struct Masters(Arc<Mutex<Reign>>);

impl Masters {
    pub(super) fn start(hosts: Vec<Host>, address: IpAddr) -> Self {
        let reign = Arc::new(Mutex::new(Reign::default()));
        let shared = Arc::downgrade(&reign);
        let holds = move |host: &Host| {
            let is_inside = File::open(host.network()).is_ok_and(|net| setns(net, CloneFlags::CLONE_NEWNET).is_ok());
            is_inside && !host.is_cut() && UdpSocket::bind(NOBODYS).is_err() && UdpSocket::bind((address, 0)).is_ok()
        };
        std::thread::spawn(move || {
            let mut shared_since = None;
            while let Some(reign) = shared.upgrade() {
                let began = Instant::now();
                let holders: Vec<_> = (1..=hosts.len()).filter(|number| holds(&hosts[number - 1])).collect();
                let mut reign = reign.lock().unwrap();
                shared_since = (holders.len() > 1).then(|| shared_since.unwrap_or_else(Instant::now));
                reign.overlap = reign.overlap.max(shared_since.map_or(Duration::ZERO, |since| began - since));
                if holders.len() == 1 && reign.holders.last() != holders.first() {
                    reign.holders.extend(holders);
                }
                drop(reign);
                std::thread::sleep(INTERVAL);
            }
        });
        Self(reign)
    }

    /// All that has happened since the last call, up to a moment at which one host has it.
    #[track_caller]
    pub fn take(&self) -> Reign {
        let mut reign = std::mem::take(&mut *self.0.lock().unwrap());
        let now = crate::wait_for_some("one holder", || self.0.lock().unwrap().holders.last().copied());
        reign.holders.push(now);
        reign.holders.dedup();
        reign
    }

    /// [`Reign::holders`], expecting no second master beyond the moment of a handover.
    #[track_caller]
    pub fn holders(&self) -> Vec<usize> {
        let reign = self.take();
        // The shortest that two masters last by mistake: until the next advert.
        assert!(reign.overlap < Duration::from_millis(100), "there were two masters: {reign:?}");
        reign.holders
    }
}
