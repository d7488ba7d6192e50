//! A client that keeps connecting, to see whether an address stays up.

use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(50);
/// Shorter than the second after which TCP would try again and hide a lost packet. The hosts' kernel answers within
/// the call itself, so load does not make an attempt late.
const TIMEOUT: Duration = Duration::from_millis(500);

pub struct Probe {
    running: Sender<()>,
    client: JoinHandle<Outage>,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Outage {
    pub answered: u32,
    pub failed: u32,
    /// The longest run of failures.
    pub longest: Duration,
}

impl Probe {
    pub(super) fn start(network: PathBuf, address: SocketAddr) -> Self {
        let (running, stopped) = channel();
        let client = std::thread::spawn(move || {
            super::enter(&network);
            let (mut outage, mut down_since) = (Outage::default(), None);
            loop {
                let start = Instant::now();
                if TcpStream::connect_timeout(&address, TIMEOUT).is_ok() {
                    outage.answered += 1;
                    down_since = None;
                } else {
                    outage.failed += 1;
                    outage.longest = outage.longest.max(down_since.get_or_insert(start).elapsed());
                }
                if stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Disconnected) {
                    return outage;
                }
            }
        });
        Self { running, client }
    }

    pub fn stop(self) -> Outage {
        drop(self.running);
        self.client.join().unwrap()
    }
}
