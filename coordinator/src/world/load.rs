//! A node's load and memory over the last hour, in three bytes a minute.

use std::time::Duration;

use muster_shared::report::{Facts, Sample};

const MINUTES: u32 = 60;
/// In `memory`, where other values are the percentage plus `USED`. The greater one wins within a minute.
const NO_SAMPLE: u8 = 0;
const TOTAL_UNKNOWN: u8 = 1;
const USED: u8 = 2;

/// A ring with the highest values of each minute since the coordinator started.
pub struct RecentLoad {
    newest: u32,
    /// The upper half of an `f32`: good to 1%, on a laptop and on a server whose disks hang.
    load: [u16; MINUTES as usize],
    memory: [u8; MINUTES as usize],
}

#[derive(Debug, PartialEq)]
pub struct Minute {
    /// Since it began.
    pub age: Duration,
    pub load: f32,
    pub memory_used_percent: Option<u8>,
}

impl Default for RecentLoad {
    fn default() -> Self {
        Self { newest: 0, load: [0; _], memory: [NO_SAMPLE; _] }
    }
}

fn minute_of(up: Duration) -> u32 {
    (up.as_secs() / 60) as u32
}

fn slot(minute: u32) -> usize {
    (minute % MINUTES) as usize
}

impl RecentLoad {
    pub fn note(&mut self, sample: &Sample, facts: Option<&Facts>, up: Duration) {
        let minute = minute_of(up).max(self.newest);
        for skipped in (self.newest + 1..=minute).take(MINUTES as usize) {
            (self.load[slot(skipped)], self.memory[slot(skipped)]) = (0, NO_SAMPLE);
        }
        self.newest = minute;

        // Positive floats are in the order of their bits.
        let load = if sample.load[0] > 0.0 { ((sample.load[0].min(1e9).to_bits() + 0x8000) >> 16) as u16 } else { 0 };
        let total = facts.map_or(0, |facts| u128::from(facts.memory_bytes));
        let used = total.saturating_sub(sample.memory_available_bytes.into());
        let memory = (100 * used + total / 2).checked_div(total).map_or(TOTAL_UNKNOWN, |percent| USED + percent as u8);
        let slot = slot(minute);
        (self.load[slot], self.memory[slot]) = (self.load[slot].max(load), self.memory[slot].max(memory));
    }

    /// Those of the last hour that had a sample, oldest first.
    pub fn minutes(&self, up: Duration) -> impl Iterator<Item = Minute> {
        let first = minute_of(up).max(self.newest).saturating_sub(MINUTES - 1);
        (first..=self.newest).filter(|minute| self.memory[slot(*minute)] != NO_SAMPLE).map(move |minute| Minute {
            age: up.saturating_sub(Duration::from_secs(60) * minute),
            load: f32::from_bits(u32::from(self.load[slot(minute)]) << 16),
            memory_used_percent: self.memory[slot(minute)].checked_sub(USED),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_keeps_the_peak_of_each_minute_and_its_gaps_whatever_a_node_says() {
        let (mut recent, facts) = (RecentLoad::default(), Facts { memory_bytes: 1000, ..Facts::default() });
        let note = |recent: &mut RecentLoad, seconds, load, memory_available_bytes, facts: Option<&Facts>| {
            let sample = Sample { load: [load, 0.0, 0.0], memory_available_bytes, ..Sample::default() };
            recent.note(&sample, facts, Duration::from_secs(seconds));
        };
        let at = |recent: &RecentLoad, seconds| {
            let minutes = recent.minutes(Duration::from_secs(seconds));
            Vec::from_iter(minutes.map(|minute| (minute.age.as_secs(), minute.load, minute.memory_used_percent)))
        };
        note(&mut recent, 5, 2.5, 900, Some(&facts));
        note(&mut recent, 35, 0.5, 0, Some(&facts));
        note(&mut recent, 185, -1.0, u64::MAX, Some(&facts));
        note(&mut recent, 245, 4096.0, 1, None);
        assert_eq!(at(&recent, 250), [(250, 2.5, Some(100)), (70, 0.0, Some(0)), (10, 4096.0, None)]);
        assert_eq!(at(&recent, 3600), [(3420, 0.0, Some(0)), (3360, 4096.0, None)]);
        assert_eq!(at(&recent, 9000), []);

        note(&mut recent, 7200, 1.0, 500, Some(&facts));
        assert_eq!(at(&recent, 7201), [(1, 1.0, Some(50))]);
        assert!(size_of::<RecentLoad>() < 200);
    }
}
