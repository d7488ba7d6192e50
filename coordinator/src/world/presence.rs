//! A connected node: what it has said on this link, and what it has been told.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::desired::Release;
use muster_shared::report::{Received, Sample, Status, Upgrade};
use muster_shared::transport::Transport;

use super::Traffic;

#[derive(Debug, Clone)]
pub struct Presence {
    pub session: u64,
    pub remote: SocketAddr,
    pub transport: Transport,
    /// The other coordinator that relays its link.
    pub coordinator: Option<Arc<str>>,
    pub connected_at: Duration,
    pub attendance: Attendance,
    /// Seconds by which its clock is ahead of the coordinator's.
    pub clock_offset: i64,
    /// When it last connected or was sent a state.
    pub stirred_at: Duration,
    pub vrrp_changed_at: Duration,
    /// The state that it had when it connected.
    pub held: Option<Received>,
    pub expected: Option<Expected>,
    /// It was asked to retry, so its status no longer counts.
    pub retrying: bool,
    pub told_to_reboot: bool,
    /// Why a new state or a retry is being kept from it.
    pub queued: Option<String>,
    pub status: Option<Status>,
    pub upgrade: Upgrade,
    pub sample: Option<Sample>,
}

/// What tells the machine of a session from another one with the same key.
#[derive(Debug, Clone)]
pub struct Attendance {
    /// See [`muster_shared::wire::Greeting::seat`].
    pub seat: Hash,
    /// The one in its welcome.
    pub ticket: u64,
    /// The ticket of the session that it ended, because that missed a roll call.
    pub displaced: Option<u64>,
    /// The number of the last roll call, and when it was sent.
    pub called: Option<(u64, Duration)>,
    /// When the last roll call that it answered was sent.
    pub answered: Option<Duration>,
}

/// The desired state that a node is meant to have.
#[derive(Debug, Clone)]
pub struct Expected {
    pub received: Received,
    pub agent: Option<Release>,
    pub traffic: Arc<Traffic>,
}

impl Presence {
    /// The status, if it is the agent's last word on the state that it is meant to have.
    pub fn verdict(&self) -> Option<&Status> {
        let (status, expected) = (self.status.as_ref()?, self.expected.as_ref()?);
        (status.about == Some(expected.received) && status.busy.is_none() && !self.retrying).then_some(status)
    }

    /// Its verdict, with what the state that it is about says of traffic.
    pub fn settled(&self) -> Option<(&Status, &Traffic)> {
        Some((self.verdict()?, &*self.expected.as_ref()?.traffic))
    }

    pub fn is_paused(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.paused_until.is_some())
    }

    pub fn is_healthy(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.is_healthy())
    }
}
