//! Where things are on a node, with or without `--root`.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use muster_shared::durable;

/// Everything that the agent stores lies under this directory, which only its owner can enter.
pub const STATE_DIR: &str = "/var/lib/muster-agent";

#[derive(Debug, Clone)]
pub struct Layout {
    confinement: Option<PathBuf>,
    is_simulated: bool,
}

impl Layout {
    /// `root` is the absolute directory given with `--root`.
    pub fn new(root: Option<PathBuf>) -> Self {
        Self { confinement: root, is_simulated: false }
    }

    /// A confined host that shares its process with thousands. Nothing but its agent changes it.
    pub fn simulated(root: PathBuf) -> Self {
        Self { confinement: Some(root), is_simulated: true }
    }

    pub fn is_simulated(&self) -> bool {
        self.is_simulated
    }

    /// A confined agent touches nothing outside its root, and no system service.
    pub fn is_confined(&self) -> bool {
        self.confinement.is_some()
    }

    pub fn root(&self) -> &Path {
        self.confinement.as_deref().unwrap_or(Path::new("/"))
    }

    /// Where an absolute path of the node lies for this process.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.root().join(path.strip_prefix("/").unwrap_or(path))
    }

    /// A file or directory in the state directory.
    pub fn state(&self, name: impl AsRef<Path>) -> PathBuf {
        self.locate(STATE_DIR).join(name)
    }

    /// Makes the state directory, and closes it to other users.
    pub fn prepare(&self) -> anyhow::Result<()> {
        let directory = self.locate(STATE_DIR);
        let made = (|| {
            if !directory.try_exists()? {
                DirBuilder::new().recursive(true).mode(0o755).create(&directory)?;
                durable::sync_parent(&directory)?;
            }
            if fs::metadata(&directory)?.permissions().mode() & 0o077 != 0 {
                fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
            }
            fs::read_dir(&directory).map(drop)
        })();
        made.with_context(|| format!("cannot use {} (without root, give --root DIR)", directory.display()))
    }

    /// Durably removes a file of the state directory, and says whether it was there.
    pub fn forget(&self, name: &str) -> anyhow::Result<bool> {
        let path = self.state(name);
        // A crash may have left a draft, with the same secrets.
        let _ = fs::remove_file(path.with_added_extension("new"));
        Ok(durable::remove(&path)?)
    }
}
