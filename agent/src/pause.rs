//! `muster-agent pause`. It is a file, so that it can be set while the agent is down and outlasts a restart.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use muster_shared::agent_arguments::LONGEST_PAUSE as LONGEST;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::layout::{Layout, STATE_DIR};
use crate::record::{Record, record};

const DAY: u64 = 86_400;

#[derive(Serialize, Deserialize)]
struct Pause {
    /// The boot in which it began. Within that one, it ends at an uptime, whatever is done to the clock.
    boot_id: String,
    ends_at_uptime: Duration,
    /// Seconds since 1970: the only clock that runs through a reboot.
    ends_at: u64,
    length: Duration,
}

record!(Pause, "pause.json");

struct Moment {
    boot_id: String,
    uptime: Duration,
    since_1970: Duration,
    /// Since this process first looked at a pause.
    watched: Duration,
}

impl Moment {
    fn now() -> Self {
        static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self {
            boot_id: crate::facts::boot_id(),
            uptime: clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from).unwrap_or_default(),
            since_1970: since_1970(),
            watched: FIRST.elapsed(),
        }
    }
}

impl Pause {
    fn of(length: Duration, now: Moment) -> Self {
        Self {
            boot_id: now.boot_id,
            ends_at_uptime: now.uptime + length,
            ends_at: (now.since_1970 + length).as_secs(),
            length,
        }
    }

    fn left(&self, now: &Moment) -> Duration {
        if now.boot_id == self.boot_id {
            return self.ends_at_uptime.saturating_sub(now.uptime).min(LONGEST);
        }
        // A clock that has come up in the past must not prolong it for years.
        let by_date = Duration::from_secs(self.ends_at).saturating_sub(now.since_1970);
        by_date.min(self.length.saturating_sub(now.watched)).min(LONGEST)
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn begin(layout: &Layout, length: Duration) -> Result<()> {
    let directory = layout.locate(STATE_DIR);
    ensure!(directory.try_exists()?, "there is no agent to pause: {} does not exist", directory.display());
    Ok(Pause::of(length, Moment::now()).write(layout)?)
}

/// Says whether the agent was paused.
pub fn end(layout: &Layout) -> Result<bool> {
    let was_paused = until(layout).is_some();
    layout.forget(Pause::FILE)?;
    Ok(was_paused)
}

/// When the pause ends, if there is one, by the clock as it is now. Somebody meant an unreadable one too, so it lasts
/// until `resume`.
pub fn until(layout: &Layout) -> Option<u64> {
    match Pause::read(layout) {
        Ok(pause) => {
            let (pause, now) = (pause?, Moment::now());
            let left = pause.left(&now);
            (!left.is_zero()).then(|| (now.since_1970 + left).as_secs() + 1)
        }
        Err(error) => {
            tracing::error!("{error}");
            Some((since_1970() + LONGEST).as_secs() / DAY * DAY)
        }
    }
}

/// Removes the file of a pause that is over, which a later boot with a wrong clock would take up again.
pub fn clear_away(layout: &Layout) {
    if Pause::read(layout).is_ok_and(|pause| pause.is_some_and(|pause| pause.left(&Moment::now()).is_zero())) {
        let _ = layout.forget(Pause::FILE);
    }
}

pub fn left(until: u64) -> Duration {
    Duration::from_secs(until).saturating_sub(since_1970())
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEGAN: u64 = 1_800_000_000;

    fn at(boot_id: &str, uptime: u64, since_1970: u64) -> Moment {
        let (uptime, since_1970) = (Duration::from_secs(uptime), Duration::from_secs(since_1970));
        Moment { boot_id: boot_id.into(), uptime, since_1970, watched: uptime }
    }

    #[test]
    fn a_pause_lasts_its_length_whatever_the_clock_shows() {
        let pause = Pause::of(Duration::from_secs(3600), at("first", 100, BEGAN));
        let left = |boot_id, uptime, since_1970| pause.left(&at(boot_id, uptime, since_1970)).as_secs();
        for date in [0, BEGAN + 600, 2 * BEGAN] {
            assert_eq!((left("first", 700, date), left("first", 3700, date)), (3000, 0));
        }
        assert_eq!(left("second", 5, BEGAN + 600), 3000);
        assert_eq!((left("second", 5, 5), left("second", 3600, 3600)), (3595, 0));
    }
}
