//! Brings a cloud's floating IP to this server while it is the master of its VIP. It needs no coordinator.

mod api;
mod clouds;
pub(crate) mod http;
mod schedule;

use std::sync::{Arc, Mutex};

use muster_shared::desired::FloatingSpec;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use self::clouds::Standing;
use self::schedule::Schedule;
use crate::host::lock;
use crate::news::publish;

/// One for each address. It begins as a backup, and stops when it is dropped.
pub struct Mover {
    spec: FloatingSpec,
    is_master: watch::Sender<bool>,
    meetings: Arc<Notify>,
    problem: Arc<Mutex<Option<String>>>,
    task: JoinHandle<()>,
}

impl Drop for Mover {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Mover {
    /// `news` is notified when [`Self::problem`] changes.
    pub fn start(spec: FloatingSpec, news: Arc<Notify>) -> Self {
        let (is_master, role) = watch::channel(false);
        let (meetings, problem) = (Arc::<Notify>::default(), Arc::<Mutex<_>>::default());
        let task = tokio::spawn(run(spec.clone(), role, meetings.clone(), problem.clone(), news));
        Self { spec, is_master, meetings, problem, task }
    }

    pub fn spec(&self) -> &FloatingSpec {
        &self.spec
    }

    pub fn set_master(&self, is_master: bool) {
        publish(&self.is_master, is_master);
    }

    /// The other master may have taken the address.
    pub fn masters_met(&self) {
        self.meetings.notify_one();
    }

    pub fn problem(&self) -> Option<String> {
        lock(&self.problem).clone()
    }
}

async fn run(
    spec: FloatingSpec,
    mut role: watch::Receiver<bool>,
    meetings: Arc<Notify>,
    reported: Arc<Mutex<Option<String>>>,
    news: Arc<Notify>,
) {
    let (mut schedule, mut was_asked) = (Schedule::new(Instant::now()), false);
    loop {
        let (due, is_master) = (schedule.due(), schedule.is_master);
        let round = async {
            tokio::select! {
                biased;
                () = sleep_until(due) => {}
                () = meetings.notified() => return None,
            }
            Some(if is_master {
                clouds::claim(&spec).await
            } else {
                clouds::check(&spec).await.map(|()| Standing::Here)
            })
        };
        tokio::select! {
            // The role comes first, and drops the round wherever it is: a former master sends not one more byte.
            biased;
            changed = role.changed() => match changed {
                Ok(()) => schedule.set_master(*role.borrow_and_update(), Instant::now()),
                Err(_) => return,
            },
            result = Box::pin(round) => match result {
                Some(result) => {
                    match (result.as_ref().ok().filter(|_| is_master), was_asked) {
                        (Some(Standing::Asked), false) => tracing::info!("asked the cloud for {:?}", spec.route),
                        (Some(Standing::Here), true) => tracing::info!("the cloud has moved {:?}", spec.route),
                        _ => {}
                    }
                    was_asked = result.as_ref().map_or(was_asked, |standing| *standing == Standing::Asked);
                    schedule.record(result, Instant::now());
                }
                None => schedule.note_meeting(Instant::now()),
            },
        }
        let problem = schedule.problem();
        if std::mem::replace(&mut *lock(&reported), problem.clone()) != problem {
            problem.iter().for_each(|problem| tracing::warn!("{problem}"));
            news.notify_one();
        }
    }
}
