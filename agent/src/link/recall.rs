//! What one attempt at a session leaves for the next, and what tells this machine from a copy of it.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::names::Endpoint;
use tokio::time::Instant;

use crate::layout::{Layout, STATE_DIR};
use crate::membership::Identity;

/// Those are mostly dead, and may be a retired host's, so a coordinator that only restarts has time to be back.
const BEFORE_FORMER_ADDRESSES: Duration = Duration::from_secs(5);

/// What a process remembers from one attempt to the next. It is never stored, so no copy of the disk has it.
#[derive(Default)]
pub struct Recall {
    pub ticket: Option<u64>,
    pub was_refused: bool,
    /// The first attempt since the last welcome.
    pub lost_since: Option<Instant>,
    /// The longest pause that a large fleet takes on its way back to a coordinator that has ended all links.
    pub spread: Duration,
    /// The last certificate that was rejected, and its successor, which a full disk may not have taken.
    pub renewal: Option<(Vec<u8>, Vec<u8>)>,
}

impl Recall {
    pub fn addresses(&self, identity: &Identity) -> Vec<Endpoint> {
        let is_lost = self.lost_since.is_some_and(|since| since.elapsed() >= BEFORE_FORMER_ADDRESSES);
        let former = identity.formerly_advertised.iter().filter(|_| is_lost).cloned();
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
