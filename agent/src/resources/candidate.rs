//! Shows a validator a file that is not in place yet.
//!
//! The candidate must not lie in the real directory, where an `include *` would pick it up, and yet validators resolve
//! includes relative to it. So it gets its real name in a private likeness of that directory and the one above, whose
//! other entries are symlinks to the real ones.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use muster_shared::blob::Hash;
use muster_shared::desired::Command;

use super::Machine;
use crate::host::process::Process;
use crate::host::shape::{self, Attributes, Source};

const TIMEOUT: Duration = Duration::from_secs(60);
/// Of one directory.
const MAX_NEIGHBOURS: usize = 10_000;

pub struct Candidate<'a> {
    pub path: &'a Path,
    pub source: Source<'a>,
    pub attributes: Attributes,
    pub sensitive: bool,
}

impl Candidate<'_> {
    pub fn validate(&self, machine: &Machine, validator: &Command) -> Result<()> {
        let scratch =
            machine.files.staging()?.join(format!("{:.16}", Hash::of(self.path.as_os_str().as_encoded_bytes())));
        let _ = fs::remove_dir_all(&scratch);
        let verdict = self.stage(machine, &scratch).context("cannot prepare it for validation").and_then(|staged| {
            let staged = staged.to_string_lossy();
            let arguments = validator.arguments.iter().map(|argument| argument.replace("{path}", &staged));
            Process::new(&validator.program.replace("{path}", &staged), arguments, TIMEOUT)
                .in_root(&machine.layout)
                .withhold_output(self.sensitive)
                .kill_leftovers()
                .run()
                .map_err(|error| anyhow!(format!("{error:#}").replace(&*scratch.to_string_lossy(), "")))
                .context("the new version was rejected, and nothing was replaced")
        });
        let _ = fs::remove_dir_all(&scratch);
        verdict.map(drop)
    }

    fn stage(&self, machine: &Machine, scratch: &Path) -> io::Result<PathBuf> {
        let likeness = |path: &Path| scratch.join(path.strip_prefix("/").unwrap_or(path));
        let staged = likeness(self.path);
        fs::create_dir_all(staged.parent().unwrap_or(scratch))?;
        let file = File::create_new(&staged)?;
        shape::copy(self.source.open()?, &file)?;
        self.attributes.give_to(&file)?;
        for directory in self.path.ancestors().skip(1).take(2) {
            let neighbours = fs::read_dir(machine.layout.locate(directory)).into_iter().flatten().flatten();
            for neighbour in neighbours.take(MAX_NEIGHBOURS) {
                match symlink(neighbour.path(), likeness(directory).join(neighbour.file_name())) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(staged)
    }
}
