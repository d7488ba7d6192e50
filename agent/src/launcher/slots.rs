//! Which binary runs, and when it is given up. No I/O.

use std::fmt;
use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::text::roughly;
use serde::{Deserialize, Serialize};

use super::contract::{Blame, Fallback, Slot};
use crate::record::record;

/// A candidate gets several starts, because it may have been killed, or the power cut, through no fault of its own.
const TRIAL_STARTS: u32 = 4;
const CRASH_LOOP: u32 = 5;
/// A run this long wipes out earlier crashes.
pub const STEADY: Duration = Duration::from_secs(600);

/// Only the launcher writes this.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slots {
    /// The current binary, then its rollback target. Below them all lies the launcher's own.
    kept: Vec<Slot>,
    trial: Option<Trial>,
    /// Of the current binary.
    crashes: u32,
    pub fallback: Option<Fallback>,
}

record!(Slots, "slots.json");

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Trial {
    slot: Slot,
    timeout: Duration,
    /// Counted beforehand, because a candidate may take the whole machine down.
    starts: u32,
}

/// How a run ended that nobody asked to end.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum End {
    /// With words such as "exited with status 1".
    Exited(String),
    Hung,
    /// The trial's time ran out.
    Unconfirmed,
    Unstartable(Blame, String),
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited(how) => f.write_str(how),
            Self::Hung => f.write_str("hung, and was killed"),
            Self::Unconfirmed => f.write_str("did not reach the coordinator"),
            Self::Unstartable(_, why) => write!(f, "cannot be started: {why}"),
        }
    }
}

impl Slots {
    /// The binary to start now. `None` is the launcher's own.
    pub fn start(&mut self) -> Option<Hash> {
        if self.trial.as_ref().is_some_and(|trial| trial.starts >= TRIAL_STARTS) {
            self.fall_back(
                Blame::Binary,
                format!("the machine or the service went down {TRIAL_STARTS} times during its trial"),
            );
        }
        if let Some(trial) = &mut self.trial {
            trial.starts += 1;
        }
        self.running().map(|slot| slot.binary)
    }

    fn running(&self) -> Option<&Slot> {
        self.trial.as_ref().map(|trial| &trial.slot).or(self.kept.first())
    }

    /// `None` outside a trial.
    pub fn trial_timeout(&self) -> Option<Duration> {
        self.trial.as_ref().map(|trial| trial.timeout)
    }

    pub fn begin_trial(&mut self, slot: Slot, timeout: Duration) {
        self.trial = Some(Trial { slot, timeout, starts: 0 });
    }

    pub fn keep(&mut self) {
        if let Some(trial) = self.trial.take() {
            self.kept.retain(|slot| slot.binary != trial.slot.binary);
            self.kept.insert(0, trial.slot);
            self.kept.truncate(2);
            self.crashes = 0;
        }
    }

    /// The last launcher's own binary stays where it stood: below those that were kept.
    pub fn inherit(&mut self, binary: Hash) {
        if self.kept.len() < 2 && self.kept.iter().all(|slot| slot.binary != binary) {
            self.kept.push(Slot { binary, label: String::new() });
        }
    }

    /// The service is being stopped, which says nothing about the binary.
    pub fn stopped(&mut self) {
        if let Some(trial) = &mut self.trial {
            trial.starts = trial.starts.saturating_sub(1);
        }
    }

    pub fn ran_steadily(&mut self) {
        self.crashes = 0;
    }

    /// Gives the time to wait before the next start.
    pub fn ended(&mut self, end: End) -> Duration {
        let (blame, cause) = match &end {
            End::Exited(_) | End::Hung => (Blame::Binary, format!("it {end}")),
            End::Unconfirmed => {
                (Blame::BinaryOrLink, format!("it {end} within {}", roughly(self.trial_timeout().unwrap_or_default())))
            }
            End::Unstartable(blame, _) => (*blame, format!("it {end}")),
        };
        let failures = match &self.trial {
            Some(trial) if trial.starts < TRIAL_STARTS && matches!(end, End::Exited(_)) => trial.starts,
            Some(_) => {
                self.fall_back(blame, cause);
                return Duration::ZERO;
            }
            None if self.crashes >= CRASH_LOOP - 1 && !self.kept.is_empty() => {
                let cause = format!("it crashed {CRASH_LOOP} times in a row after its trial; the last time {cause}");
                self.fall_back(blame, cause);
                return Duration::ZERO;
            }
            None => {
                self.crashes = self.crashes.saturating_add(1);
                self.crashes
            }
        };
        Duration::from_millis(50 << failures.min(8))
    }

