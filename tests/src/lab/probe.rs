//! A client that keeps connecting, to see whether an address stays up.

use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(50);
/// Shorter than the second after which TCP would try again and hide a lost packet. The hosts' kernel answers within
/// the call itself, so load does not make an attempt late.
const TIMEOUT: Duration = Duration::from_millis(500);

pub struct Probe {
    running: Sender<()>,
    client: JoinHandle<Attempts>,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Attempts {
    pub answered: u32,
    pub failed: u32,
}

impl Probe {
    pub(super) fn start(network: PathBuf, address: SocketAddr) -> Self {
        let (running, stopped) = channel();
        let client = std::thread::spawn(move || {
            super::enter(&network);
            let mut attempts = Attempts::default();
            loop {
                if TcpStream::connect_timeout(&address, TIMEOUT).is_ok() {
                    attempts.answered += 1;
                } else {
                    attempts.failed += 1;
                }
                if stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Disconnected) {
                    return attempts;
                }
            }
        });
        Self { running, client }
    }

    pub fn stop(self) -> Attempts {
        drop(self.running);
        self.client.join().unwrap()
    }
}
