//! What one attempt at a session leaves for the next, and what tells this machine from a copy of it.

use std::os::unix::fs::MetadataExt;

use muster_shared::blob::Hash;
use muster_shared::names::Endpoint;

use crate::layout::{Layout, STATE_DIR};
use crate::membership::Identity;

/// What a process remembers from one attempt to the next. It is never stored, so no copy of the disk has it.
#[derive(Default)]
pub struct Recall {
    pub ticket: Option<u64>,
    pub was_refused: bool,
    /// The last attempt brought no welcome.
    pub is_lost: bool,
    /// The last certificate that was rejected, and its successor, which a full disk may not have taken.
    pub renewal: Option<(Vec<u8>, Vec<u8>)>,
}

impl Recall {
    /// Former addresses are mostly dead, so they are tried only once the others have failed.
    pub fn addresses(&self, identity: &Identity) -> Vec<Endpoint> {
        let former = identity.formerly_advertised.iter().filter(|_| self.is_lost).cloned();
        identity.all_addresses().into_iter().chain(former).collect()
    }

    pub fn certificate<'a>(&'a self, identity: &'a Identity) -> &'a [u8] {
        match &self.renewal {
            Some((rejected, successor)) if *rejected == identity.certificate => successor,
            _ => &identity.certificate,
        }
    }
}

/// See [`muster_shared::wire::Greeting::seat`]. Confined agents and containers may share a boot, but not a directory.
pub fn seat(layout: &Layout, boot_id: &str) -> Hash {
    let directory = layout.locate(STATE_DIR).metadata().map(|found| (found.dev(), found.ino()));
    let (device, inode) = directory.unwrap_or_default();
    Hash::of(&[boot_id.as_bytes(), &device.to_be_bytes(), &inode.to_be_bytes()].concat())
}
