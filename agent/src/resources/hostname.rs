//! The machine's name: live, in `/etc/hostname` and in `/etc/hosts`.
//!
//! systemd-hostnamed, systemd-networkd and NetworkManager all let a name in `/etc/hostname` win over one from DHCP.
//! cloud-init does not, and is told to keep off.

pub(crate) mod hosts;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use muster_shared::blob::Blob;
use muster_shared::desired::HostnameSpec;
use nix::unistd::{gethostname, sethostname};

use self::hosts::hosts_with;
use super::note::LIVE;
use super::{Detail, Difference, Kind, Machine, Original, Stage, file};
use crate::host::files::read_small;
use crate::host::shape::{Attributes, Shape, Source};

const HOSTNAME: &str = "/etc/hostname";
const HOSTS: &str = "/etc/hosts";
const CLOUD_INIT: &str = "/etc/cloud/cloud.cfg.d/99-muster-hostname.cfg";
const CLOUD_INIT_TEXT: &str = "# Muster names this machine.\npreserve_hostname: true\nmanage_etc_hosts: false\n";

/// A file that must get other content.
struct Edit {
    path: PathBuf,
    content: Vec<u8>,
    attributes: Attributes,
}

impl Edit {
    /// `change` is given the present content, which is empty if there is no file.
    fn of(machine: &Machine, path: &Path, change: impl FnOnce(&[u8]) -> Vec<u8>) -> Result<Option<Self>> {
        let found = read_small(machine.files.find(path)?, path)?;
        let (old, attributes) = found.unwrap_or_else(|| (Vec::new(), Attributes::of_new_file()));
        let content = change(&old);
        Ok((content != old).then(|| Self { path: path.to_owned(), content, attributes }))
    }

    fn of_hosts(machine: &Machine, names: &[String]) -> Result<Option<Self>> {
        if machine.has_file(HOSTS) {
            return Ok(None);
        }
        // If it is a symlink, the other lines are in the file that it leads to.
        let path = Path::new(HOSTS).canonicalize().unwrap_or_else(|_| HOSTS.into());
        Self::of(machine, &path, |hosts| hosts_with(hosts, names))
    }

    fn shape(&self) -> Shape {
        match self.content.as_slice() {
            [] => Shape::Absent,
            content => Shape::File { content: Blob::of(content), attributes: self.attributes.clone() },
        }
    }

    fn compare(&self, machine: &Machine, detail: Detail) -> Result<(&Path, Option<Difference>)> {
        Ok((&self.path, file::compare(machine, &self.path, &self.shape(), Source::Bytes(&self.content), detail)?))
    }

    fn make(&self, machine: &Machine) -> Result<()> {
        machine.files.put(&self.path, &self.shape(), Source::Bytes(&self.content))
    }
}

impl Kind for HostnameSpec {
    fn stage(&self) -> Stage {
        Stage::Hostname
    }

    fn paths(&self) -> Vec<&Path> {
        [HOSTNAME, HOSTS, CLOUD_INIT].map(Path::new).into()
    }

    fn remember(&self, machine: &Machine) -> Result<Original> {
        let mut original = Original::default();
        original.save_file(machine, "hostname", HOSTNAME.as_ref())?;
        if let Some(live) = live_name(machine)? {
            original.save_file(machine, "hostname", CLOUD_INIT.as_ref())?;
            original.notes.insert(LIVE.to_owned(), live.into());
        }
        Ok(original)
    }

    fn compare(&self, machine: &Machine, original: Option<&Original>, detail: Detail) -> Result<Option<Difference>> {
        let edits = edits(self, machine, original)?;
        let files = edits.iter().map(|edit| edit.compare(machine, detail)).collect::<Result<_>>()?;
        Ok(combine(live_name(machine)?, Some(self.name.as_str()), files))
    }

    fn apply(&self, machine: &Machine, original: &Original) -> Result<()> {
        // The files go first, so that the name resolves by the time that programs see it.
        edits(self, machine, Some(original))?.iter().try_for_each(|edit| edit.make(machine))?;
        set_live_name(machine, self.name.as_str())
    }

