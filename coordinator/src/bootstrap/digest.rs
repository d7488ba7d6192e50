//! The SHA-256 of an agent binary, by which a new server asks for it and checks it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use muster_shared::blob::{Blob, Hash};
use muster_shared::names::Arch;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::daemon::Daemon;
use crate::store::blobs::Blobs;

/// A bare machine can check this hash, and not the BLAKE3 that names a blob.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sha256([u8; 32]);

impl Sha256 {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
        Self(hash)
    }
}

impl std::fmt::Display for Sha256 {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&muster_shared::text::hex(&self.0))
    }
}

pub async fn digests(
    daemon: &Daemon,
    binaries: impl IntoIterator<Item = (Arch, Blob)>,
) -> Result<BTreeMap<Arch, Sha256>> {
    let mut digests = BTreeMap::new();
    for (arch, blob) in binaries {
        let digest = digest(&daemon.blobs, blob.hash).await;
        digests.insert(arch.clone(), digest.with_context(|| format!("cannot read the agent for {arch}"))?);
    }
    Ok(digests)
}

/// Each binary is read once, and one at a time, however many ask.
pub(super) async fn digest(blobs: &Blobs, hash: Hash) -> Result<Sha256> {
    static KNOWN: Mutex<BTreeMap<Hash, Sha256>> = Mutex::const_new(BTreeMap::new());
    let mut known = KNOWN.lock().await;
    if let Some(digest) = known.get(&hash) {
        return Ok(*digest);
    }
    let blobs = blobs.clone();
    let binary = spawn_blocking(move || blobs.read(hash).map(|binary| (Hash::of(&binary), Sha256::of(&binary))));
    let (found, digest) = binary.await??;
    anyhow::ensure!(found == hash, "its file is damaged");
    known.insert(hash, digest);
    Ok(digest)
}
