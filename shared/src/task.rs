//! What an operator can ask a node to do once.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::desired::Command;
use crate::names::Unit;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
