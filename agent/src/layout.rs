//! Where things are on a node, with or without `--root`.

use std::path::{Path, PathBuf};

/// Everything that the agent stores lies under this directory, which only its owner can enter.
pub const STATE_DIR: &str = "/var/lib/muster-agent";

#[derive(Debug, Clone)]
pub struct Layout {
    confinement: Option<PathBuf>,
}

impl Layout {
    /// `root` is the absolute directory given with `--root`.
    pub fn new(root: Option<PathBuf>) -> Self {
        Self { confinement: root }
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
}
