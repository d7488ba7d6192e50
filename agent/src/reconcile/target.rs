//! What goes into the reconciler, and what comes out.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_shared::blob::Blob;
use muster_shared::desired::{Resource, ResourceKey};
use muster_shared::report::{BackendStatus, CheckStatus, ResourceStatus, VrrpStatus};

#[derive(Debug, Clone)]
pub struct Target {
    /// Grows with each target of this process.
    pub serial: u64,
    /// What the reconciler owns and does not find here, it removes.
    pub resources: Arc<[Resource]>,
    /// No confirmed state has had these, so removing one undoes it, whatever its `on_remove` says.
    pub unconfirmed: BTreeSet<ResourceKey>,
    pub mode: Mode,
    /// Try failed and reverted resources again, although they have not changed.
    pub retry: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    /// Enforce a state that is to bring the link back, so no step waits long for another.
    Rescue,
    /// Report how the machine differs, and change nothing.
    Observe,
    /// Leave the machine as it is, and forget everything that Muster owned on it.
    LetGo,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The [`Target::serial`] that the rest describes; 0 before the first.
    pub serial: u64,
    /// What is still being done about that target. `None` makes the rest a verdict.
    pub busy: Option<String>,
    /// The target has been applied as far as it can be. Checks may still be giving their verdicts.
    pub applied: bool,
    /// Applying this target changed the machine.
    pub changed: bool,
    pub resources: Vec<ResourceStatus>,
    pub checks: Vec<CheckStatus>,
    pub vrrp: Vec<VrrpStatus>,
    pub backends: Vec<BackendStatus>,
    /// The blobs to keep, and to fetch if they are missing: those of the target, and last good versions.
    pub needs: BTreeSet<Blob>,
}
