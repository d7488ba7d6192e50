//! What can be at a managed path: as it is found, as it is wanted, and as the ledger remembers it.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use muster_shared::blob::Blob;
use nix::unistd::{getegid, geteuid};
use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};
use serde::{Deserialize, Serialize};

pub const SELINUX_LABEL: &str = "security.selinux";
pub const ACL: &str = "system.posix_acl_access";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    Absent,
    File { content: Blob, attributes: Attributes },
    Symlink { target: PathBuf, uid: u32, gid: u32 },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Set when a file is written, but never compared. So is `modified`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub extended: BTreeMap<String, Vec<u8>>,
    #[serde(default)]
    pub modified: Option<SystemTime>,
}

impl Attributes {
    pub fn of_new_file() -> Self {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        Self { mode: 0o644, uid, gid, extended: BTreeMap::new(), modified: None }
    }

    pub fn of(file: &File, metadata: &Metadata) -> Self {
        Self {
            mode: metadata.mode() & 0o7777,
            uid: metadata.uid(),
            gid: metadata.gid(),
            extended: extended_attributes(file),
            modified: metadata.modified().ok().filter(|time| *time >= SystemTime::UNIX_EPOCH),
        }
    }

    /// What other content inherits from a file. Capabilities and signatures belong to the content that they came with.
    pub fn inherited(mut self) -> Self {
        self.extended.retain(|name, _| name == SELINUX_LABEL || name == ACL || name.starts_with("user."));
        Self { modified: None, ..self }
    }

    pub fn give_to(&self, file: &File) -> io::Result<()> {
        // A change of owner clears the setuid bit and capabilities, and an ACL sets the mode: hence this order.
        std::os::unix::fs::fchown(file, Some(self.uid), Some(self.gid))?;
        for (name, value) in &self.extended {
            match fsetxattr(file, name.as_str(), value, XattrFlags::empty()) {
                // Without its ACL, the file's group would get the rights of the ACL's mask.
                Err(error) if name == ACL => return Err(error.into()),
                Err(error) => tracing::warn!("cannot keep the extended attribute {name:?}: {error}"),
                Ok(()) => {}
            }
        }
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(self.mode))?;
        self.modified.map_or(Ok(()), |time| file.set_modified(time))
    }
}

/// Empty on a file system that has none.
fn extended_attributes(file: &File) -> BTreeMap<String, Vec<u8>> {
    // The kernel's limit for both the list and a value.
    const MOST: usize = 64 << 10;
    let mut names = Vec::with_capacity(MOST);
    let _ = flistxattr(file, rustix::buffer::spare_capacity(&mut names));
    let read = |name: &[u8]| {
        let name = str::from_utf8(name).ok().filter(|name| !name.is_empty())?;
        let mut value = Vec::with_capacity(MOST);
        fgetxattr(file, name, rustix::buffer::spare_capacity(&mut value)).ok()?;
        value.shrink_to_fit();
        Some((name.to_owned(), value))
    };
    names.split(|byte| *byte == 0).filter_map(read).collect()
}

/// Where the content of a [`Shape::File`] is to be had.
#[derive(Debug, Clone, Copy)]
pub enum Source<'a> {
    Stored(&'a Path),
    Bytes(&'a [u8]),
}

impl<'a> Source<'a> {
    pub fn open(self) -> io::Result<Box<dyn Read + 'a>> {
        match self {
            Self::Bytes(bytes) => Ok(Box::new(bytes)),
            Self::Stored(path) => match File::open(path) {
                Ok(file) => Ok(Box::new(file)),
                Err(error) => {
                    Err(io::Error::other(format!("cannot read the agent's copy {}: {error}", path.display())))
                }
            },
        }
    }
}

/// Copies in constant memory, and says what went through.
pub fn copy(mut from: impl Read, mut to: impl io::Write) -> io::Result<Blob> {
    let mut hasher = blake3::Hasher::new();
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(Blob { hash: hasher.finalize().into(), size: hasher.count() }),
            Ok(count) => {
                hasher.update(&buffer[..count]);
                to.write_all(&buffer[..count])?;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
