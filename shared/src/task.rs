//! What an operator can ask a node to do once.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::desired::Command;
use crate::names::Unit;

pub const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
pub const MAX_LINES: u32 = 10_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    Exec { command: Command, timeout: Duration },
    Logs { unit: Option<Unit>, lines: u32 },
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskResult {
    /// `None`: see `failure`.
    pub exit_code: Option<i32>,
    /// Why it did not start, or did not exit by itself.
    pub failure: Option<String>,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub truncated: bool,
}

impl Task {
    pub fn timeout(&self) -> Duration {
        match self {
            Self::Exec { timeout, .. } => MAX_TIMEOUT.min(*timeout),
            Self::Logs { .. } => Duration::from_secs(30),
        }
    }

    /// The bytes that are kept of each of its outputs: the first of a command, and the last of a journal.
    pub fn most_output(&self) -> usize {
        match self {
            Self::Exec { .. } => 64 << 10,
            Self::Logs { .. } => 1 << 20,
        }
    }
}

impl TaskResult {
    pub fn failed(why: String) -> Self {
        Self { failure: Some(why), ..Self::default() }
    }
}
