//! Keeps one file from being managed under two names, such as `/lib/x` and `/usr/lib/x`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, bail};
use muster_shared::desired::ResourceKey;

use crate::host::lock;
use crate::host::place::{OnlyLook, Place};
use crate::layout::Layout;

/// By a path with no symlink on its way: who has it, and under which name.
#[derive(Default)]
pub struct Places(Mutex<HashMap<PathBuf, (ResourceKey, PathBuf)>>);

impl Places {
    /// Fails if another resource has the path under another name, and does not `yield` it.
    pub fn claim(&self, layout: &Layout, key: &str, path: &Path, yields: impl Fn(&str) -> bool) -> Result<()> {
        let real = path.ancestors().find_map(|known| {
            let place = Place::find(layout, known, &OnlyLook).ok()??;
            Some(place.parent.join(path.strip_prefix(known.parent()?).ok()?))
        });
        let Some(real) = real else { return Ok(()) };
        let mut places = lock(&self.0);
        if let Some((_, name)) = places.get(&real).filter(|(holder, name)| name != path && !yields(holder)) {
            bail!(
                "{} is the same file as {}, which Muster manages; keep one of the two",
                path.display(),
                name.display()
            );
        }
        places.insert(real, (key.to_owned(), path.to_owned()));
        Ok(())
    }

    pub fn release(&self, key: &str) {
        lock(&self.0).retain(|_, (holder, _)| holder != key);
    }
}
