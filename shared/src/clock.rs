//! Wall clocks, which may be wrong and may be set at any time. They are compared and shown; timers do not run on them.

use std::time::{Duration, Instant, SystemTime};

use crate::text::roughly;

/// A clock that gains or loses more than this many seconds on the monotonic one has been set.
pub const JUMP: u64 = 5;
/// Of two clocks that differ by more than this many seconds, one is wrong. It leaves room for a greeting that waits.
pub const TOLERANCE: u64 = 60;
const YEAR: u64 = 31_556_952;

/// Seconds since 1970 by this machine's clock.
pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed()
}

/// What some clock showed at a moment.
#[derive(Debug, Clone, Copy)]
pub struct Reading {
    seconds: i64,
    at: Instant,
}

impl Reading {
    pub fn of(seconds: i64) -> Self {
        Self { seconds, at: Instant::now() }
    }

    /// Seconds by which this machine's clock is ahead of that one, if that one has not been set since.
    pub fn offset(&self) -> i64 {
        now().saturating_sub(self.seconds.saturating_add_unsigned(self.at.elapsed().as_secs()))
    }
}

/// A number of seconds, whatever its sign.
pub fn span(seconds: i64) -> String {
    match seconds.unsigned_abs() {
        seconds if seconds < 2 * YEAR => roughly(Duration::from_secs(seconds)),
        seconds => format!("{} years", (seconds + YEAR / 2) / YEAR),
    }
}

/// How a clock stands to another, if it is wrong.
///
/// ```
/// use muster_shared::clock::discrepancy;
/// assert_eq!(discrepancy(60), None);
/// assert_eq!(discrepancy(7200).unwrap(), "2 h ahead of");
/// assert_eq!(discrepancy(-20 * 365 * 86_400).unwrap(), "20 years behind");
/// ```
pub fn discrepancy(offset: i64) -> Option<String> {
    let side = if offset > 0 { "ahead of" } else { "behind" };
    (offset.unsigned_abs() > TOLERANCE).then(|| format!("{} {side}", span(offset)))
}
