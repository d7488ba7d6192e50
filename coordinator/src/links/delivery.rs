//! Turns a rendered state into the frames that a node gets, with the small contents that it lacks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Mutex;

use anyhow::Result;
use muster_shared::blob::{self, Hash};
use muster_shared::desired::{Header, Resource};
use muster_shared::wire;

use super::lock;
use crate::plan::render::Rendered;
use crate::store::blobs::Blobs;

/// Bytes of small contents that are kept in memory, so that a wave reads each from the disk once.
const REMEMBERED: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Delivery {
    /// With their total size.
    recent: Mutex<(HashMap<Hash, Vec<u8>>, usize)>,
}

impl Delivery {
    /// The contents of the state `before` need not ride along again.
    pub fn frames(
        &self,
        header: Header,
        state: &Rendered,
        before: Option<&Rendered>,
        blobs: &Blobs,
    ) -> Result<Vec<u8>> {
        let has: HashSet<Hash> = before.into_iter().flat_map(Rendered::blobs).map(|blob| blob.hash).collect();
        let (mut inline, mut total) = (BTreeMap::new(), 0);
        let small = state.resources.iter().filter_map(Resource::content).filter(|blob| blob.size <= blob::MAX_INLINE);
        for blob in small.filter(|blob| !has.contains(&blob.hash)) {
            total += blob.size;
            if total > blob::MAX_INLINE_TOTAL {
                break;
            }
            // What cannot be read here is fetched, and fails there with its cause.
            let content = state.contents.get(&blob.hash).map(|bytes| bytes.to_vec());
            inline.extend(content.or_else(|| self.read(blob.hash, blobs)).map(|content| (blob.hash, content)));
        }
        let resources = state.resources.0.iter().map(|prepared| prepared.frame()).collect::<Result<Vec<_>, _>>()?;
        Ok(wire::frames_around(header, state.agent.clone(), resources, inline.into_values())?)
    }

    fn read(&self, hash: Hash, blobs: &Blobs) -> Option<Vec<u8>> {
        let (contents, size) = &mut *lock(&self.recent);
        if let Some(content) = contents.get(&hash) {
            return Some(content.clone());
        }
        let content = blobs.read(hash).ok()?;
        if *size > REMEMBERED {
            (*contents, *size) = Default::default();
        }
        *size += content.len() + size_of::<(Hash, Vec<u8>)>();
        contents.insert(hash, content.clone());
        Some(content)
    }
}
