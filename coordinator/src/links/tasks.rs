//! Hands tasks to connected nodes, and brings their results back. No task is ever sent twice.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use muster_shared::task::{Task, TaskResult};
use muster_shared::wire::Message;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::lock;

/// How long after its own timeout a task's answer is waited for.
const GRACE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Tasks {
    /// By session, so that a node can answer only what it was asked.
    lines: Mutex<HashMap<u64, Line>>,
    last_number: AtomicU64,
}

struct Line {
    outbox: mpsc::Sender<Box<Message>>,
    awaited: HashMap<u64, oneshot::Sender<TaskResult>>,
}

impl Tasks {
    pub(super) fn open(&self, session: u64, outbox: mpsc::Sender<Box<Message>>) {
        self.lines().insert(session, Line { outbox, awaited: HashMap::new() });
    }

    pub(super) fn close(&self, session: u64) {
        self.lines().remove(&session);
    }

    pub(super) fn answer(&self, session: u64, number: u64, result: TaskResult) {
        let _ =
            self.lines().get_mut(&session).and_then(|line| line.awaited.remove(&number)).map(|done| done.send(result));
    }

    /// `None` if the session is over, and nothing was sent. The result is the node's, and untrusted.
    pub async fn run(&self, session: u64, task: Task) -> Option<TaskResult> {
        let (number, (done, answer)) = (self.last_number.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        let outbox = self.lines().get_mut(&session).map(|line| {
            line.awaited.retain(|_, done| !done.is_closed());
            line.awaited.insert(number, done);
            line.outbox.clone()
        })?;
        let patience = task.timeout() + GRACE;
        let exchange = async {
            outbox.send(Message::Task((number, task)).into()).await.ok()?;
            Some(answer.await.map_err(|_| "its link was lost before it answered"))
        };
        let answer = timeout(patience, exchange).await.unwrap_or(Some(Err("it did not answer in time")))?;
        Some(answer.unwrap_or_else(|why| TaskResult::failed(format!("{why}; the command may have run"))))
    }

    fn lines(&self) -> MutexGuard<'_, HashMap<u64, Line>> {
        lock(&self.lines)
    }
}
