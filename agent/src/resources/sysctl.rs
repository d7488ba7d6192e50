//! A kernel setting: live, and in a file that sets it at boot.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use muster_shared::desired::SysctlSpec;

use super::note::VALUE;
use super::{Detail, Difference, Kind, Machine, Original, Stage, file};
use crate::host::shape::Source;

impl Kind for SysctlSpec {
    fn stage(&self) -> Stage {
        Stage::Sysctl
    }

    fn paths(&self) -> Vec<&Path> {
        vec![self.file.as_path()]
    }

    fn remark(&self, machine: &Machine) -> Option<String> {
        machine.leaves_out("touch the kernel's settings")
    }

    fn remember(&self, machine: &Machine) -> Result<Original> {
        let mut original = Original::default();
        original.notes.extend(live(self, machine)?.map(|value| (VALUE.to_owned(), value.into())));
        original.save_file(machine, "sysctl", self.file.as_path())?;
        Ok(original)
    }

    fn compare(&self, machine: &Machine, _: Option<&Original>, _: Detail) -> Result<Option<Difference>> {
        let of_kernel = live(self, machine)?.filter(|value| *value != self.value);
        let of_file = machine.files.compare(self.file.as_path(), &file::shape_of(&text(self)))?;
        let of_kernel = of_kernel.map(|value| format!("it is {value:?}, not {:?}", self.value));
        Ok(Difference::of(of_kernel.into_iter().chain(of_file.map(|how| format!("{}: {how}", self.file)))))
    }

    /// The kernel goes first, so that a value which it refuses is never stored.
    fn apply(&self, machine: &Machine, _: &Original) -> Result<()> {
        set(self, machine, &self.value)?;
        let text = text(self);
        machine.files.put(self.file.as_path(), &file::shape_of(&text), Source::Bytes(text.as_bytes()))
    }

    fn compare_original(&self, machine: &Machine, original: &Original, detail: Detail) -> Result<Option<Difference>> {
        let values = before(original).zip(live(self, machine).ok().flatten()).filter(|(was, is)| was != is);
        let of_file = original.compare_file(machine, self.file.as_path(), detail)?;
        Ok(Difference::of(values.map(|(was, _)| format!("it would be {was:?} again"))).or(of_file))
    }

    fn restore(&self, machine: &Machine, original: &Original) -> Result<()> {
        original.restore_file(machine, self.file.as_path())?;
        // Some settings go only one way, and some go with their interface. The next boot starts afresh.
        if let Some(Err(error)) = before(original).map(|value| set(self, machine, value)) {
            tracing::warn!("{} does not get its old value back: {error:#}", self.name);
        }
        Ok(())
    }
}

fn before(original: &Original) -> Option<&str> {
    original.notes.get(VALUE)?.as_str()
}

fn text(spec: &SysctlSpec) -> String {
    format!("# Set by Muster.\n{} = {}\n", spec.name, spec.value)
}

fn path(spec: &SysctlSpec) -> Result<PathBuf> {
    Ok(Path::new("/proc/sys").join(SysctlSpec::relative_path(&spec.name)?))
}

/// With one space between its parts. `None` when confined.
fn live(spec: &SysctlSpec, machine: &Machine) -> Result<Option<String>> {
    if machine.layout.is_confined() {
        return Ok(None);
    }
    let read = fs::read_to_string(path(spec)?);
    let is_unknown = read.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    ensure!(!is_unknown, "this kernel has no {}; is it misspelt, or is its module or interface missing?", spec.name);
    let value = read.with_context(|| format!("cannot read {}", spec.name))?;
    Ok(Some(value.split_whitespace().collect::<Vec<_>>().join(" ")))
}

fn set(spec: &SysctlSpec, machine: &Machine, value: &str) -> Result<()> {
    if live(spec, machine)?.is_none_or(|live| live == value) {
        return Ok(());
    }
    // One write: the kernel reads a second one as another value.
    (File::options().write(true).open(path(spec)?))
        .and_then(|mut file| file.write(format!("{value}\n").as_bytes()))
        .with_context(|| format!("the kernel refuses {} = {value}", spec.name))?;
    let taken = live(spec, machine)?.unwrap_or_default();
    ensure!(taken == value, "the kernel makes {taken:?} of {} = {value}; write the value as it does", spec.name);
    Ok(())
}
