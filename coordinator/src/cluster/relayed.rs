//! The leader's end of an agent's link that another coordinator has.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::Result;
use muster_shared::transport::{Ending, Outlet, Pending, Reader, Writer};
use quinn::{Connection, RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{Sleep, sleep};

use super::Desk;
use super::protocol::{self, Answer};
use crate::links::{Caller, Line};

/// Streams of one line that wait to be accepted.
pub const QUEUE: usize = 16;
/// That a coordinator is lost says nothing of its nodes. They have this long to turn up elsewhere before they count
/// as offline.
const LINGER: Duration = Duration::from_secs(20);

struct Relayed {
    caller: Caller,
    coordinator: Arc<str>,
    streams: Mutex<mpsc::Receiver<(Writer, Reader)>>,
    ending: watch::Sender<Option<Ending>>,
    /// Dropping it closes the line too.
    closing: mpsc::Sender<String>,
}

fn end(ending: &watch::Sender<Option<Ending>>, how: Ending) {
    ending.send_modify(|ending| _ = ending.get_or_insert(how));
}

/// Hands a line to the term, and returns when it has ended.
pub async fn carry(
    desk: Desk,
    (caller, coordinator): (Caller, Arc<str>),
    streams: mpsc::Receiver<(Writer, Reader)>,
    link: &Connection,
    (mut send, mut receive): (SendStream, RecvStream),
) -> Result<()> {
    protocol::write(&mut send, &Answer::Granted).await?;
    let (ending, (closing, mut closed)) = (watch::Sender::default(), mpsc::channel(1));
    let lost = Ending::Failed(format!("its coordinator {coordinator} was lost"));
    let _ = desk.lines.send(Arc::new(Relayed {
        caller,
        coordinator,
        streams: Mutex::new(streams),
        ending: ending.clone(),
        closing,
    }));
    drop(desk);
    let there = async {
        let how = protocol::read(&mut receive).await;
        if how.is_err() && link.close_reason().is_some() {
            // Shorter than the streams wait, so that a session finds the cause when its stream fails.
            sleep(LINGER - Duration::from_secs(1)).await;
        }
        how.unwrap_or(lost)
    };
    tokio::select! {
        how = there => end(&ending, how),
        reason = closed.recv() => if let Some(reason) = reason {
            protocol::write(&mut send, &reason).await?;
        },
    }
    Ok(())
}

impl Line for Relayed {
    fn caller(&self) -> Caller {
        self.caller.clone()
    }

    fn coordinator(&self) -> Option<Arc<str>> {
        Some(self.coordinator.clone())
    }

    fn accept(&self) -> Pending<'_, Option<(Writer, Reader)>> {
        Box::pin(async {
            tokio::select! {
                streams = async { self.streams.lock().await.recv().await } => streams,
                _ = self.closed() => None,
            }
        })
    }

    fn close(&self, reason: &str) {
        end(&self.ending, Ending::ClosedHere);
        let _ = self.closing.try_send(reason.to_owned());
    }

    fn ending(&self) -> Option<Ending> {
        self.ending.borrow().clone()
    }

    fn closed(&self) -> Pending<'_, Ending> {
        Box::pin(async {
            let _ = self.ending.subscribe().wait_for(Option::is_some).await.map(drop);
            self.ending().unwrap_or(Ending::ClosedHere)
        })
    }
}

pub fn streams(link: &Connection, send: SendStream, receive: RecvStream) -> (Writer, Reader) {
    let send = Lingering { stream: send, link: link.clone(), wait: None };
    (Box::new(send), Box::new(Lingering { stream: receive, link: link.clone(), wait: None }))
}

/// A stream that fails only [`LINGER`] after the link between the coordinators has.
struct Lingering<S> {
    stream: S,
    link: Connection,
    wait: Option<Pin<Box<Sleep>>>,
}

impl<S: Unpin> Lingering<S> {
    fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.wait.is_none() {
            let result = ready!(poll(Pin::new(&mut self.stream), context));
            if result.is_ok() || self.link.close_reason().is_none() {
                return Poll::Ready(result);
            }
        }
        ready!(self.wait.get_or_insert_with(|| Box::pin(sleep(LINGER))).as_mut().poll(context));
        Poll::Ready(Err(io::Error::other("its coordinator was lost")))
    }
}

impl AsyncRead for Lingering<RecvStream> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll(context, |stream, context| AsyncRead::poll_read(stream, context, buffer))
    }
}

impl AsyncWrite for Lingering<SendStream> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().poll(context, |stream, context| AsyncWrite::poll_write(stream, context, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll(context, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll(context, AsyncWrite::poll_shutdown)
    }
}

impl Outlet for Lingering<SendStream> {
    fn prefer(&mut self) {
        self.stream.prefer();
    }

    fn delivered(&mut self) -> Pending<'_, ()> {
        self.stream.delivered()
    }

    fn abandon(&mut self) {
        self.stream.abandon();
    }
}
