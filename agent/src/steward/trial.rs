//! The trial of a change that might cut the node off from its coordinator. No I/O, and the time is an argument.

use std::time::Duration;

use muster_shared::text::roughly;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// A link that is back this soon after an undo speaks against the change.
const PROMPTLY: Duration = Duration::from_secs(30);
/// Once could be an outage that happened to end just then.
const CUTS_TO_BLAME: u32 = 2;
/// Time for the coordinator to hear what happened, and to send another state. It doubles with each undo.
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The new state is in force, and awaits a fresh handshake.
    Trying,
    /// The last confirmed state is in force, here and in the next two, and the link is not back yet.
    Undone,
    Resting,
    Blamed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub stage: Stage,
    undos: u32,
    /// Undos that brought the link back promptly.
    cuts: u32,
    /// The machine is known to be as it was. After a restart nobody knows that.
    #[serde(skip)]
    untouched: bool,
    /// When this stage's clock began. After a restart it begins anew, because the network may need time too.
    #[serde(skip)]
    since: Option<Instant>,
}

/// What is known about the state that is in force.
#[derive(Debug, Clone, Copy, Default)]
pub struct Seen {
    pub changed: bool,
    pub applied: bool,
    /// A handshake has just succeeded that began after the last change of `applied`.
    pub reached: bool,
    /// A session is up.
    pub linked: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Wait(Option<Instant>),
    /// The stage has changed.
    Moved,
    Confirmed,
}

impl Trial {
    pub fn new() -> Self {
        Self { stage: Stage::Trying, undos: 0, cuts: 0, untouched: true, since: None }
    }

    /// The trial of a state that replaces this one's. States still arrive over an open flow when no new one could be
    /// made, so only a new revision winds the clock back.
    pub fn superseded(&self, new_revision: bool) -> Self {
        match self.stage {
            // The reconciler may have made changes that it has not told of yet.
            Stage::Trying if !new_revision => Self { untouched: false, ..self.clone() },
            Stage::Trying | Stage::Undone => Self { untouched: false, ..Self::new() },
            Stage::Resting | Stage::Blamed => Self::new(),
        }
    }

    /// Somebody asked for an undone state again.
    pub fn retry(&mut self) {
        if matches!(self.stage, Stage::Resting | Stage::Blamed) {
            *self = Self::new();
        }
    }

    /// While the agent is paused, no clock runs.
    pub fn suspend(&mut self) {
        (self.since, self.untouched) = (None, false);
    }

    pub fn wants_handshakes(&self) -> bool {
        self.stage == Stage::Undone || (self.stage == Stage::Trying && !self.untouched)
    }

    pub fn advance(&mut self, seen: Seen, timeout: Duration, now: Instant) -> Step {
        match self.stage {
            Stage::Trying => {
                self.untouched &= !seen.changed;
                if seen.applied && (self.untouched || seen.reached) {
                    return Step::Confirmed;
                }
                if self.untouched {
                    return Step::Wait(None);
                }
                // The clock runs from the first change, because the rest may wait for content that cannot come now.
                if seen.reached {
                    self.since = None;
                }
                let deadline = *self.since.get_or_insert(now) + timeout;
                if now < deadline {
                    return Step::Wait(Some(deadline));
                }
                self.undos = self.undos.saturating_add(1);
                self.enter(Stage::Undone)
            }
            Stage::Undone if seen.applied => {
                let since = *self.since.get_or_insert(now);
                if !seen.reached {
                    return Step::Wait(None);
                }
                self.cuts += u32::from(now <= since + PROMPTLY);
                self.enter(if self.cuts >= CUTS_TO_BLAME { Stage::Blamed } else { Stage::Resting })
            }
            Stage::Resting if seen.linked => {
                let until = *self.since.get_or_insert(now) + LONGEST_REST.min(FIRST_REST * (1 << self.undos.min(10)));
                if now < until {
                    return Step::Wait(Some(until));
                }
                self.untouched = true;
                self.enter(Stage::Trying)
            }
            Stage::Undone | Stage::Resting | Stage::Blamed => Step::Wait(None),
        }
    }

    fn enter(&mut self, stage: Stage) -> Step {
        (self.stage, self.since) = (stage, None);
        Step::Moved
    }

