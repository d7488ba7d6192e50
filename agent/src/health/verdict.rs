//! Turns a check's results into its state.

use muster_shared::report::CheckState;

#[derive(Debug, Clone)]
pub struct Verdict {
    rise: u32,
    fall: u32,
    pub state: CheckState,
    /// What the probe said when the check began to fail.
    pub message: Option<String>,
    /// Results in a row that speak against the state.
    streak: u32,
    /// The failures since [`Self::doubt`], until the state rests on results from after it.
    doubted: Option<u32>,
}

impl Verdict {
    pub fn new(rise: u32, fall: u32) -> Self {
        Self { rise, fall, state: CheckState::Unknown, message: None, streak: 0, doubted: Some(0) }
    }

    /// The machine has changed, so earlier results prove nothing about it.
    pub fn doubt(&mut self) {
        (self.streak, self.doubted) = (0, Some(0));
    }

    pub fn is_fresh(&self) -> bool {
        self.doubted.is_none()
    }

    pub fn record(&mut self, result: Result<(), String>) {
        let agrees = result.is_err() == (self.state == CheckState::Failing);
        self.streak = if agrees { 0 } else { self.streak + 1 };
        match result {
            Ok(()) if agrees || self.streak >= self.rise => {
                (self.state, self.message, self.streak, self.doubted) = (CheckState::Passing, None, 0, None);
            }
            Ok(()) => {}
            Err(why) => {
                if !agrees && self.streak >= self.fall {
                    (self.state, self.message, self.streak) = (CheckState::Failing, Some(why), 0);
                }
                // Not in a row: a failing check that flaps must get its verdict too.
                let is_confirmed = |failures: &u32| self.state == CheckState::Failing && *failures >= self.fall;
                self.doubted = self.doubted.map(|failures| failures + 1).filter(|failures| !is_confirmed(failures));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `+` is a success, `-` a failure, `!` a change of the machine. States are capitals once they are fresh.
    fn story(results: &str) -> String {
        let mut verdict = Verdict::new(2, 3);
        let step = |result| {
            match result {
                '+' => verdict.record(Ok(())),
                '-' => verdict.record(Err("refused".into())),
                _ => verdict.doubt(),
            }
            assert_eq!(verdict.message.is_some(), verdict.state == CheckState::Failing);
            let state = verdict.state.to_string().remove(0);
            if verdict.is_fresh() { state.to_ascii_uppercase() } else { state }
        };
        results.chars().map(step).collect()
    }

    #[test]
    fn the_first_success_is_enough_but_the_first_failure_is_not() {
        assert_eq!(story("--+"), "uuP");
        assert_eq!(story("---"), "uuF");
    }

    #[test]
    fn a_state_turns_only_on_results_in_a_row() {
        assert_eq!(story("+--+---+-++"), "PPPPPPFFFFP");
    }

    #[test]
    fn after_a_change_only_new_results_count() {
        assert_eq!(story("+--!--+"), "PPPpppP");
        assert_eq!(story("+!---"), "PpppF");
        assert_eq!(story("---!++"), "uuFffP");
        assert_eq!(story("---!+-+-+-"), "uuFffffffF");
    }
}
