//! A node's resources. One that many nodes get is kept once, with its key, its digest and its frame.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use muster_shared::blob::Hash;
use muster_shared::desired::{Resource, ResourceKey};
use muster_shared::wire::{self, WireError};

#[derive(Debug)]
pub struct Prepared {
    pub key: ResourceKey,
    pub digest: Hash,
    pub resource: Resource,
    frame: OnceLock<Vec<u8>>,
}

impl Prepared {
    pub fn new(resource: Resource) -> Arc<Self> {
        Arc::new(Self {
            key: resource.key(),
            digest: wire::resource_digest(&resource),
            resource,
            frame: OnceLock::new(),
        })
    }

    /// As it goes over the wire.
    pub fn frame(&self) -> Result<&[u8], WireError> {
        if let Some(frame) = self.frame.get() {
            return Ok(frame);
        }
        let frame = wire::resource_frame(&self.resource)?;
        Ok(self.frame.get_or_init(|| frame))
    }
}

impl PartialEq for Prepared {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

/// In the order in which they are sent. No key stands twice.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Resources(pub Vec<Arc<Prepared>>);

impl Resources {
    pub fn iter(&self) -> impl Iterator<Item = &Resource> {
        self.0.iter().map(|prepared| &prepared.resource)
    }

    pub fn keys(&self) -> impl Iterator<Item = &ResourceKey> {
        self.0.iter().map(|prepared| &prepared.key)
    }

    #[cfg(test)]
    pub fn to_vec(&self) -> Vec<Resource> {
        self.iter().cloned().collect()
    }

    pub fn push(&mut self, resource: Resource) {
        self.0.push(Prepared::new(resource));
    }

    pub fn take(&mut self, key: &str) -> Option<Resource> {
        let place = self.keys().position(|own| own == key)?;
        Some(self.0.remove(place).resource.clone())
    }
}

/// The last resource that was made under each key. Nodes are rendered one after another, so most find theirs here.
#[derive(Default)]
pub struct Latest(HashMap<ResourceKey, Arc<Prepared>>);

impl Latest {
    pub fn share(&mut self, resource: Resource) -> Arc<Prepared> {
        if let Some(known) = self.0.get(&resource.key()).filter(|known| known.resource == resource) {
            return known.clone();
        }
        let prepared = Prepared::new(resource);
        self.0.insert(prepared.key.clone(), prepared.clone());
        prepared
    }
}
