//! The leader's end of an agent's link that another coordinator has.

use std::sync::Arc;

use anyhow::Result;
use muster_shared::transport::{Ending, Pending, Reader, Writer};
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::{Mutex, mpsc, watch};

use super::Desk;
use super::protocol::{self, Answer};
use crate::links::{Caller, Line};

/// Streams of one line that wait to be accepted.
pub const QUEUE: usize = 16;

struct Relayed {
    caller: Caller,
    coordinator: Arc<str>,
    /// Between the coordinators.
    link: Connection,
    streams: Mutex<mpsc::Receiver<(Writer, Reader)>>,
    ending: watch::Sender<Option<Ending>>,
    /// Dropping it closes the line too.
    closing: mpsc::Sender<String>,
}

fn lost(coordinator: &str) -> Ending {
    Ending::Failed(format!("its coordinator {coordinator} was lost"))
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
    let (lost, link, streams) = (lost(&coordinator), link.clone(), Mutex::new(streams));
    let _ = desk.lines.send(Arc::new(Relayed { caller, coordinator, link, streams, ending: ending.clone(), closing }));
    drop(desk);
    tokio::select! {
        how = protocol::read::<Ending>(&mut receive) => end(&ending, how.unwrap_or(lost)),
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
        end(&self.ending, self.ending().unwrap_or(Ending::ClosedHere));
        let _ = self.closing.try_send(reason.to_owned());
    }

    fn ending(&self) -> Option<Ending> {
        // A stream may fail before `carry` has seen why.
        self.ending.borrow().clone().or_else(|| self.link.close_reason().map(|_| lost(&self.coordinator)))
    }

    fn is_cut_off(&self) -> bool {
        self.ending() == Some(lost(&self.coordinator))
    }

    fn closed(&self) -> Pending<'_, Ending> {
        Box::pin(async {
            let _ = self.ending.subscribe().wait_for(Option::is_some).await.map(drop);
            self.ending().unwrap_or(Ending::ClosedHere)
        })
    }
}
