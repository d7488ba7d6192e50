//! Agent binaries to upgrade to.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Coordinator, built, restamp};

pub struct Candidate {
    pub commit: String,
    directory: TempDir,
}

impl Candidate {
    /// The current agent as another commit.
    pub fn good(commit: &str) -> Self {
        Self::of("muster-agent", commit)
    }

    /// The commit chooses the fault: see `bin/faulty-agent.rs`.
    pub fn faulty(commit: &str) -> Self {
        Self::of("faulty-agent", commit)
    }

    fn of(program: &str, commit: &str) -> Self {
        let candidate =
            Self { commit: commit.to_owned(), directory: crate::build::open_directory("muster-candidate-") };
        restamp(&built(program), &candidate.path(), commit);
        candidate
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("muster-agent")
    }

    /// Registers it, and gives the `[agent]` table of a fleet file that wants it.
    #[track_caller]
    pub fn add_to(&self, coordinator: &Coordinator, trial_timeout: &str) -> String {
        crate::run(coordinator.command(&["release", "add"]).arg(self.path())).ok();
        format!("[agent]\ncommit = '{}'\ntrial_timeout = '{trial_timeout}'\n", self.commit)
    }
}
