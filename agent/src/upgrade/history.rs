//! Which release has failed on this node, and whether a fallback was the release's fault. No I/O.

use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::desired::Release;
use muster_shared::names::Commit;
use muster_shared::report::FailedRelease;
use serde::{Deserialize, Serialize};

use crate::launcher::contract::{Blame, Fallback, Slot};
use crate::record::record;

/// Less than QUIC waits before it repeats a first packet: the coordinator was there when the candidate was stopped.
const AT_ONCE: Duration = Duration::from_millis(900);
/// A slow link never shows that, so a second time this is enough.
pub const PROMPTLY: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    pub failed: Option<FailedRelease>,
    /// The last fallback that has been weighed.
    judged: Option<Fallback>,
    /// A candidate that could not connect once, when the old agent then promptly could.
    suspect: Option<Slot>,
}

record!(History, "upgrade.json");

/// A slot's label.
#[derive(Serialize, Deserialize)]
struct Attempt {
    commit: Commit,
    asked_in: u64,
}

pub fn slot_for(release: &Release, binary: Hash) -> Slot {
    let attempt = Attempt { commit: release.commit.clone(), asked_in: release.asked_in };
    Slot { binary, label: serde_json::to_string(&attempt).unwrap_or_default() }
}

impl History {
    pub fn bars(&self, release: &Release, binary: Hash) -> bool {
        self.failed.as_ref().is_some_and(|failed| failed.binary == binary && failed.asked_in == release.asked_in)
    }

    pub fn has_judged(&self, fallback: &Fallback) -> bool {
        self.judged.as_ref() == Some(fallback)
    }

    pub fn brand(&mut self, slot: &Slot, cause: String) {
        if let Ok(Attempt { commit, asked_in }) = serde_json::from_str(&slot.label) {
            self.failed = Some(FailedRelease { commit, binary: slot.binary, asked_in, cause });
        }
    }

    /// The fallback says nothing about the release.
    pub fn excuse(&mut self, fallback: &Fallback) {
        self.judged = Some(fallback.clone());
    }

    /// `link_took` is how long this agent needed to connect, if it did. Says whether the release is branded.
    pub fn judge(&mut self, fallback: &Fallback, link_took: Option<Duration>) -> bool {
        self.judged = Some(fallback.clone());
        let guilty = match (fallback.blame, link_took) {
            (Blame::Binary, _) => true,
            (Blame::BinaryOrLink, Some(took)) if took <= PROMPTLY => {
                self.suspect.replace(fallback.slot.clone()).as_ref() == Some(&fallback.slot) || took <= AT_ONCE
            }
            _ => false,
        };
        if guilty {
            self.brand(&fallback.slot, fallback.cause.clone());
        }
        guilty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BINARY: Hash = Hash([7; 32]);

    fn release(asked_in: u64) -> Release {
        let (commit, arch) = ("new".parse().unwrap(), "x86_64".parse().unwrap());
        Release { commit, arch, binary: None, trial_timeout: Duration::from_secs(60), asked_in }
    }

    fn barred_after(fallbacks: &[(Blame, Option<u64>)]) -> bool {
        let mut history = History::default();
        for (number, (blame, millis)) in (1..).zip(fallbacks) {
            let fallback = Fallback { number, slot: slot_for(&release(1), BINARY), blame: *blame, cause: "why".into() };
            assert!(!history.has_judged(&fallback));
            history.judge(&fallback, millis.map(Duration::from_millis));
            assert!(history.has_judged(&fallback));
        }
        assert!(!history.bars(&release(2), BINARY), "asking anew lifts the bar");
        history.bars(&release(1), BINARY)
    }

    #[test]
    fn the_label_of_a_slot_keeps_its_form() {
        assert_eq!(slot_for(&release(7), BINARY).label, r#"{"commit":"new","asked_in":7}"#);
    }

    #[test]
    fn a_crash_brands_a_release_and_a_fault_of_the_machine_never_does() {
        assert!(barred_after(&[(Blame::Binary, None)]));
        assert!(!barred_after(&[(Blame::Machine, Some(1)); 5]));
    }

    #[test]
    fn a_candidate_that_cannot_connect_is_branded_only_if_the_old_agent_can() {
        assert!(barred_after(&[(Blame::BinaryOrLink, Some(20))]));
        assert!(!barred_after(&[(Blame::BinaryOrLink, None); 5]));
        assert!(!barred_after(&[(Blame::BinaryOrLink, Some(3000))]), "an outage may have ended just then");
        assert!(barred_after(&[(Blame::BinaryOrLink, Some(3000)); 2]));
    }
}
