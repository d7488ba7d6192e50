//! Makes fresh handshakes while a trial wants them.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{mpsc, watch};

use crate::layout::Layout;
use crate::link::channel::Dialer;
use crate::link::confirm_afresh;

/// What a handshake is evidence for. One that is under way when this changes is begun again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Question {
    pub serial: u64,
    pub applied: bool,
    pub interval: Duration,
}

pub async fn run(
    layout: Layout,
    mut asked: watch::Receiver<Option<Question>>,
    answers: mpsc::Sender<Question>,
) -> Result<Infallible> {
    let mut dialer = Dialer::default();
    loop {
        let question = *asked.borrow_and_update();
        dialer.rest();
        let probing = async {
            let Some(question) = question else { return std::future::pending().await };
            // Most changes are applied in a moment, and then one handshake is enough.
            let mut pause = if question.applied { Duration::ZERO } else { question.interval };
            loop {
                tokio::time::sleep(pause).await;
                match Box::pin(confirm_afresh(&layout, &mut dialer)).await {
                    Ok(()) => answers.send(question).await.unwrap_or_default(),
                    Err(error) => tracing::debug!("no fresh handshake: {error:#}"),
                }
                pause = question.interval;
            }
        };
        tokio::select! {
            () = probing => {}
            changed = asked.changed() => changed?,
        }
    }
}
