//! The node's copies of contents, so that it can put a file back with no coordinator.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use muster_shared::blob::{Blob, Hash};
use muster_shared::durable;
use tokio::sync::watch;

use crate::host::lock;
use crate::layout::Layout;

#[derive(Debug, Clone)]
pub struct Blobs {
    directory: PathBuf,
    /// Why the last attempt to get a blob failed. Its watchers also wake when a blob arrives.
    obstacles: watch::Sender<BTreeMap<Hash, String>>,
    /// Those that were there at the last look.
    seen: Arc<Mutex<BTreeSet<Hash>>>,
}

impl Blobs {
    pub fn open(layout: &Layout) -> io::Result<Self> {
        let directory = layout.state("blobs");
        durable::create_directory(&directory)?;
        Ok(Self { directory, obstacles: watch::Sender::default(), seen: Arc::default() })
    }

    /// A file at this path was whole and verified when it was put there.
    pub fn path(&self, hash: Hash) -> PathBuf {
        self.directory.join(hash.to_string())
    }

    /// Where a transfer collects a blob, until [`Self::admit`].
    pub fn partial_path(&self, hash: Hash) -> PathBuf {
        self.path(hash).with_extension("part")
    }

    pub fn has(&self, blob: Blob) -> bool {
        let is_there = fs::metadata(self.path(blob.hash)).is_ok_and(|file| file.len() == blob.size);
        let mut seen = lock(&self.seen);
        if is_there {
            seen.insert(blob.hash)
        } else {
            seen.remove(&blob.hash)
        };
        is_there
    }

    /// [`Self::has`], but with no second look. One that goes missing is found out by the pass that needs it.
    pub fn had(&self, blob: Blob) -> bool {
        let is_seen = lock(&self.seen).contains(&blob.hash);
        is_seen || self.has(blob)
    }

    /// Removes one that the disk has spoilt, so that it is fetched again.
    pub fn discard(&self, hash: Hash) {
        let _ = fs::remove_file(self.path(hash));
        lock(&self.seen).remove(&hash);
    }

    #[cfg(test)]
    pub fn put(&self, content: &[u8]) -> io::Result<Blob> {
        let blob = Blob::of(content);
        if !self.has(blob) {
            durable::replace(&self.path(blob.hash), content, 0o600)?;
            self.set_obstacle(blob.hash, None);
        }
        Ok(blob)
    }

    /// Stores many small blobs. All are written before any is synced, so that the disk can commit them together.
    pub fn put_all(&self, contents: &BTreeMap<Hash, Vec<u8>>) -> io::Result<()> {
        let lacking =
            |(hash, content): &(&Hash, &Vec<u8>)| !self.has(Blob { hash: **hash, size: content.len() as u64 });
        let new: Vec<_> = contents.iter().filter(lacking).collect();
        let draft = |hash: &Hash| self.path(*hash).with_extension("inline");
        let written = (new.iter().try_for_each(|(hash, content)| fs::write(draft(hash), content)))
            .and_then(|()| new.iter().try_for_each(|(hash, _)| File::open(draft(hash))?.sync_all()));
        if let Err(error) = written {
            // On a full disk, give back the room that the drafts took.
            new.iter().for_each(|(hash, _)| _ = fs::remove_file(draft(hash)));
            return Err(io::Error::new(error.kind(), format!("cannot write in {}: {error}", self.directory.display())));
        }
        new.iter().try_for_each(|(hash, _)| fs::rename(draft(hash), self.path(**hash)))?;
        if !new.is_empty() {
            File::open(&self.directory)?.sync_all()?;
            self.obstacles.send_modify(|obstacles| obstacles.retain(|hash, _| !contents.contains_key(hash)));
        }
        Ok(())
    }

    /// Takes in a partial file that the caller has verified and synced.
    pub fn admit(&self, hash: Hash) -> io::Result<()> {
        fs::rename(self.partial_path(hash), self.path(hash))?;
        durable::sync_parent(&self.path(hash))?;
        self.set_obstacle(hash, None);
        Ok(())
    }

    pub fn obstacle(&self, hash: Hash) -> Option<String> {
        self.obstacles.borrow().get(&hash).cloned()
    }

    pub fn set_obstacle(&self, hash: Hash, obstacle: Option<String>) {
        self.obstacles.send_modify(|obstacles| {
            match obstacle {
                Some(obstacle) => obstacles.insert(hash, obstacle),
                None => obstacles.remove(&hash),
            };
        });
    }

    /// Wakes when a blob arrives or meets an obstacle.
    pub fn changes(&self) -> watch::Receiver<BTreeMap<Hash, String>> {
        self.obstacles.subscribe()
    }

    /// Removes every other blob, whole or partial.
    pub fn retain(&self, keep: &BTreeSet<Hash>) -> io::Result<()> {
        self.obstacles.send_if_modified(|obstacles| {
            obstacles.retain(|hash, _| keep.contains(hash));
            false
        });
        lock(&self.seen).retain(|hash| keep.contains(hash));
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            let hash = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
            if hash.is_some_and(|hash| !keep.contains(&hash)) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_is_looked_for_once_until_it_is_known_to_have_gone() {
        let root = tempfile::tempdir().unwrap();
        let blobs = Blobs::open(&Layout::new(Some(root.path().into()))).unwrap();
        let [lost, spoilt, old] = [b"a", b"b", b"c"].map(|content| blobs.put(content).unwrap());
        assert!(blobs.had(lost) && blobs.had(spoilt) && blobs.had(old));
        fs::remove_file(blobs.path(lost.hash)).unwrap();
        blobs.discard(spoilt.hash);
        blobs.retain(&[lost.hash, spoilt.hash].into()).unwrap();
        assert_eq!([lost, spoilt, old].map(|blob| blobs.had(blob)), [true, false, false]);
        assert!(!blobs.has(lost) && !blobs.had(lost));
    }
}
