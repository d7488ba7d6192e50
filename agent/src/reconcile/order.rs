//! Which group waits for which, and how long. No I/O.
//!
//! Removals go first, from the last stage to the first. Then all else goes from the first to the last.

use std::cmp::Reverse;
use std::time::Duration;

use crate::resources::Stage;

/// For what may need an earlier step, but must not be kept from its work by one that hangs.
pub const BRIEFLY: Duration = Duration::from_secs(5);
/// Longer than systemd lets a service take to stop.
const AROUND_REMOVALS: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Step {
    pub stage: Stage,
    /// All of its members go.
    pub is_removal: bool,
    /// The number of the target that brought its change. `None` if it is only kept as it is.
    pub since: Option<u64>,
}

impl Step {
    pub fn rank(self) -> (Option<Stage>, Reverse<Stage>) {
        ((!self.is_removal).then_some(self.stage), Reverse(self.stage))
    }

    /// How long it waits for a step that is ahead of it and under way. `None`: to the end.
    pub fn patience(self, ahead: Self) -> Option<Duration> {
        let are_files =
            [self, ahead].iter().all(|step| (Stage::PlainFile..=Stage::ValidatedFile).contains(&step.stage));
        if self.since.and(ahead.since).is_none() || are_files || [self.stage, ahead.stage].contains(&Stage::Hostname) {
            return Some(BRIEFLY);
        }
        match (self.came_with(ahead), self.is_removal || ahead.is_removal) {
            (true, true) => Some(AROUND_REMOVALS),
            (true, false) => None,
            // Anything new may need a package. But a VIP's peers and backends change all the time, and cannot wait.
            (false, false) if ahead.stage <= Stage::Packages && self.stage < Stage::Balancer => None,
            (false, _) => Some(BRIEFLY),
        }
    }

    /// Whether it stays undone when a step ahead of it has failed.
    pub fn falls_with(self, ahead: Self, shares_unit: bool) -> bool {
        let is_needed = match ahead.stage {
            Stage::EarlyFile | Stage::Packages => true,
            _ => shares_unit && self.stage == Stage::Service,
        };
        is_needed && self.came_with(ahead) && !ahead.is_removal
    }

    /// Or it was there first, and the other may be its cure.
    fn came_with(self, ahead: Self) -> bool {
        self.since.zip(ahead.since).is_some_and(|(own, theirs)| own <= theirs)
    }
}
