//! What lets the coordinator tell this machine's next session from that of a copy of it.

use std::os::unix::fs::MetadataExt;

use muster_shared::blob::Hash;

use crate::layout::{Layout, STATE_DIR};
use crate::membership::Identity;

/// What a process remembers from one attempt to the next. It is never stored, so no copy of the disk has it.
#[derive(Default)]
pub struct Recall {
    pub ticket: Option<u64>,
    pub was_refused: bool,
    /// The last certificate that was rejected, and its successor, which a full disk may not have taken.
    pub renewal: Option<(Vec<u8>, Vec<u8>)>,
}

impl Recall {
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
