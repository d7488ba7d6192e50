//! What became of a rollout's latest waves. It is only shown: no decision reads it.

use jiff::Timestamp;
use muster_shared::names::Hostname;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A rollout's record is written whole with each wave, and may have as many waves as nodes.
const MOST_WAVES: usize = 30;
const MOST_NAMES: usize = 5;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct WaveLog(Vec<WaveRecord>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WaveRecord {
    /// From 1.
    pub number: u32,
    pub state: WaveState,
    /// How many nodes it has.
    pub nodes: usize,
    /// A few of them.
    pub first_nodes: Vec<Hostname>,
    #[schemars(with = "crate::world::Moment")]
    pub began_at: Timestamp,
    #[schemars(with = "Option<crate::world::Moment>")]
    pub ended_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WaveState {
    Underway,
    /// Its nodes have converged, and must stay healthy for a while.
    Soaking,
    Passed,
    /// A failure or an abort sent it back.
    Stopped,
    /// A later revision or a restore came before its verdict.
    Superseded,
}

impl WaveLog {
    pub fn begin(&mut self, number: u32, mut members: Vec<&Hostname>, at: Timestamp) {
        members.sort_unstable_by_key(|name| (name.as_str().len(), *name));
        let first_nodes = members.iter().copied().take(MOST_NAMES).cloned().collect();
        let (state, nodes) = (WaveState::Underway, members.len());
        self.0.push(WaveRecord { number, state, nodes, first_nodes, began_at: at, ended_at: None });
        self.0.drain(..self.0.len().saturating_sub(MOST_WAVES));
    }

    pub fn end(&mut self, state: WaveState, at: Timestamp) {
        if let Some(wave) = self.0.last_mut().filter(|wave| wave.ended_at.is_none()) {
            (wave.state, wave.ended_at) = (state, Some(at));
        }
    }
}

impl super::World {
    /// Oldest first. A soak is not stored, and a restore drops a wave without a verdict.
    pub fn recent_waves(&self, revision: u64) -> Vec<WaveRecord> {
        let Some(rollout) = self.rollouts.get(&revision) else { return Vec::new() };
        let is_moving = self.transit.wave.as_ref().is_some_and(|wave| wave.revision == revision && !wave.back);
        let mut waves = rollout.recent_waves.0.clone();
        for wave in waves.iter_mut().filter(|wave| wave.ended_at.is_none()) {
            if !is_moving || wave.number != rollout.waves_begun {
                wave.state = WaveState::Superseded;
            } else if self.seen.soak_began.is_some() {
                wave.state = WaveState::Soaking;
            }
        }
        waves
    }
}
