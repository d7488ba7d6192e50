//! A revision's way through the fleet, wave by wave.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use muster_shared::names::{Arch, Hostname, Name, NodeId};
use serde::{Deserialize, Serialize};

use super::WaveLog;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    pub state: RolloutState,
    pub at_once: bool,
    pub ended_at: Option<Timestamp>,
    /// Why it was stopped.
    pub message: Option<String>,
    /// It ended with no node able to try it, and none has since. New nodes do not start on it.
    pub untried: bool,
    pub waves_begun: u32,
    pub recent_waves: WaveLog,
    /// How many waves have proved something: by pool if it has its own waves, and under "" for the others.
    pub steps: BTreeMap<String, usize>,
    /// How many nodes of each pool have passed their wave.
    pub passed: BTreeMap<Name, usize>,
    pub proved: BTreeSet<Class>,
    /// The nodes on which it failed, and why.
    pub setbacks: BTreeMap<NodeId, String>,
    /// The nodes on which taking it back failed too, and why.
    pub unrecovered: BTreeMap<Hostname, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutState {
    Running,
    Paused,
    /// Every node that could take it has. The others catch up, in waves too, when they can.
    Done,
    Halted,
    Aborted,
    Superseded,
}

impl RolloutState {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }

    pub fn was_stopped(self) -> bool {
        matches!(self, Self::Halted | Self::Aborted)
    }
}

impl std::fmt::Display for RolloutState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl Rollout {
    pub fn went_out_whole(&self) -> bool {
        self.state == RolloutState::Done && !self.untried
    }

    /// Nodes that catch up later were not in front of the person who asked for haste.
    pub fn is_hurried(&self) -> bool {
        self.at_once && self.state.is_open()
    }

    pub fn new(state: RolloutState, at_once: bool) -> Self {
        Self {
            state,
            at_once,
            ended_at: None,
            message: None,
            untried: false,
            waves_begun: 0,
            recent_waves: WaveLog::default(),
            steps: BTreeMap::new(),
            passed: BTreeMap::new(),
            proved: BTreeSet::new(),
            setbacks: BTreeMap::new(),
            unrecovered: BTreeMap::new(),
        }
    }
}

/// Nodes that are alike enough for one to prove a change for the others.
pub type Class = (Name, Arch);

/// The nodes that are between two revisions.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Transit {
    /// There is one wave at most, whatever it belongs to.
    pub wave: Option<Wave>,
    /// The next wave, while its nodes are drained. None of them has moved yet.
    pub boarding: Option<Wave>,
    /// Nodes that are left on a revision which was superseded before their soak was over, or stopped. They go first.
    pub unproved: BTreeMap<NodeId, Traveller>,
    /// Nodes of the open rollout's earlier waves, which are watched until it ends.
    pub passed: BTreeMap<NodeId, Traveller>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Wave {
    /// The rollout that it belongs to.
    pub revision: u64,
    /// It undoes a change. Nothing is blamed on it, and it does not soak.
    pub back: bool,
    pub members: BTreeMap<NodeId, Traveller>,
}

/// A node in a wave.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Traveller {
    /// The problems that it had before, by key. The change is not blamed for them.
    pub excused: BTreeSet<String>,
    /// Those of them that hide nothing about the change, so that the node can still prove it.
    pub unrelated: BTreeSet<String>,
    pub soak: Duration,
    /// How long it may be out of touch.
    pub patience: Duration,
    pub timeout: Duration,
    /// The change stops a service, and traffic goes to the node.
    pub drains: bool,
}
