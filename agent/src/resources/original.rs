//! What was on the machine before Muster, so that it can be put back.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use muster_shared::blob::{Blob, Hash};
use muster_shared::durable;
use serde::{Deserialize, Serialize};

use super::{Detail, Difference, Machine};
use crate::host::files::{self, Found};
use crate::host::shape::{self, Attributes, Shape, Source};
use crate::layout::Layout;
use crate::record::set_aside;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Original {
    files: BTreeMap<PathBuf, Saved>,
    /// Whatever else a kind needs to know, such as whether a service ran.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub notes: BTreeMap<String, serde_json::Value>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Saved {
    shape: Shape,
    /// The name of the content's copy in the directory of originals.
    copy: Hash,
}

impl Saved {
    fn copy_path(&self, layout: &Layout) -> PathBuf {
        layout.state("originals").join(self.copy.to_string())
    }
}

impl Original {
    /// `owner` keeps the copies of two kinds apart while a path passes from one to the other.
    pub fn save_file(&mut self, machine: &Machine, owner: &str, path: &Path) -> Result<()> {
        let mut saved =
            Saved { shape: Shape::Absent, copy: Hash::of(format!("{owner}:{}", path.display()).as_bytes()) };
        match machine.files.find(path)? {
            Found::Absent => {}
            Found::Symlink { target, uid, gid } => saved.shape = Shape::Symlink { target, uid, gid },
            Found::File(file, metadata) => {
                let copy_path = saved.copy_path(&machine.layout);
                let draft = copy_path.with_added_extension("new");
                let keep = || {
                    durable::create_directory(&machine.layout.state("originals"))?;
                    let copy = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
                    let content = shape::copy(&file, &copy)?;
                    copy.sync_all()?;
                    // If its ledger entry was lost, an earlier copy is the only one of the true original.
                    if File::open(&copy_path).and_then(Blob::of_reader).is_ok_and(|earlier| earlier != content) {
                        set_aside(&copy_path)?;
                    }
                    fs::rename(&draft, &copy_path)?;
                    // Power fails here: no ledger entry names the copy yet, and the next attempt replaces it.
                    durable::sync_parent(&copy_path).map(|()| content)
                };
                let content = keep()
                    .inspect_err(|_| _ = fs::remove_file(&draft))
                    .with_context(|| format!("cannot keep a copy of {}", path.display()))?;
                saved.shape = Shape::File { content, attributes: Attributes::of(&file, &metadata) };
            }
        }
        self.files.insert(path.to_owned(), saved);
        Ok(())
    }

    /// What a file at this path has, unless its resource says otherwise.
    pub fn attributes(original: Option<&Self>, machine: &Machine, path: &Path, sensitive: bool) -> Result<Attributes> {
        let inherited = match original.and_then(|original| original.files.get(path)) {
            Some(Saved { shape: Shape::File { attributes, .. }, .. }) => Some(attributes.clone()),
            Some(_) => None,
            None => match machine.files.find(path)? {
                Found::File(file, metadata) => Some(Attributes::of(&file, &metadata)),
                _ => None,
            },
        };
        let new = Attributes::of_new_file();
        let new = if sensitive { Attributes { mode: 0o600, ..new } } else { new };
        Ok(inherited.map_or(new, Attributes::inherited))
    }

    pub fn compare_file(&self, machine: &Machine, path: &Path, detail: Detail) -> Result<Option<Difference>> {
        let Some(saved) = self.files.get(path) else { return Ok(None) };
        let copy = saved.copy_path(&machine.layout);
        let mut difference = super::file::compare(machine, path, &saved.shape, Source::Stored(&copy), detail)?;
        if let (Some(difference), Shape::File { .. }) = (&mut difference, &saved.shape) {
            difference.summary = "its original would be put back".to_owned();
        }
        Ok(difference)
    }

    pub fn restore_file(&self, machine: &Machine, path: &Path) -> Result<()> {
        let Some(saved) = self.files.get(path) else { return Ok(()) };
        let copy = saved.copy_path(&machine.layout);
        machine.files.put(path, &saved.shape, Source::Stored(&copy)).map_err(|error| {
            let is_lost = matches!(saved.shape, Shape::File { .. })
                && (files::kind_of(&error) == Some(ErrorKind::InvalidData) || !copy.exists());
            let step = "restore it from a backup, or apply the file again with on_remove = \"keep\" and then drop it";
            if is_lost { anyhow!("{error:#}; that original is {}: {step}", copy.display()) } else { error }
        })
    }

    /// Of all the files' contents.
    pub fn size(&self) -> u64 {
        self.files
            .values()
            .map(|saved| if let Shape::File { content, .. } = saved.shape { content.size } else { 0 })
            .sum()
    }

    /// Deletes the copies. No ledger entry may name them any more.
    pub fn discard(&self, layout: &Layout) {
        for saved in self.files.values() {
            let _ = fs::remove_file(saved.copy_path(layout));
        }
    }
}
