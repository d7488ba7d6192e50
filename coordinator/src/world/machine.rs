//! What is known of a machine in a static pool, claimed or not.

use std::time::Duration;

use muster_shared::names::{Arch, Hostname, NodeId};
use serde::{Deserialize, Serialize};

use crate::fleet::Access;
use crate::providers::ssh::HostKeys;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MachineRecord {
    /// Pinned at first contact.
    pub host_keys: HostKeys,
    /// The jump host that the pinned jump key belongs to.
    pub jump: Option<String>,
    /// Its node was removed by name, so it is not claimed again before the next apply.
    pub set_aside: bool,
    pub cleanup: Option<Cleanup>,
}

/// The intent to take Muster off a machine whose node is gone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cleanup {
    pub node: NodeId,
    pub name: Hostname,
    pub access: Access,
    pub arch: Arch,
    pub keep_files: bool,
    /// The apply that asked for it, which waits for it.
    pub revision: Option<u64>,
}

/// The last or present SSH visit to a machine.
#[derive(Debug, Clone, Default)]
pub struct Visit {
    pub underway: bool,
    pub finding: Option<Finding>,
    pub ended_at: Duration,
    /// Visits in a row that found trouble.
    pub failures: u32,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Finding {
    Free {
        arch: Arch,
        hostname: String,
    },
    /// It is ours, and its agent is gone or dead.
    NeedsAgent,
    Trouble(String),
}

impl Visit {
    pub fn trouble(&self) -> Option<&str> {
        match &self.finding {
            Some(Finding::Trouble(why)) => Some(why),
            _ => None,
        }
    }

    /// When the machine may be visited again: after 10 s, doubling with each failure up to about 5 minutes.
    pub fn next_at(&self) -> Duration {
        self.ended_at + Duration::from_secs(10 << self.failures.saturating_sub(1).min(5))
    }
}
