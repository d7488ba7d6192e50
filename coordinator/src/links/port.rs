//! The UDP socket under QUIC, made cheap for thousands of links that mostly say nothing.
//!
//! - Waking for a keep-alive costs more than answering it. So while nothing else comes or goes, they are read in batches.
//! - quinn keeps a buffer for each connection, as large as the most that it may send in one call. So it may send several
//!   datagrams at once only while a transfer is under way.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncUdpSocket, UdpPoller};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, Sleep, sleep};

use super::lock;

/// Shorter than the 25 ms that an agent allows for an acknowledgement before it repeats itself.
const NAP: Duration = Duration::from_millis(15);
/// Fewer datagrams than this in the time of a nap are not worth one.
const CROWD: usize = 4;
/// With more than this in a nap, a socket buffer of the kernel's default size is close to losing some.
const FLOOD: usize = 128;
/// How long after a flood there is no nap.
const WARY: Duration = Duration::from_secs(1);
/// How long after the last sign of work the port stays alert.
const ALERT: Duration = Duration::from_millis(100);
const LARGEST_ACKNOWLEDGEMENT: usize = 128;
/// Part of a handshake, or of something long.
const FULL: usize = 1000;
/// So many bytes in a row to one peer are a transfer.
const TRANSFER: usize = 10_000;
/// How long a sender waits when the kernel's buffer is full.
const PAUSE: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Port {
    socket: Arc<UdpSocket>,
    state: UdpSocketState,
    traffic: Mutex<Traffic>,
    waiting: Mutex<Waiting>,
    is_full: AtomicBool,
}

#[derive(Debug)]
enum Waiting {
    Not,
    /// The socket is not watched meanwhile, or each datagram would still wake a thread.
    Napping(Pin<Box<Sleep>>),
    Watching(AsyncFd<Arc<UdpSocket>>),
}

impl Waiting {
    fn nap() -> Self {
        Self::Napping(Box::pin(sleep(NAP)))
    }
}

/// What has passed lately.
#[derive(Debug)]
struct Traffic {
    alert_until: Instant,
    /// Datagrams received, and since when.
    heard: (usize, Instant),
    /// Where the last full datagrams went, and their bytes.
    run: (Option<SocketAddr>, usize),
    transfer_until: Instant,
}

impl Traffic {
    fn new(now: Instant) -> Self {
        Self { alert_until: now, heard: (0, now), run: (None, 0), transfer_until: now }
    }

    fn note_received(&mut self, bytes: usize, now: Instant) {
        self.heard = if now < self.heard.1 + NAP { (self.heard.0 + 1, self.heard.1) } else { (1, now) };
        if self.heard.0 > FLOOD {
            self.stay_alert(now + WARY);
        } else if bytes >= FULL {
            self.stay_alert(now + ALERT);
        }
    }

    fn note_sent(&mut self, to: SocketAddr, bytes: usize, now: Instant) {
        if bytes > LARGEST_ACKNOWLEDGEMENT {
            self.stay_alert(now + ALERT);
        }
        if bytes >= FULL {
            self.run = (Some(to), if self.run.0 == Some(to) { self.run.1.saturating_add(bytes) } else { bytes });
            if self.run.1 >= TRANSFER {
                self.transfer_until = now + ALERT;
            }
        }
    }

    fn stay_alert(&mut self, until: Instant) {
        self.alert_until = self.alert_until.max(until);
    }

    fn allows_nap(&self, now: Instant) -> bool {
        now >= self.alert_until && self.heard.0 >= CROWD && now < self.heard.1 + NAP
    }

    fn has_transfer(&self, now: Instant) -> bool {
        now < self.transfer_until
    }
}

impl Port {
    pub fn new(socket: UdpSocket) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            state: UdpSocketState::new((&socket).into())?,
            socket: Arc::new(socket),
            traffic: Mutex::new(Traffic::new(Instant::now())),
            waiting: Mutex::new(Waiting::Not),
            is_full: AtomicBool::new(false),
        }))
    }

    /// If the kernel has no room to watch the socket, it is looked at after each nap.
    #[allow(deprecated, reason = "its successor is unsafe; this is sound for a socket that owns its descriptor")]
    fn watch(&self) -> Waiting {
        AsyncFd::with_interest(self.socket.clone(), Interest::READABLE)
            .map_or_else(|_| Waiting::nap(), Waiting::Watching)
    }

    /// `None` if nothing has come.
    fn receive(&self, buffers: &mut [IoSliceMut<'_>], metas: &mut [RecvMeta]) -> Option<usize> {
        let count = match self.state.recv((&*self.socket).into(), buffers, metas) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            // An error would end the endpoint, and every link with it.
            Err(error) => {
                tracing::debug!("cannot read the UDP socket: {error}");
                return None;
            }
            Ok(count) => count,
        };
        let (mut traffic, now) = (lock(&self.traffic), Instant::now());
        metas.iter().take(count).for_each(|meta| traffic.note_received(meta.len, now));
        Some(count)
    }
}

