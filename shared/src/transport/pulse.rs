//! Tells from a connection's counters that it has stopped working, before it times out or if it never will.

use std::time::Duration;

/// Bad beats in a row that count. Together they last longer than [`super::KEEP_ALIVE`] and a repeat.
const STRIKES: u8 = 3;
/// Less than a full packet on the narrowest path that QUIC takes.
const SOME_BYTES: u64 = 500;

/// Totals since the handshake.
#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub heard: u64,
    pub acknowledgements: u64,
    pub data_frames: u64,
    pub sent_bytes: u64,
    pub lost_bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Sound,
    Silent,
    /// The peer is heard, but what this side sends does not arrive. Keep-alives are small, so they hold up a link for
    /// ever whose large packets are dropped.
    Choked,
}

#[derive(Debug, Default)]
pub struct Pulse {
    last: Counts,
    /// Data was sent since the last acknowledgement.
    is_owed: bool,
    silent: u8,
    choked: u8,
    is_choked: bool,
}

impl Pulse {
    pub const INTERVAL: Duration = Duration::from_secs(2);

    /// To be called every [`Self::INTERVAL`].
    pub fn beat(&mut self, now: Counts) -> Condition {
        let last = std::mem::replace(&mut self.last, now);
        let is_acknowledged = now.acknowledgements != last.acknowledgements;
        self.is_owed = !is_acknowledged && (self.is_owed || now.data_frames != last.data_frames);
        let lost = now.lost_bytes.saturating_sub(last.lost_bytes);
        let is_lossy = lost >= SOME_BYTES && lost > now.sent_bytes.saturating_sub(last.sent_bytes) / 2;
        if self.is_owed || is_lossy {
            self.choked = self.choked.saturating_add(1);
        } else if is_acknowledged {
            self.choked = 0;
        }
        self.silent = if now.heard == last.heard { self.silent.saturating_add(1) } else { 0 };
        // The peer is not heard in every beat, and the verdict must not flicker.
        self.is_choked = self.choked >= STRIKES && (self.is_choked || self.silent == 0);
        match self.silent {
            STRIKES.. => Condition::Silent,
            _ if self.is_choked => Condition::Choked,
            _ => Condition::Sound,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Condition::{Choked, Silent, Sound};
    use super::*;

    /// Each beat is what it adds: bytes heard, acknowledgements, data frames, bytes sent and bytes lost.
    fn worst(beats: &[[u64; 5]]) -> Condition {
        let (mut pulse, mut sum) = (Pulse::default(), [0; 5]);
        let mut conditions = beats.iter().map(|beat| {
            sum = std::array::from_fn(|index| sum[index] + beat[index]);
            let [heard, acknowledgements, data_frames, sent_bytes, lost_bytes] = sum;
            pulse.beat(Counts { heard, acknowledgements, data_frames, sent_bytes, lost_bytes })
        });
        conditions.find(|condition| *condition != Sound).unwrap_or(Sound)
    }

    const QUIET: [u64; 5] = [0; 5];
    const PINGED: [u64; 5] = [30, 0, 0, 30, 0];
    const UNANSWERED: [u64; 5] = [0, 0, 2, 2400, 0];

    #[test]
    fn idleness_and_ordinary_loss_are_sound() {
        assert_eq!(worst(&[[PINGED, QUIET, QUIET]; 20].concat()), Sound);
        assert_eq!(worst(&[[900, 30, 100, 120_000, 24_000]; 20]), Sound);
        assert_eq!(worst(&[&[[30, 1, 2, 2000, 1200]][..], &[PINGED; 20]].concat()), Sound);
        assert_eq!(worst(&[[UNANSWERED, [30, 1, 0, 0, 0]]; 20].concat()), Sound);
    }

    #[test]
    fn a_peer_that_is_gone_is_silent_and_one_that_only_misses_data_is_choked() {
        assert_eq!(worst(&[PINGED, UNANSWERED, UNANSWERED, QUIET]), Silent);
        assert_eq!(worst(&[UNANSWERED, PINGED, QUIET, PINGED]), Choked);
        assert_eq!(worst(&[[30, 1, 2, 2430, 2400]; 3]), Choked);
    }
}