    fn compare_original(&self, machine: &Machine, original: &Original, detail: Detail) -> Result<Option<Difference>> {
        let hosts = if machine.layout.is_confined() { None } else { Edit::of_hosts(machine, &[])? };
        let mut files = Vec::new();
        for path in [HOSTNAME, CLOUD_INIT].map(Path::new) {
            files.push((path, original.compare_file(machine, path, detail)?));
        }
        files.extend(hosts.as_ref().map(|edit| edit.compare(machine, detail)).transpose()?);
        Ok(combine(live_name(machine)?, former_name(original), files))
    }

    fn restore(&self, machine: &Machine, original: &Original) -> Result<()> {
        original.restore_file(machine, HOSTNAME.as_ref())?;
        let Some(former) = former_name(original) else { return Ok(()) };
        set_live_name(machine, former)?;
        original.restore_file(machine, CLOUD_INIT.as_ref())?;
        Edit::of_hosts(machine, &[])?.map_or(Ok(()), |edit| edit.make(machine))
    }
}

fn edits(spec: &HostnameSpec, machine: &Machine, original: Option<&Original>) -> Result<Vec<Edit>> {
    let name = spec.name.as_str();
    let mut edits = Vec::from_iter(Edit::of(machine, HOSTNAME.as_ref(), |old| {
        let says_so = crate::facts::static_hostname(&String::from_utf8_lossy(old)) == Some(name);
        if says_so { old.to_vec() } else { format!("{name}\n").into() }
    })?);
    let Some(live) = live_name(machine)? else { return Ok(edits) };

    // A machine that came with this name resolves it somehow, and a line for loopback could break what relies on that.
    if original.and_then(former_name).unwrap_or(&live) == name && spec.domain.is_none() {
        edits.extend(Edit::of_hosts(machine, &[])?);
        return Ok(edits);
    }
    edits.extend(Edit::of_hosts(machine, &names(spec))?);
    if Path::new(CLOUD_INIT).parent().is_some_and(Path::is_dir) {
        edits.extend(Edit::of(machine, CLOUD_INIT.as_ref(), |_| CLOUD_INIT_TEXT.into())?);
    }
    Ok(edits)
}

/// The canonical name first.
fn names(spec: &HostnameSpec) -> Vec<String> {
    let name = spec.name.to_string();
    match &spec.domain {
        Some(domain) if !name.ends_with(&format!(".{domain}")) => vec![format!("{name}.{domain}"), name],
        _ => vec![name],
    }
}

fn combine(live: Option<String>, wanted: Option<&str>, files: Vec<(&Path, Option<Difference>)>) -> Option<Difference> {
    let renamed = live.zip(wanted).filter(|(live, wanted)| live != wanted);
    let mut ways = Vec::from_iter(renamed.map(|(live, wanted)| format!("the machine is named {live}, not {wanted}")));
    let mut diff = String::new();
    for (path, difference) in files {
        let Some(difference) = difference else { continue };
        ways.push(format!("{}: {}", path.display(), difference.summary));
        diff.extend(difference.diff.map(|hunks| format!("--- {}\n{hunks}", path.display())));
    }
    let diff = Some(diff).filter(|diff| !diff.is_empty());
    Difference::of(ways).map(|difference| Difference { diff, ..difference })
}

fn former_name(original: &Original) -> Option<&str> {
    original.notes.get(LIVE)?.as_str()
}

/// `None` when confined: the kernel's name is not that node's.
fn live_name(machine: &Machine) -> Result<Option<String>> {
    if machine.layout.is_confined() {
        return Ok(None);
    }
    Ok(Some(gethostname().context("cannot read the hostname")?.to_string_lossy().into_owned()))
}

fn set_live_name(machine: &Machine, name: &str) -> Result<()> {
    match live_name(machine)? {
        Some(live) if live != name => sethostname(name).context("cannot set the hostname"),
        _ => Ok(()),
    }
}
