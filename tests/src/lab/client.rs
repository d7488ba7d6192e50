//! A client that keeps sending HTTP requests, each on a new connection.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::wait::wait_for;

#[derive(Clone, Copy)]
pub struct Pace {
    pub pause: Duration,
    pub connect_timeout: Duration,
    pub answer_timeout: Duration,
}

impl Pace {
    /// For counting failures. A slow answer is none, but a lost packet is: TCP would send it again after a second.
    pub const PATIENT: Self = Self {
        pause: Duration::from_millis(20),
        connect_timeout: Duration::from_millis(500),
        answer_timeout: Duration::from_secs(5),
    };
}

#[derive(Debug, Default, Clone)]
pub struct Tally {
    /// How often each body came.
    pub answers: BTreeMap<String, u32>,
    pub failures: Vec<String>,
    /// Between two answers.
    pub longest_gap: Duration,
    /// The answers since the last failure.
    streak: u32,
}

/// It stops when it is dropped.
pub struct Client(Arc<Mutex<Tally>>);

impl Client {
    pub(super) fn start(network: PathBuf, address: SocketAddr, pace: Pace) -> Self {
        let tally = Arc::new(Mutex::new(Tally::default()));
        let shared = Arc::downgrade(&tally);
        std::thread::spawn(move || {
            super::enter(&network);
            let mut answered_at = None;
            loop {
                let result = get(address, pace);
                let Some(tally) = shared.upgrade() else { return };
                let mut tally = tally.lock().unwrap();
                match result {
                    Ok(body) => {
                        let gap = answered_at.replace(Instant::now()).map_or(Duration::ZERO, |last| last.elapsed());
                        (tally.longest_gap, tally.streak) = (tally.longest_gap.max(gap), tally.streak + 1);
                        *tally.answers.entry(body).or_default() += 1;
                    }
                    Err(error) => {
                        tally.streak = 0;
                        let now = humantime::format_rfc3339_millis(std::time::SystemTime::now());
                        tally.failures.push(format!("{now} {error}"));
                    }
                }
                drop(tally);
                std::thread::sleep(pace.pause);
            }
        });
        Self(tally)
    }

    /// Waits for ten more answers in a row, and gives all that has happened since the last call.
    #[track_caller]
    pub fn take(&self) -> Tally {
        self.0.lock().unwrap().streak = 0;
        wait_for("ten answers in a row", || self.0.lock().unwrap().streak >= 10);
        std::mem::take(&mut self.0.lock().unwrap())
    }

    /// [`Self::take`], expecting no failure. Gives the different bodies.
    #[track_caller]
    pub fn unharmed(&self) -> Vec<String> {
        let tally = self.take();
        assert!(tally.failures.is_empty(), "requests failed: {tally:?}");
        tally.answers.into_keys().collect()
    }

    /// The same after this many planned handovers. Each may break the one connection that is open at that moment.
    #[track_caller]
    pub fn handed_over(&self, times: usize) -> Vec<String> {
        let tally = self.take();
        assert!(tally.failures.len() <= times, "requests failed: {tally:?}");
        tally.answers.into_keys().collect()
    }
}

fn get(address: SocketAddr, pace: Pace) -> io::Result<String> {
    let mut stream = TcpStream::connect_timeout(&address, pace.connect_timeout)?;
    stream.set_read_timeout(Some(pace.answer_timeout))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    match answer.split_once("\r\n\r\n") {
        Some((head, body)) if head.contains(" 200 ") && !body.is_empty() => Ok(body.trim().to_owned()),
        _ => Err(io::Error::other(format!("the answer was {answer:?}"))),
    }
}
