//! Maintenance windows: the hours of the week, in some time zone, in which waves may begin.

use std::fmt;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

pub const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// The days on which it opens, from Monday.
    pub days: [bool; 7],
    /// Minutes after midnight. A window that ends at or before its start runs into the next day.
    pub from: u16,
    pub until: u16,
    pub time_zone: String,
}

impl Window {
    /// A time zone that this machine does not know keeps the window shut.
    pub fn is_open(&self, at: Timestamp) -> bool {
        let Ok(zone) = TimeZone::get(&self.time_zone) else { return false };
        let local = zone.to_datetime(at);
        let day = local.weekday().to_monday_zero_offset() as usize;
        let minute = local.hour() as u16 * 60 + local.minute() as u16;
        if self.from < self.until {
            self.days[day] && (self.from..self.until).contains(&minute)
        } else {
            (self.days[day] && minute >= self.from) || (self.days[(day + 6) % 7] && minute < self.until)
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let days: Vec<_> = DAYS.iter().zip(self.days).filter(|(_, open)| *open).map(|(day, _)| &day[..3]).collect();
        let days = if days.len() == 7 { "daily".to_owned() } else { days.join(",") };
        let clock = |minutes: u16| format!("{:02}:{:02}", minutes / 60, minutes % 60);
        write!(f, "{days} {}-{} {}", clock(self.from), clock(self.until), self.time_zone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_follows_its_zone_through_midnight_and_summer_time() {
        let mut days = [false; 7];
        days[4] = true;
        let window = Window { days, from: 22 * 60, until: 2 * 60, time_zone: "Europe/Zurich".into() };
        for (at, open) in [
            ("2026-01-09T20:59:00Z", false),
            ("2026-01-09T21:00:00Z", true),
            ("2026-01-10T00:59:00Z", true),
            ("2026-01-10T01:00:00Z", false),
            ("2026-01-10T21:00:00Z", false),
            ("2026-01-09T00:30:00Z", false),
            ("2026-07-10T20:00:00Z", true),
        ] {
            assert_eq!(window.is_open(at.parse().unwrap()), open, "{at}");
        }
    }
}