impl AsyncUdpSocket for Port {
    fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut waiting = lock(&self.waiting);
        loop {
            match &mut *waiting {
                Waiting::Not => {}
                Waiting::Napping(nap) => {
                    ready!(nap.as_mut().poll(context));
                    *waiting = Waiting::Not;
                }
                Waiting::Watching(watched) => {
                    let mut readable = ready!(watched.poll_read_ready(context))?;
                    match self.receive(buffers, metas) {
                        Some(count) => return Poll::Ready(Ok(count)),
                        None => readable.clear_ready(),
                    }
                    if lock(&self.traffic).allows_nap(Instant::now()) {
                        *waiting = Waiting::nap();
                    }
                    continue;
                }
            }
            if let Some(count) = self.receive(buffers, metas) {
                return Poll::Ready(Ok(count));
            }
            let may_nap = lock(&self.traffic).allows_nap(Instant::now());
            *waiting = if may_nap { Waiting::nap() } else { self.watch() };
        }
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        lock(&self.traffic).note_sent(transmit.destination, transmit.contents.len(), Instant::now());
        // It fails only if it would block. Other errors count as loss.
        self.state.send((&*self.socket).into(), transmit).inspect_err(|_| self.is_full.store(true, Ordering::Relaxed))
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Sender { port: self, pause: None })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        if lock(&self.traffic).has_transfer(Instant::now()) { self.state.max_gso_segments() } else { 1 }
    }

    fn max_receive_segments(&self) -> usize {
        self.state.gro_segments()
    }

    fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }
}

/// Waits for room by the clock. To watch for it would wake a thread for each datagram that leaves.
#[derive(Debug)]
struct Sender {
    port: Arc<Port>,
    pause: Option<Pin<Box<Sleep>>>,
}

impl UdpPoller for Sender {
    fn poll_writable(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.pause.is_some() || self.port.is_full.load(Ordering::Relaxed) {
            ready!(self.pause.get_or_insert_with(|| Box::pin(sleep(PAUSE))).as_mut().poll(context));
            self.pause = None;
            self.port.is_full.store(false, Ordering::Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;

    fn peer(port: u16) -> SocketAddr {
        ([127, 0, 0, 1], port).into()
    }

    #[test]
    fn only_a_crowd_of_keep_alives_waits_and_only_a_transfer_is_sent_in_bulk() {
        let start = Instant::now();
        let mut traffic = Traffic::new(start);
        let mut allows_nap_after = |gap: Duration, from: Instant| {
            (0..100).any(|number| {
                traffic.note_received(30, from + gap * number);
                traffic.allows_nap(from + gap * number)
            })
        };
        let (second, now) = (Duration::from_secs(1), start + Duration::from_secs(10));
        assert!(!allows_nap_after(NAP / 2, start));
        assert!(allows_nap_after(Duration::ZERO, now));
        assert!(!traffic.allows_nap(now + second));

        traffic.note_sent(peer(1), 30, now);
        assert!(traffic.allows_nap(now));
        (0..1000).for_each(|number| traffic.note_sent(peer(number / 2), 1200, now));
        assert!(!traffic.allows_nap(now) && !traffic.has_transfer(now));
        (0..10).for_each(|_| traffic.note_sent(peer(1), 1200, now));
        assert!(traffic.has_transfer(now) && !traffic.has_transfer(now + second));
    }

    #[test]
    fn a_flood_is_read_as_it_comes() {
        let start = Instant::now();
        let mut traffic = Traffic::new(start);
        let mut allows_nap_after = |count: usize, now: Instant| {
            (0..count).for_each(|_| traffic.note_received(30, now));
            traffic.allows_nap(now)
        };
        assert!(allows_nap_after(FLOOD, start));
        assert!(!allows_nap_after(1, start));
        assert!(!allows_nap_after(CROWD, start + WARY / 2));
        assert!(allows_nap_after(CROWD, start + WARY));
    }

    #[tokio::test]
    async fn no_datagram_is_missed_between_naps_and_watches() {
        let port = Port::new(UdpSocket::bind(peer(0)).unwrap()).unwrap();
        let sender = UdpSocket::bind(peer(0)).unwrap();
        let (mut buffer, mut meta) = ([0; 2000], [RecvMeta::default()]);
        let mut receive = |context: &mut Context<'_>| {
            port.poll_recv(context, &mut [IoSliceMut::new(&mut buffer)], &mut meta).map(Result::unwrap)
        };
        for burst in [1, 50, 50, 1, 1, 50, 1] {
            assert!(poll_fn(|context| Poll::Ready(receive(context))).await.is_pending());
            (0..burst).for_each(|_| _ = sender.send_to(b"ping", port.local_addr().unwrap()).unwrap());
            for _ in 0..burst {
                assert_eq!(tokio::time::timeout(Duration::from_secs(60), poll_fn(&mut receive)).await, Ok(1));
            }
        }
    }
}
