//! What an operator asks of this node once: a command, its journal, or a reboot.

use std::sync::Arc;
use std::time::Duration;

use muster_shared::desired::Command;
use muster_shared::task::{self, Task, TaskResult};
use muster_shared::text::{clip, one_line};
use muster_shared::wire::Message;
use tokio::sync::{Semaphore, mpsc};

use crate::capture::{self, Keep};
use crate::layout::Layout;

const MOST_AT_ONCE: usize = 8;

pub struct Tasks {
    layout: Layout,
    places: Arc<Semaphore>,
}

impl Tasks {
    pub fn new(layout: &Layout) -> Self {
        Self { layout: layout.clone(), places: Arc::new(Semaphore::new(MOST_AT_ONCE)) }
    }

    /// It outlives its session, because the command may be what interrupts the link.
    pub fn start(&self, number: u64, task: Task, answers: mpsc::Sender<Message>) {
        let (layout, place) = (self.layout.clone(), self.places.clone().try_acquire_owned());
        tokio::spawn(async move {
            let result = match place {
                Ok(_place) => carry_out(task, &layout).await,
                Err(_) => TaskResult::failed(format!("not started: the node is running {MOST_AT_ONCE} tasks already")),
            };
            let _ = answers.send(Message::TaskDone((number, result))).await;
        });
    }

    /// The order is repeated in each session until the coordinator sees another boot ID.
    pub fn reboot(&self, leave: &str, boot_id: &str) {
        if leave.is_empty() || leave != boot_id {
            return tracing::info!("ignoring an order to reboot that was meant for an earlier boot");
        }
        if self.layout.is_confined() {
            return tracing::warn!("ignoring an order to reboot, because this agent runs under --root");
        }
        tracing::warn!("rebooting, as the coordinator asks");
        let layout = self.layout.clone();
        tokio::spawn(async move {
            let reboot = Command { program: "systemctl".into(), arguments: vec!["reboot".into()] };
            let result = capture::run(&reboot, &layout, Duration::from_secs(60), Keep::Last(1000)).await;
            if result.exit_code != Some(0) {
                let why = result.failure.unwrap_or_else(|| one_line(&String::from_utf8_lossy(&result.stderr)));
                tracing::error!("cannot reboot: {why}");
            }
        });
    }
}

async fn carry_out(task: Task, layout: &Layout) -> TaskResult {
    let (limit, most) = (task.timeout(), task.most_output());
    match task {
        Task::Exec { command, .. } => {
            // Only the coordinator can mask a secret in the arguments.
            tracing::info!("running {} for `muster exec`", clip(&one_line(&command.program), 200));
            capture::run(&command, layout, limit, Keep::First(most)).await
        }
        Task::Logs { .. } if layout.is_confined() => {
            TaskResult::failed("its agent runs under --root, and does not read the machine's journal".to_owned())
        }
        Task::Logs { unit, lines } => {
            let mut arguments = ["--no-pager", "--quiet", "--output=short-iso"].map(String::from).to_vec();
            arguments.push(format!("--lines={}", lines.min(task::MAX_LINES)));
            arguments.extend(unit.map(|unit| format!("--unit={unit}")));
            capture::run(&Command { program: "journalctl".into(), arguments }, layout, limit, Keep::Last(most)).await
        }
    }
}
