//! Streams over one byte stream, as QUIC has them. Like the ALPN, this never changes.
//!
//! Only the client opens streams, numbered from 1. A frame is a kind (1 byte), a stream and a number (4 bytes each,
//! big-endian), and for two kinds a body of that many bytes:
//!
//! | Kind | Says |
//! |---|---|
//! | 1 open | The next stream begins. Each side may send 16 KiB on it |
//! | 2 data | Its bytes, as the body |
//! | 3 credit | The peer may send this many more |
//! | 4 finish, 5 stop | This side will write, or read, no more |
//! | 6 ping | From the client every [`KEEP_ALIVE`]. The server answers with one, and sends some during a long upload |
//! | 7 close | The end, with the reason as the body |
//!
//! Credit bounds what is unread, so the connection is always read, and no stream waits for another's reader.

#[cfg(any(test, fuzzing))]
pub mod properties;
mod state;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, sleep, timeout};

use self::state::State;
use super::{Ending, IDLE_TIMEOUT, KEEP_ALIVE, Outlet, Pending, Reader, Writer};

/// How long a close may take to reach the peer.
const FAREWELL: Duration = Duration::from_secs(2);

/// It is closed when its last clone and stream are dropped.
#[derive(Clone)]
pub struct Mux(Arc<Owner>);

struct Owner(Arc<Mutex<State>>);

impl Drop for Owner {
    fn drop(&mut self) {
        lock(&self.0).close(b"");
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Mux {
    /// `window`: how much may be unread on each stream.
    pub fn client(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, window: u32) -> Self {
        Self::start(io, State::new(true, window))
    }

    pub fn server(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, window: u32) -> Self {
        Self::start(io, State::new(false, window))
    }

    fn start(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, state: State) -> Self {
        let state = Arc::new(Mutex::new(state));
        tokio::spawn(drive(Box::new(io), state.clone()));
        Self(Arc::new(Owner(state)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.0)
    }

    /// Ready once `look` finds something, or the connection has ended.
    fn poll<T>(&self, context: &Context, look: impl FnOnce(&mut State) -> Option<T>) -> Poll<Result<T, Ending>> {
        let mut state = self.state();
        let found = look(&mut state).map(Ok).or_else(|| state.ending.clone().map(Err));
        if found.is_none() {
            state.wait(context.waker());
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }

    fn halves(&self, id: u32) -> (Writer, Reader) {
        (
            Box::new(Sending { mux: self.clone(), id, is_preferred: false }),
            Box::new(Receiving { mux: self.clone(), id }),
        )
    }

    pub async fn open(&self) -> Result<(Writer, Reader), Ending> {
        Ok(self.halves(poll_fn(|context| self.poll(context, State::open)).await?))
    }

    pub async fn accept(&self) -> Result<(Writer, Reader), Ending> {
        Ok(self.halves(poll_fn(|context| self.poll(context, State::accept)).await?))
    }

    pub fn close(&self, reason: impl AsRef<[u8]>) {
        self.state().close(reason.as_ref());
    }

    pub fn ending(&self) -> Option<Ending> {
        self.state().ending.clone()
    }

    pub async fn closed(&self) -> Ending {
        let Err(ending) = poll_fn(|context| self.poll::<std::convert::Infallible>(context, |_| None)).await;
        ending
    }

    /// Until it has ended, and the peer has taken the reason of a close or has had its time.
    pub async fn parted(&self) {
        poll_fn(|context| {
            let mut state = self.state();
            state.wait(context.waker());
            if state.has_parted { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }

    /// Bytes from the peer so far.
    pub fn heard(&self) -> u64 {
        self.state().heard
    }
}

async fn drive(mut io: impl AsyncRead + AsyncWrite + Unpin, state: Arc<Mutex<State>>) {
    let (mut timer, mut heard_at, mut spoke_at) = (pin!(sleep(KEEP_ALIVE)), Instant::now(), Instant::now());
    poll_fn(|context| {
        let mut space = [MaybeUninit::uninit(); 16 << 10];
        while lock(&state).ending.is_none() {
            let mut buffer = ReadBuf::uninit(&mut space);
            match Pin::new(&mut io).poll_read(context, &mut buffer) {
                Poll::Pending => break,
                Poll::Ready(Err(error)) => lock(&state).end(error.into()),
                Poll::Ready(Ok(())) if buffer.filled().is_empty() => lock(&state).end(Ending::Reset),
                Poll::Ready(Ok(())) => {
                    heard_at = Instant::now();
                    lock(&state).take_in(buffer.filled());
                }
            }
        }
        let mut state = lock(&state);
        state.driver = None;
        // The client's own pings wait behind its data.
        if !state.is_client && heard_at >= spoke_at + KEEP_ALIVE / 2 {
            state.ping();
        }
        while state.ending.is_none() && timer.as_mut().poll(context).is_ready() {
            let (now, mut next) = (Instant::now(), heard_at + IDLE_TIMEOUT);
            if next <= now {
                state.end(Ending::Silent);
            } else if state.is_client {
                state.ping();
                next = next.min(now + KEEP_ALIVE);
            }
            timer.as_mut().reset(next);
        }
        if state.ending.is_some() {
            return Poll::Ready(());
        }
        // Reading finds a broken connection too, and first what the peer said about it.
        while !state.unsent.is_empty()
            && let Poll::Ready(Ok(count @ 1..)) = Pin::new(&mut io).poll_write(context, &state.unsent)
        {
            state.sent(count);
            spoke_at = Instant::now();
        }
        let _ = Pin::new(&mut io).poll_flush(context);
        state.driver = Some(context.waker().clone());
        Poll::Pending
    })
    .await;

    let (ending, unsent) = {
        let mut state = lock(&state);
        (state.ending.clone(), std::mem::take(&mut state.unsent))
    };
    if ending == Some(Ending::ClosedHere) {
        let farewell = async {
            io.write_all(&unsent).await?;
            io.shutdown().await?;
            // Closing with bytes unread would reset the connection, and could lose the reason.
            tokio::io::copy(&mut io, &mut tokio::io::sink()).await
        };
        let _ = Box::pin(timeout(FAREWELL, farewell)).await;
    }
    lock(&state).part();
}

struct Receiving {
    mux: Mux,
    id: u32,
}

impl AsyncRead for Receiving {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let into = buffer.initialize_unfilled_to(buffer.remaining().min(32 << 10));
        let count = ready!(self.mux.poll(context, |state| state.read(self.id, into))).map_err(io::Error::other)?;
        buffer.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        self.mux.state().stop(self.id);
    }
}

struct Sending {
    mux: Mux,
    id: u32,
    is_preferred: bool,
}

impl AsyncWrite for Sending {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(self.mux.poll(context, |state| state.write(self.id, bytes, self.is_preferred)));
        Poll::Ready(written.map_err(io::Error::other)?.map_err(io::Error::other))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.mux.state().finish(self.id);
        Poll::Ready(Ok(()))
    }
}

impl Outlet for Sending {
    fn prefer(&mut self) {
        self.is_preferred = true;
    }

    fn delivered(&mut self) -> Pending<'_, ()> {
        Box::pin(poll_fn(|context| self.mux.poll(context, |state| state.is_delivered(self.id).then_some(())).map(drop)))
    }

    /// A stream keeps nothing unsent of its own.
    fn abandon(&mut self) {}
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.mux.state().finish(self.id);
    }
}
