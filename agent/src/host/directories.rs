//! The parent directories that Muster made. Each goes when the last file in it does.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use nix::errno::Errno;
use nix::unistd::{UnlinkatFlags, unlinkat};
use serde::{Deserialize, Serialize};

use super::lock;
use super::place::{Guide, OnlyLook, Place};
use crate::layout::Layout;
use crate::record::{Record, record};

#[derive(Clone, Default, Serialize, Deserialize)]
struct Made {
    created: BTreeSet<PathBuf>,
}

record!(Made, "directories.json");

pub struct Directories {
    layout: Layout,
    made: Mutex<Made>,
}

impl Directories {
    pub fn open(layout: &Layout) -> Result<Self> {
        Ok(Self { layout: layout.clone(), made: Mutex::new(Made::read(layout)?.unwrap_or_default()) })
    }

    /// Removes this directory and those above it, as far as Muster made them and they are empty.
    pub fn prune(&self, lowest: &Path) -> Result<()> {
        for directory in lowest.ancestors() {
            if !lock(&self.made).created.contains(directory) {
                break;
            }
            if let Ok(Some(place)) = Place::find(&self.layout, directory, &OnlyLook)
                && !matches!(place.entry(), Ok(None))
            {
                match unlinkat(&place.directory, &*place.name, UnlinkatFlags::RemoveDir) {
                    Ok(()) | Err(Errno::ENOENT | Errno::ENOTDIR) => {}
                    Err(_) => break,
                }
            }
            self.amend(|created| created.remove(directory))?;
        }
        Ok(())
    }

    /// Forgets this directory and those above it.
    pub fn let_go(&self, lowest: &Path) -> Result<()> {
        self.amend(|created| lowest.ancestors().filter(|directory| created.remove(*directory)).count() > 0)
    }

    pub fn let_go_of_all(&self) -> Result<()> {
        self.amend(|created| !std::mem::take(created).is_empty())
    }

    /// `change` says whether it changed anything.
    fn amend(&self, change: impl FnOnce(&mut BTreeSet<PathBuf>) -> bool) -> Result<()> {
        let mut made = lock(&self.made);
        let mut amended = made.clone();
        if change(&mut amended.created) {
            amended.write(&self.layout)?;
            *made = amended;
        }
        Ok(())
    }
}

impl Guide for Directories {
    fn create(&self, directory: &Path) -> Result<bool> {
        // Power fails after this: the record names a directory that is not there, and the next attempt makes it.
        self.amend(|created| created.insert(directory.to_owned())).map(|()| true)
    }
}
