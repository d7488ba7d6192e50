//! Planned work on a node.

use std::collections::BTreeSet;

use jiff::Timestamp;
use muster_shared::names::Name;
use serde::{Deserialize, Serialize};

use super::Author;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Upkeep {
    pub drain: Option<Drain>,
    pub reboot: Option<Reboot>,
    pub replacement: Option<Replacement>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    pub cause: DrainCause,
    pub since: Timestamp,
    /// The services, each with its VIP, whose check the node passed when this began.
    pub served: BTreeSet<(Name, Name)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DrainCause {
    /// `muster node drain`, which only `undrain` ends.
    Operator,
    Rollout,
    Reboot,
    Leaving,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reboot {
    pub author: Author,
    pub step: RebootStep,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RebootStep {
    Queued,
    Draining,
    /// It has been, or is about to be, told to leave this boot behind. `excused` are the problems that it had before.
    Rebooting {
        boot_id: String,
        excused: BTreeSet<String>,
    },
    /// It stays on record until the next reboot is asked for.
    Failed(String),
}

/// The node does not count towards its pool's size, and leaves once its successor is ready.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    /// Nodes of its pool with a higher serial came after this was asked for.
    pub after_serial: u64,
    /// Somebody named the node, which `protect` allows.
    pub by_name: bool,
}

impl Upkeep {
    pub fn is_none(&self) -> bool {
        self.drain.is_none() && self.replacement.is_none() && self.reboot_step().is_none()
    }

    /// Of a reboot that is not over.
    pub fn reboot_step(&self) -> Option<&RebootStep> {
        self.reboot.as_ref().map(|reboot| &reboot.step).filter(|step| !matches!(step, RebootStep::Failed(_)))
    }

    pub fn is_rebooting(&self) -> bool {
        self.reboot_step().is_some_and(|step| *step != RebootStep::Queued)
    }

    pub fn drain_cause(&self) -> Option<DrainCause> {
        self.drain.as_ref().map(|drain| drain.cause)
    }
}

impl std::fmt::Display for DrainCause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
