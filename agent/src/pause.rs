//! `muster-agent pause`. It is a file, so that it can be set while the agent is down and outlasts a restart.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::layout::{Layout, STATE_DIR};
use crate::record::{Record, record};

const LONGEST: Duration = Duration::from_secs(366 * 86_400);

#[derive(Serialize, Deserialize)]
struct Pause {
    /// Seconds since 1970: the only clock that runs through a reboot.
    until: u64,
}

record!(Pause, "pause.json");

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn parse_length(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(length) if length.is_zero() || length > LONGEST => Err("a pause lasts from a second to a year".to_owned()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

pub fn begin(layout: &Layout, length: Duration) -> Result<()> {
    let directory = layout.locate(STATE_DIR);
    ensure!(directory.try_exists()?, "there is no agent to pause: {} does not exist", directory.display());
    Ok(Pause { until: (since_1970() + length).as_secs() + 1 }.write(layout)?)
}

/// Says whether the agent was paused.
pub fn end(layout: &Layout) -> Result<bool> {
    let was_paused = until(layout).is_some();
    layout.forget(Pause::FILE)?;
    Ok(was_paused)
}

/// When the pause ends, if there is one. Somebody meant an unreadable one too, so it lasts until `resume`.
pub fn until(layout: &Layout) -> Option<u64> {
    let pause = Pause::read(layout).unwrap_or_else(|error| {
        tracing::error!("{error}");
        Some(Pause { until: (since_1970() + LONGEST).as_secs() })
    });
    pause.map(|pause| pause.until).filter(|until| !left(*until).is_zero())
}

pub fn left(until: u64) -> Duration {
    Duration::from_secs(until).saturating_sub(since_1970())
}
