//! How carefully a change goes out.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Window;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// The size of each wave. The last repeats.
    pub waves: Vec<Share>,
    pub soak: Duration,
    pub confirm_timeout: Duration,
    /// A wave that has not converged by then has failed.
    pub wave_timeout: Duration,
    /// The most nodes of one pool that may be changing or down at once.
    pub max_unavailable: Option<Share>,
    /// When waves may begin. Empty: at any time.
    pub windows: Vec<Window>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            waves: vec![Share::Count(1), Share::Percent(10), Share::Percent(100)],
            soak: Duration::from_secs(10),
            confirm_timeout: Duration::from_secs(60),
            wave_timeout: Duration::from_secs(600),
            max_unavailable: None,
            windows: Vec::new(),
        }
    }
}

impl Policy {
    /// Whether its windows let a wave begin.
    pub fn is_open(&self, at: jiff::Timestamp) -> bool {
        self.windows.is_empty() || self.windows.iter().any(|window| window.is_open(at))
    }

    /// How many of `total` nodes go in the wave after `step` waves that proved something.
    pub fn wave_size(&self, step: usize, total: usize) -> usize {
        self.waves.get(step).or(self.waves.last()).map_or(1, |share| share.of(total))
    }
}

/// A number of nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Share {
    Count(u32),
    Percent(u8),
}

impl Share {
    /// Rounded down, but at least one.
    pub fn of(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count as usize,
            Self::Percent(percent) => total * usize::from(percent) / 100,
        }
        .max(1)
    }
}
