//! Why a step cannot be taken yet.

use std::fmt;
use std::time::Duration;

use muster_shared::names::{Hostname, Name};
use muster_shared::text;

#[derive(Debug, Clone, PartialEq)]
pub enum Wait {
    Node {
        node: Hostname,
        activity: String,
    },
    Soak {
        wave: u32,
        left: Duration,
    },
    Unknown {
        node: Hostname,
    },
    Frozen,
    Restored,
    Paused,
    Window {
        pool: Name,
        windows: String,
    },
    NoBackup {
        node: Hostname,
        vip: String,
    },
    Peer {
        node: Hostname,
        peer: Hostname,
    },
    /// A peer has just left, and may be handing this VIP over.
    Handover {
        vip: String,
    },
    /// A node failed when it caught up, and none of this pool has proved the revision.
    Unproved {
        pool: Name,
    },
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node { node, activity } => write!(f, "{node}: {activity}"),
            Self::Soak { wave, left } => {
                write!(f, "wave {wave} soaks for {} more", text::roughly(*left + Duration::from_millis(999)))
            }
            Self::Unknown { node } => write!(f, "{node} has not been heard from since the coordinator started"),
            Self::Frozen => write!(f, "the fleet is frozen; `muster thaw` lets it go on"),
            Self::Restored => write!(f, "the records are from a backup; `muster apply` lets it go on"),
            Self::Paused => write!(f, "the rollout is paused; `muster rollout resume` lets it go on"),
            Self::Window { pool, windows } => write!(f, "pool {pool} is outside its maintenance windows ({windows})"),
            Self::NoBackup { node, vip } => write!(f, "{node} holds VIP {vip}, and no backup is healthy and online"),
            Self::Peer { node, peer } => write!(f, "{node} waits for its VRRP peer {peer}"),
            Self::Handover { vip } => write!(f, "a peer of VIP {vip} has just left"),
            Self::Unproved { pool } => {
                write!(
                    f,
                    "the revision has failed once, and is unproved in pool {pool}; `muster rollout resume` tries again"
                )
            }
        }
    }
}
