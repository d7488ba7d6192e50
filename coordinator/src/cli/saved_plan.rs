//! The file that `plan --out` writes and `apply --plan` reads.

use std::io;
use std::path::Path;

use muster_shared::durable::Stored;
use serde::{Deserialize, Serialize};

use super::Usage;
use crate::api::MAX_REQUEST;
use crate::engine::Proposal;
use crate::fleet::typed;
use crate::plan::preview::Plan;

/// The contents that it names wait at the coordinator.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedPlan {
    pub proposal: Proposal,
    pub base_revision: u64,
    pub plan: Plan,
}

impl Stored for SavedPlan {
    const FORMAT: u32 = 1;
}

impl SavedPlan {
    pub(super) fn read(path: &Path) -> Result<Self, Usage> {
        let saved = typed::read_text(path, MAX_REQUEST as u64).and_then(|json| Self::from_json(json.as_bytes()));
        saved.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Usage(format!("there is no file {}", path.display())),
            _ => {
                Usage(format!("cannot read {}: {error}\nnext:  `muster plan --out FILE` saves a plan", path.display()))
            }
        })
    }
}

/// Saving replaces whatever has that name, be it a link, `/dev/null` or the fleet file.
pub(super) fn check_place(out: &Path, fleet: &Path) -> Result<(), Usage> {
    let why = if out == Path::new("-") || out.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        "it is not a regular file"
    } else if out.canonicalize().is_ok_and(|out| fleet.canonicalize().is_ok_and(|fleet| fleet == out)) {
        "it is the fleet file"
    } else {
        return Ok(());
    };
    Err(Usage(format!("cannot save the plan to {}: {why}\nnext:  name another, like --out fleet.plan", out.display())))
}
