//! A file with a given content, mode and owner.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, anyhow};
use muster_shared::blob::Blob;
use muster_shared::desired::{FileSpec, OnRemove, Trigger};
use nix::unistd::geteuid;

use super::candidate::Candidate;
use super::{Detail, Difference, Kind, Machine, Original, Stage};
use crate::host::shape::{ACL, Attributes, Shape, Source};
use crate::host::{accounts, files};

impl Kind for FileSpec {
    fn stage(&self) -> Stage {
        match self {
            Self { before_packages: true, .. } => Stage::EarlyFile,
            Self { validate: Some(_), .. } => Stage::ValidatedFile,
            _ if self.triggers.is_empty() => Stage::PlainFile,
            _ => Stage::TriggeringFile,
        }
    }

    fn paths(&self) -> Vec<&Path> {
        vec![self.path.as_path()]
    }

    fn triggers(&self) -> Vec<Trigger> {
        self.triggers.clone()
    }

    fn on_remove(&self) -> OnRemove {
        self.on_remove
    }

    fn is_sensitive(&self) -> bool {
        self.sensitive
    }

    fn remark(&self, machine: &Machine) -> Option<String> {
        let on_units = self.triggers.iter().filter(|trigger| !matches!(trigger, Trigger::Run(_)));
        let mut left_out: Vec<_> = on_units.map(Trigger::to_string).collect();
        if !sets_owners(machine) && (self.owner.is_some() || self.group.is_some()) {
            left_out.push("change its owner".to_owned());
        }
        machine.leaves_out(&left_out.join(" or ")).filter(|_| !left_out.is_empty())
    }

    fn remember(&self, machine: &Machine) -> Result<Original> {
        let mut original = Original::default();
        original.save_file(machine, "file", self.path.as_path())?;
        Ok(original)
    }

    fn compare(&self, machine: &Machine, original: Option<&Original>, detail: Detail) -> Result<Option<Difference>> {
        let wanted = Shape::File { content: self.content, attributes: attributes(self, machine, original)? };
        compare(machine, self.path.as_path(), &wanted, Source::Stored(&machine.blobs.path(self.content.hash)), detail)
    }

    fn validate(&self, machine: &Machine, original: &Original, sensitive: bool) -> Result<()> {
        let Some(validator) = &self.validate else { return Ok(()) };
        let attributes = attributes(self, machine, Some(original))?;
        let stored = machine.blobs.path(self.content.hash);
        Candidate { path: self.path.as_path(), source: Source::Stored(&stored), attributes, sensitive }
            .validate(machine, validator)
            .map_err(|error| {
                // A copy that the disk has spoilt would be rejected for ever.
                if File::open(&stored).and_then(Blob::of_reader).is_ok_and(|found| found != self.content) {
                    machine.blobs.discard(self.content.hash);
                    return anyhow!("the agent's copy of it is damaged, and is fetched again");
                }
                error
            })
    }

    fn apply(&self, machine: &Machine, original: &Original) -> Result<()> {
        put_blob(machine, self.path.as_path(), self.content, attributes(self, machine, Some(original))?)
    }

    fn compare_original(&self, machine: &Machine, original: &Original, detail: Detail) -> Result<Option<Difference>> {
        original.compare_file(machine, self.path.as_path(), detail)
    }

    fn restore(&self, machine: &Machine, original: &Original) -> Result<()> {
        original.restore_file(machine, self.path.as_path())
    }
}

/// A confined agent needs no privileges, and without them it cannot give a file away.
fn sets_owners(machine: &Machine) -> bool {
    !machine.layout.is_confined() || geteuid().is_root()
}

fn attributes(spec: &FileSpec, machine: &Machine, original: Option<&Original>) -> Result<Attributes> {
    let mut attributes = Original::attributes(original, machine, spec.path.as_path(), spec.sensitive)?;
    if let Some(mode) = spec.mode {
        attributes.mode = mode & 0o7777;
        // An inherited ACL would let in more people than the mode says.
        attributes.extended.remove(ACL);
    }
    let inherited_owner = (attributes.uid, attributes.gid);
    if let Some(owner) = spec.owner.as_ref().filter(|_| sets_owners(machine)) {
        attributes.uid = accounts::user_id(&machine.layout, owner)?;
    }
    if let Some(group) = spec.group.as_ref().filter(|_| sets_owners(machine)) {
        attributes.gid = accounts::group_id(&machine.layout, group)?;
    }
    if spec.mode.is_none() && inherited_owner != (attributes.uid, attributes.gid) {
        // As with chown: whoever set these bits did not have the new owner's rights to give.
        attributes.mode &= !0o6000;
    }
    Ok(attributes)
}

pub(super) fn compare(
    machine: &Machine,
    path: &Path,
    wanted: &Shape,
    source: Source,
    detail: Detail,
) -> Result<Option<Difference>> {
    let Some(summary) = machine.files.compare(path, wanted)? else { return Ok(None) };
    let diff = if detail == Detail::Diff { machine.files.diff(path, wanted, source)? } else { None };
    Ok(Some(Difference { summary, diff, triggers: true }))
}

/// Of a file whose text Muster makes.
pub(super) fn shape_of(text: &str) -> Shape {
    Shape::File { content: Blob::of(text.as_bytes()), attributes: Attributes::of_new_file() }
}

fn put_blob(machine: &Machine, path: &Path, content: Blob, attributes: Attributes) -> Result<()> {
    let stored = machine.blobs.path(content.hash);
    machine.files.put(path, &Shape::File { content, attributes }, Source::Stored(&stored)).inspect_err(|error| {
        if files::kind_of(error) == Some(ErrorKind::InvalidData) {
            machine.blobs.discard(content.hash);
        }
    })
}
