//! Lets a new revision out to so many nodes at a time.
//!
//! Each node confirms it with a handshake. If a whole fleet did that at once, handshakes and keep-alives would be lost,
//! and nodes would undo a good change. A node that waits here has changed nothing, so no clock runs against it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

const AT_ONCE: u32 = 256;
/// A node that is slow or deaf gives its turn up after this.
const LONGEST_TURN: Duration = Duration::from_secs(2);
/// In a larger fleet turns are shorter, so that the last node is told within this, well inside a wave's timeout.
const LONGEST_ROUND: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(super) enum Queue {
    /// Drains and lists of backends wait behind a revision, so these nodes do not stand behind a whole fleet.
    VipPeers,
    Others,
}

pub(super) struct Turns([Arc<Semaphore>; 2]);

/// Ends when it is dropped, or has lasted too long.
pub(super) struct Turn {
    _end: oneshot::Sender<()>,
}

impl Default for Turns {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Arc::new(Semaphore::new(AT_ONCE as usize))))
    }
}

impl Turns {
    /// In the order of asking. `nodes` is how many are connected.
    ///
    /// A turn comes and goes by itself, because its session may be stuck in a write to a node that does not read.
    pub fn ask(&self, queue: Queue, nodes: usize) -> oneshot::Receiver<Turn> {
        let longest = LONGEST_TURN.min(LONGEST_ROUND * AT_ONCE / u32::try_from(nodes.max(1)).unwrap_or(u32::MAX));
        let (places, (grant, granted)) = (self.0[queue as usize].clone(), oneshot::channel());
        tokio::spawn(async move {
            let (_place, (end, ended)) = (places.acquire().await, oneshot::channel());
            drop(grant.send(Turn { _end: end }));
            let _ = timeout(longest, ended).await;
        });
        granted
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinSet;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// When the last node gets its turn, if each takes this long to answer.
    async fn last_turn(nodes: usize, answer: impl Fn(usize) -> Duration) -> Duration {
        let (turns, began, mut fleet) = (Arc::new(Turns::default()), Instant::now(), JoinSet::new());
        for (turns, answer) in (0..nodes).map(|number| (turns.clone(), answer(number))) {
            fleet.spawn(async move {
                let (_turn, at) = (turns.ask(Queue::Others, nodes).await.unwrap(), began.elapsed());
                sleep(answer).await;
                at
            });
        }
        fleet.join_all().await.into_iter().max().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_fleet_is_told_as_fast_as_it_answers_and_within_a_minute_if_it_never_does() {
        let (quick, never) = (Duration::from_millis(100), Duration::from_secs(3600));
        assert_eq!(last_turn(256, |_| never).await, Duration::ZERO);
        assert_eq!(last_turn(2560, |_| quick).await, quick * 9);
        assert_eq!(last_turn(1660, |number| if number < 100 { never } else { quick }).await, quick * 9);
        assert!(last_turn(20_000, |_| never).await <= LONGEST_ROUND);
    }

    #[tokio::test(start_paused = true)]
    async fn sessions_that_never_take_their_turns_hold_nobody_up_and_a_crowd_holds_up_no_peer_of_a_vip() {
        let (turns, began) = (Turns::default(), Instant::now());
        let _stuck = Vec::from_iter((0..2 * AT_ONCE).map(|_| turns.ask(Queue::Others, 1000)));
        let (last, peer) = (turns.ask(Queue::Others, 1000), turns.ask(Queue::VipPeers, 1000));
        peer.await.unwrap();
        assert_eq!(began.elapsed(), Duration::ZERO);
        last.await.unwrap();
        assert_eq!(began.elapsed(), 2 * LONGEST_TURN);
    }
}