    /// What is going on, or with [`Stage::Blamed`] what went wrong.
    pub fn describe(&self, revision: u64, timeout: Duration) -> String {
        let timeout = roughly(timeout);
        match self.stage {
            Stage::Trying => format!("confirming that revision {revision} leaves the coordinator within reach"),
            Stage::Undone | Stage::Resting => {
                format!(
                    "undid revision {revision} after {timeout} without reaching the coordinator, and will try it again"
                )
            }
            Stage::Blamed => format!(
                "revision {revision} cut this node off from the coordinator, and was undone: \
                 twice no new connection could be made for {timeout}, and undoing it brought the link back"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    /// Plays an hour, second by second. Gives the stages passed, and whether the change was confirmed.
    fn play(mut trial: Trial, reachable: impl Fn(Stage, u64) -> bool) -> (Vec<(u64, Stage)>, bool) {
        let (start, mut stages) = (Instant::now(), Vec::new());
        for second in 0..3600 {
            let up = reachable(trial.stage, second);
            let seen = Seen { changed: true, applied: true, reached: up && trial.wants_handshakes(), linked: up };
            match trial.advance(seen, TIMEOUT, start + Duration::from_secs(second)) {
                Step::Confirmed => return (stages, true),
                Step::Moved => stages.push((second, trial.stage)),
                Step::Wait(_) => {}
            }
        }
        (stages, false)
    }

    #[test]
    fn the_stages_keep_their_stored_names() {
        let stages = [Stage::Trying, Stage::Undone, Stage::Resting, Stage::Blamed];
        assert_eq!(serde_json::to_string(&stages).unwrap(), r#"["trying","undone","resting","blamed"]"#);
    }

    #[test]
    fn a_change_that_cuts_the_link_twice_is_undone_for_good() {
        let (stages, confirmed) = play(Trial::new(), |stage, _| stage != Stage::Trying);
        let expected = [Stage::Undone, Stage::Resting, Stage::Trying, Stage::Undone, Stage::Blamed];
        assert_eq!(stages.iter().map(|(_, stage)| *stage).collect::<Vec<_>>(), expected);
        assert_eq!((stages[0].0, confirmed), (60, false));
    }

    #[test]
    fn an_outage_is_never_blamed_on_the_change_whenever_it_ends() {
        for end in 0..300 {
            let (stages, confirmed) = play(Trial::new(), |_, second| second >= end);
            assert!(confirmed, "{end}: {stages:?}");
            assert_eq!(stages.is_empty(), end <= 60, "{end}: {stages:?}");
        }
    }

    #[test]
    fn a_state_that_changed_nothing_needs_no_handshake_unless_the_agent_restarted_meanwhile() {
        let seen = Seen { applied: true, ..Seen::default() };
        assert_eq!(Trial::new().advance(seen, TIMEOUT, Instant::now()), Step::Confirmed);
        let mut reloaded: Trial = serde_json::from_str(&serde_json::to_string(&Trial::new()).unwrap()).unwrap();
        let now = Instant::now();
        assert_eq!(reloaded.advance(seen, TIMEOUT, now), Step::Wait(Some(now + TIMEOUT)));
    }

    #[test]
    fn a_half_applied_change_is_undone_when_cut_off_and_waited_for_when_not() {
        let (mut trial, start) = (Trial::new(), Instant::now());
        let half = Seen { changed: true, ..Seen::default() };
        for minute in 0..10 {
            let step = trial.advance(Seen { reached: true, ..half }, TIMEOUT, start + TIMEOUT * minute);
            assert!(matches!(step, Step::Wait(_)));
        }
        assert_eq!(trial.advance(half, TIMEOUT, start + TIMEOUT * 10), Step::Moved);
        assert_eq!(trial.stage, Stage::Undone);
    }

    #[test]
    fn live_inputs_that_keep_arriving_do_not_put_off_the_undo() {
        let (mut trial, start) = (Trial::new(), Instant::now());
        let seen = Seen { changed: true, applied: true, linked: true, reached: false };
        trial.advance(seen, TIMEOUT, start);
        assert_eq!(trial.superseded(false).advance(seen, TIMEOUT, start + TIMEOUT), Step::Moved);
        assert!(matches!(trial.superseded(true).advance(seen, TIMEOUT, start + TIMEOUT), Step::Wait(_)));
    }
}
