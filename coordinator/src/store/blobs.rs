//! File contents and agent binaries, one file each, named by hash.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use muster_shared::blob::{Blob, Hash};
use muster_shared::durable;
use tempfile::NamedTempFile;

/// Their place in a state directory.
pub const DIRECTORY: &str = "blobs";
/// How long an upload that no revision uses is kept, so that a saved plan can still be applied.
pub const UNUSED_GRACE: Duration = Duration::from_secs(7 * 86_400);

#[derive(Debug, Clone)]
pub struct Blobs {
    directory: PathBuf,
}

/// A blob on its way in. It vanishes unless it is finished.
pub struct Upload {
    blobs: Blobs,
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

impl Blobs {
    pub fn open(directory: &Path) -> io::Result<Self> {
        // Uploads that a crash cut short.
        let drafts = directory.join("drafts");
        // The directory stays, because a full disk may not have it made again.
        fs::create_dir_all(&drafts)?;
        fs::read_dir(drafts)?.try_for_each(|draft| fs::remove_file(draft?.path()))?;
        Ok(Self { directory: directory.to_owned() })
    }

    pub fn path(&self, hash: Hash) -> PathBuf {
        self.directory.join(hash.to_string())
    }

    /// Deltas are named after their target, and so are collected with it.
    pub fn delta_path(&self, target: Hash, base: Hash) -> PathBuf {
        self.path(target).with_extension(format!("from-{base}"))
    }

    pub fn has(&self, blob: Blob) -> bool {
        fs::metadata(self.path(blob.hash)).is_ok_and(|file| file.len() == blob.size)
    }

    /// Starts a blob's grace anew, and says whether it is there and whole. One that is not is uploaded again.
    pub fn renew(&self, blob: Blob) -> bool {
        let Ok(file) = File::open(self.path(blob.hash)) else { return false };
        if Blob::of_reader(&file).ok() != Some(blob) {
            tracing::warn!("{} is damaged, and is replaced by the next upload of it", self.path(blob.hash).display());
            return false;
        }
        file.set_modified(SystemTime::now()).is_ok()
    }

    pub fn read(&self, hash: Hash) -> io::Result<Vec<u8>> {
        let content = fs::read(self.path(hash))?;
        if Hash::of(&content) != hash {
            let why =
                format!("{} is damaged; `muster apply` or `release add` uploads it again", self.path(hash).display());
            tracing::error!("{why}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        Ok(content)
    }

    pub fn upload(&self) -> io::Result<Upload> {
        let file = NamedTempFile::new_in(self.directory.join("drafts"))?;
        Ok(Upload { blobs: self.clone(), file, hasher: blake3::Hasher::new() })
    }

    pub fn put(&self, content: &[u8]) -> io::Result<Blob> {
        let blob = Blob::of(content);
        if self.renew(blob) {
            return Ok(blob);
        }
        let mut upload = self.upload()?;
        upload.write(content)?;
        upload.finish()
    }

    /// Removes what is not `used`: at once if it is `spent`, else when its grace is over.
    pub fn collect(&self, used: &BTreeSet<Hash>, spent: &BTreeSet<Hash>) -> io::Result<()> {
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            let path = entry.path();
            let Some(hash) = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok()) else { continue };
            let is_old = || Some(entry.metadata().ok()?.modified().ok()?.elapsed().ok()? > UNUSED_GRACE);
            if !used.contains(&hash) && (spent.contains(&hash) || is_old() == Some(true)) {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

impl Upload {
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.file.write_all(bytes)
    }

    pub fn so_far(&self) -> Blob {
        Blob { hash: self.hasher.finalize().into(), size: self.hasher.count() }
    }

    pub fn finish(self) -> io::Result<Blob> {
        let blob = self.so_far();
        let path = self.blobs.path(blob.hash);
        self.file.as_file().sync_all()?;
        self.file.persist(&path)?;
        durable::sync_parent(&path)?;
        Ok(blob)
    }
}