    /// Gives up the binary that [`Self::start`] named.
    pub fn fall_back(&mut self, blame: Blame, cause: String) {
        let Some(slot) = self.running().cloned() else { return };
        self.trial = None;
        self.kept.retain(|kept| kept.binary != slot.binary);
        self.crashes = 0;
        let number = self.fallback.as_ref().map_or(1, |last| last.number.wrapping_add(1));
        self.fallback = Some(Fallback { number, slot, blame, cause });
    }

    /// The binaries whose files must stay. One that may be innocent stays too, to save a second transfer.
    pub fn needed(&self) -> Vec<Hash> {
        let doubted = self.fallback.iter().filter(|last| last.blame == Blame::BinaryOrLink).map(|last| &last.slot);
        self.kept
            .iter()
            .chain(self.trial.iter().map(|trial| &trial.slot))
            .chain(doubted)
            .map(|slot| slot.binary)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(number: u8) -> Hash {
        Hash([number; 32])
    }

    fn trying(slots: &mut Slots, number: u8) {
        slots.begin_trial(Slot { binary: hash(number), label: String::new() }, Duration::from_secs(60));
    }

    fn having_kept(numbers: &[u8]) -> Slots {
        let mut slots = Slots::default();
        for number in numbers {
            trying(&mut slots, *number);
            slots.keep();
        }
        slots
    }

    /// Crashes whatever runs until another binary is started, and counts the crashes.
    fn crash_loop(slots: &mut Slots) -> (u32, Option<Hash>) {
        let first = slots.start();
        for crashes in 1..100 {
            slots.ended(End::Exited("exited with status 1".into()));
            let next = slots.start();
            if next != first {
                return (crashes, next);
            }
        }
        (100, first)
    }

    #[test]
    fn a_candidate_that_keeps_exiting_gives_way_to_the_binary_before_it() {
        let mut slots = having_kept(&[1]);
        trying(&mut slots, 2);
        assert_eq!(crash_loop(&mut slots), (TRIAL_STARTS, Some(hash(1))));
        let fallback = slots.fallback.unwrap();
        assert_eq!((fallback.blame, fallback.cause.as_str()), (Blame::Binary, "it exited with status 1"));
    }

    #[test]
    fn crash_loops_fall_back_one_binary_at_a_time_and_end_at_the_launchers_own() {
        let mut slots = having_kept(&[1, 2, 3]);
        assert_eq!(slots.needed(), [hash(3), hash(2)]);
        assert_eq!(crash_loop(&mut slots), (CRASH_LOOP, Some(hash(2))));
        assert_eq!(crash_loop(&mut slots), (CRASH_LOOP, None));
        assert_eq!(crash_loop(&mut slots), (100, None));
        assert!(slots.ended(End::Hung) > Duration::from_secs(10));
    }

    #[test]
    fn a_new_launcher_changes_neither_the_agent_nor_its_rollback_target() {
        for (kept, after) in [(&[][..], &[9][..]), (&[9], &[9]), (&[1], &[1, 9]), (&[1, 2], &[2, 1])] {
            let mut slots = having_kept(kept);
            slots.inherit(hash(9));
            assert_eq!(slots.needed(), Vec::from_iter(after.iter().copied().map(hash)));
        }
    }

    #[test]
    fn crashes_far_apart_are_no_loop() {
        let mut slots = having_kept(&[1]);
        for _ in 0..20 {
            assert_eq!(slots.start(), Some(hash(1)));
            slots.ran_steadily();
            slots.ended(End::Hung);
        }
    }

    #[test]
    fn stopping_the_service_never_counts_against_a_candidate_but_taking_the_machine_down_does() {
        let mut slots = Slots::default();
        trying(&mut slots, 1);
        for _ in 0..20 {
            assert_eq!(slots.start(), Some(hash(1)));
            slots.stopped();
        }
        for _ in 0..TRIAL_STARTS {
            assert_eq!(slots.start(), Some(hash(1)));
        }
        assert_eq!(slots.start(), None);
    }

    #[test]
    fn a_candidate_that_ran_out_of_time_is_only_doubted_and_its_file_stays() {
        let mut slots = having_kept(&[1]);
        trying(&mut slots, 2);
        slots.start();
        slots.ended(End::Unconfirmed);
        assert_eq!(slots.needed(), [hash(1), hash(2)]);
        assert_eq!(slots.fallback.unwrap().blame, Blame::BinaryOrLink);
    }
}
