//! Looks for a better connection beside the one that carries the session.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use muster_shared::transport::{self, Condition, HANDSHAKE_TIMEOUT, KEEP_ALIVE, Pulse, Transport};
use muster_shared::wire::Message;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::dialer::{Order, USUAL};
use super::port::new_endpoint;
use super::{Channel, Dialer};
use crate::layout::Layout;
use crate::link::backoff::Backoff;
use crate::membership::Identity;
use crate::record::Record;

/// Between looks for QUIC.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A link over QUIC that breaks down sooner than this is a setback.
const STEADY: Duration = Duration::from_secs(600);

/// Four times as long after each setback, so that a network which breaks QUIC now and then is soon left alone.
fn wait_for_quic(setbacks: u32) -> Duration {
    (FIRST_PAUSE * 4u32.pow(setbacks.min(6))).min(Duration::from_secs(3600))
}

/// Comes as an error, because it ends a session.
#[derive(Debug, thiserror::Error)]
#[error("the session is moving to another link")]
pub struct Moving;

impl Dialer {
    /// Closes `current` once there is a connection to move to, which the next [`Self::dial`] gives: any, if `current`
    /// has stopped working, or QUIC in place of TCP while `is_idle` says that a move would lose nothing.
    pub async fn find_better(&mut self, current: &Channel, layout: &Layout, is_idle: impl Fn() -> bool) -> Moving {
        let (began, (verdict, mut is_sound)) = (Instant::now(), watch::channel(true));
        let feeling = async {
            let mut pulse = Pulse::default();
            loop {
                sleep(Pulse::INTERVAL).await;
                let is_sound = pulse.beat(current.connection.counts()) == Condition::Sound;
                verdict.send_if_modified(|was| std::mem::replace(was, is_sound) != is_sound);
            }
        };
        let seeking = async {
            loop {
                let (was_sound, is_on_quic) = (*is_sound.borrow_and_update(), current.transport() == Transport::Quic);
                let search = async {
                    match (was_sound, is_on_quic) {
                        (false, _) => {
                            let found = Box::pin(self.replace(layout)).await;
                            // Only now is it known that the coordinator was there.
                            self.setbacks += u32::from(is_on_quic && began.elapsed() < STEADY);
                            found
                        }
                        (true, false) => Box::pin(self.return_to_quic(layout, &is_idle)).await,
                        (true, true) => {
                            sleep_until(began + STEADY).await;
                            self.setbacks = 0;
                            std::future::pending().await
                        }
                    }
                };
                tokio::select! {
                    found = search => break found,
                    // It has recovered, or has only now broken down.
                    _ = is_sound.changed() => {}
                }
            }
        };
        self.ready = tokio::select! {
            found = seeking => Some(found),
            never = feeling => never,
        };
        current.close(transport::MOVING.as_bytes());
        Moving
    }

    /// From the same UDP port, because the old connection may yet recover.
    async fn replace(&self, layout: &Layout) -> Channel {
        loop {
            match self.dial_beside(layout, self.order(USUAL)).await {
                Ok(channel) => return channel,
                Err(_) => sleep(FIRST_PAUSE).await,
            }
        }
    }

    async fn return_to_quic(&mut self, layout: &Layout, is_idle: impl Fn() -> bool) -> Channel {
        let first = wait_for_quic(self.setbacks);
        let mut backoff = Backoff::new(first, first.max(LONGEST_PAUSE));
        loop {
            sleep(backoff.pause()).await;
            match self.try_quic(layout).await {
                Ok(channel) if is_idle() => return channel,
                Ok(_) => {}
                Err(error) => tracing::debug!("staying on TCP: {error:#}"),
            }
        }
    }

    /// A handshake shows that full packets pass both ways, and the answers that the flow lasts.
    async fn try_quic(&mut self, layout: &Layout) -> Result<Channel> {
        self.endpoint = Some(new_endpoint()?);
        let channel = self.dial_beside(layout, Order(Transport::Quic, None)).await?;
        for pause in [Duration::ZERO, KEEP_ALIVE] {
            sleep(pause).await;
            let (answer, ..) = timeout(HANDSHAKE_TIMEOUT, channel.open(&Message::Confirm(1))).await??;
            ensure!(matches!(answer, Message::Confirmed(_)), "the coordinator refused");
        }
        Ok(channel)
    }

    /// The identity is read each time, because a session outlasts renewals.
    async fn dial_beside(&self, layout: &Layout, order: Order) -> Result<Channel> {
        let identity = Identity::read(layout)?.context("this node has no identity")?;
        let tls = transport::client_tls(identity.ca, Some((&identity.node_key()?, &identity.certificate)))?;
        self.race(&identity.all_addresses(), tls, order).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_that_keeps_breaking_quic_is_tried_ever_more_seldom() {
        assert_eq!([0, 1, 2, 3, 6, u32::MAX].map(|count| wait_for_quic(count).as_secs()), [2, 8, 32, 128, 3600, 3600]);
    }
}
