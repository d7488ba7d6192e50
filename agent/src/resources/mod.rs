//! The kinds of things that Muster keeps on a node, one to a file, each behind [`Kind`].

mod balancer;
mod candidate;
mod file;
mod firewall;
pub(crate) mod hostname;
mod keepalived;
mod note;
mod original;
mod packages;
pub mod reserve;
mod service;
mod sysctl;

use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use muster_shared::desired::{OnRemove, Resource, Trigger};

pub use self::keepalived::UNIT as KEEPALIVED_UNIT;
pub use self::original::Original;
use crate::blobs::Blobs;
use crate::host::files::Files;
use crate::host::lock;
use crate::host::systemd::UnitState;
use crate::layout::Layout;

/// What a resource has to work with.
pub struct Machine {
    pub layout: Layout,
    pub blobs: Blobs,
    pub files: Files,
    pub reserve: reserve::Reserve,
    /// The resources of the latest target.
    pub wanted: Mutex<Arc<[Resource]>>,
}

impl Machine {
    /// `None` when confined.
    fn unit(&self, unit: &str) -> Result<Option<UnitState>> {
        (!self.layout.is_confined()).then(|| UnitState::of(unit)).transpose()
    }

    /// For [`Kind::is_starting`].
    fn is_starting(&self, unit: &str) -> bool {
        self.unit(unit).is_ok_and(|unit| unit.is_some_and(|unit| unit.is_starting()))
    }

    /// For [`Kind::remark`].
    fn leaves_out(&self, deed: &str) -> Option<String> {
        self.layout.is_confined().then(|| format!("a confined agent does not {deed}"))
    }

    /// Whether the target wants this unit running or stopped, if it says.
    pub fn wants_running(&self, unit: &str) -> Option<bool> {
        lock(&self.wanted).iter().find_map(|resource| match resource {
            Resource::Service(service) if service.unit.as_str() == unit => service.running,
            _ => None,
        })
    }

    /// Whether the target has a file resource for this path, which no other kind may then edit.
    fn has_file(&self, path: &str) -> bool {
        let key = format!("file:{path}");
        lock(&self.wanted).iter().any(|resource| match resource {
            Resource::File(file) => file.path.as_str() == path,
            Resource::Held { key: held, .. } => *held == key,
            _ => false,
        })
    }
}

/// The order in which resources are applied. A later one may need an earlier one to be in place.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Hostname,
    /// One with `before = "packages"`.
    EarlyFile,
    Packages,
    PlainFile,
    TriggeringFile,
    ValidatedFile,
    Sysctl,
    Firewall,
    Service,
    Balancer,
    Keepalived,
}

/// How much a comparison should find out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Summary,
    Diff,
}

#[derive(Debug)]
pub struct Difference {
    pub summary: String,
    pub diff: Option<String>,
    /// Making it good calls for the resource's triggers.
    pub triggers: bool,
}

impl Difference {
    fn new(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), diff: None, triggers: false }
    }

    /// `None` if there are no ways in which it differs.
    fn of(ways: impl IntoIterator<Item = String>) -> Option<Self> {
        let summary = ways.into_iter().collect::<Vec<_>>().join("; ");
        (!summary.is_empty()).then(|| Self::new(summary))
    }
}

/// One version of a resource. Every method may block, and is safe to repeat after a crash at any point.
pub trait Kind {
    fn stage(&self) -> Stage;

    /// The files that it writes. They are watched for drift.
    fn paths(&self) -> Vec<&Path>;

    fn triggers(&self) -> Vec<Trigger> {
        Vec::new()
    }

    fn on_remove(&self) -> OnRemove {
        OnRemove::Restore
    }

    fn is_sensitive(&self) -> bool {
        false
    }

    /// What this agent leaves out of it, for the report.
    fn remark(&self, _machine: &Machine) -> Option<String> {
        None
    }

    /// Whether systemd is starting its unit by itself, so that a difference is nobody's doing.
    fn is_starting(&self, _machine: &Machine) -> bool {
        false
    }

    /// Records what is there before Muster first touches it.
    fn remember(&self, machine: &Machine) -> Result<Original>;

    /// Adds to the record whatever this version touches and earlier ones did not. It is saved before [`Self::apply`].
    fn remember_more(&self, _machine: &Machine, _original: &mut Original) -> Result<()> {
        Ok(())
    }

    /// Drops from the record what only other versions touched, now that this one is in place and has put that back.
    fn forget_rest(&self, _machine: &Machine, _original: &mut Original) {}

    /// `original` is `None` only while the node reports without enforcing.
    fn compare(&self, machine: &Machine, original: Option<&Original>, detail: Detail) -> Result<Option<Difference>>;

    /// Tests a version that has never been applied, before anything is replaced.
    ///
    /// `sensitive` speaks for the whole group, since a program may quote any file that this one includes.
    fn validate(&self, _machine: &Machine, _original: &Original, _sensitive: bool) -> Result<()> {
        Ok(())
    }

    fn apply(&self, machine: &Machine, original: &Original) -> Result<()>;

    /// Finishes [`Self::apply`], after the triggers of the whole group have run.
    fn activate(&self, _machine: &Machine, _sensitive: bool) -> Result<()> {
        Ok(())
    }

    /// What [`Self::restore`] would change.
    fn compare_original(&self, machine: &Machine, original: &Original, detail: Detail) -> Result<Option<Difference>>;

    fn restore(&self, machine: &Machine, original: &Original) -> Result<()>;
}

/// `None` for what is not kept on the machine, or not by this build.
pub fn kind(resource: &Resource) -> Option<&dyn Kind> {
    match resource {
        Resource::Hostname(spec) => Some(spec),
        Resource::File(spec) => Some(spec),
        Resource::Packages(spec) => Some(spec),
        Resource::Sysctl(spec) => Some(spec),
        Resource::Firewall(spec) => Some(spec),
        Resource::Service(spec) => Some(spec),
        Resource::Balancer(spec) => Some(spec),
        Resource::Keepalived(spec) => Some(spec),
        _ => None,
    }
}
