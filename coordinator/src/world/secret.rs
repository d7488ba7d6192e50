//! Secrets as they are stored, and as revisions pin them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::desired::ResourceKey;
use muster_shared::names::Name;
use serde::{Deserialize, Serialize};

use super::{Author, Revision, World};
use crate::fleet::SecretRef;
use crate::store::vault::Sealed;

pub const MAX_SECRET: usize = 256 << 10;

/// One value, kept under its [`crate::store::vault::Vault::fingerprint`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Secret {
    pub sealed: Sealed,
    pub added_at: Timestamp,
}

/// What `muster secret set` last gave a name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NamedSecret {
    pub version: SecretVersion,
    pub set_at: Timestamp,
    pub author: Author,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SecretVersion {
    pub number: u64,
    pub value: Hash,
}

pub type Pins = BTreeMap<Name, SecretVersion>;

/// A revision's secrets in clear. They live in memory only, and are no part of what is compared or printed.
#[derive(Clone, Default)]
pub struct Unsealed(Arc<OnceLock<BTreeMap<SecretRef, Arc<[u8]>>>>);

impl Unsealed {
    pub fn fill(&self, values: BTreeMap<SecretRef, Arc<[u8]>>) {
        self.0.get_or_init(|| values);
    }

    pub fn bytes(&self, secret: &SecretRef) -> Result<&Arc<[u8]>, String> {
        self.0.get().and_then(|values| values.get(secret)).ok_or_else(|| secret.missing())
    }

    pub fn text(&self, secret: &SecretRef) -> Result<&str, String> {
        str::from_utf8(self.bytes(secret)?).map_err(|_| format!("{secret} is not text"))
    }
}

impl PartialEq for Unsealed {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Unsealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

impl Revision {
    /// For each named secret, a text that changes with its version and says nothing of its value.
    pub fn stand_ins(&self) -> Unsealed {
        let stand_in = |(name, version): (&Name, &SecretVersion)| {
            (SecretRef::Named(name.clone()), Arc::<[u8]>::from(format!("{name}-{}", version.number).as_bytes()))
        };
        let stand_ins = Unsealed::default();
        stand_ins.fill(self.pins.iter().map(stand_in).collect());
        stand_ins
    }

    /// Of the resources that come from templates, unless there is no secret for those to read.
    pub fn keys_that_may_read_secrets(&self) -> impl Iterator<Item = ResourceKey> {
        let entries = self.fleet.entries.iter().take_while(|_| !self.pins.is_empty());
        entries.filter(|entry| entry.template.is_some()).map(|entry| entry.resource.key())
    }

    /// Each secret that it uses, and where the value is kept.
    pub fn secret_values(&self) -> impl Iterator<Item = (SecretRef, Hash)> {
        let named = self.pins.iter().map(|(name, version)| (SecretRef::Named(name.clone()), version.value));
        named.chain(self.fleet.secrets().into_iter().filter_map(|secret| Some((secret.clone(), secret.uploaded()?))))
    }
}

impl World {
    /// The newest value, for what the coordinator itself does with a secret.
    pub fn sealed(&self, secret: &SecretRef) -> Option<&Sealed> {
        let value = match secret {
            SecretRef::Named(name) => self.secret_names.get(name)?.version.value,
            SecretRef::Uploaded(value) => *value,
        };
        Some(&self.secrets.get(&value)?.sealed)
    }

    /// The secrets that records other than revisions name, because their machines have yet to be released.
    pub fn secrets_of_machines(&self) -> impl Iterator<Item = &SecretRef> {
        let claims = self.nodes.values().filter_map(|node| Some(&node.claim.as_ref()?.access));
        let cleanups = self.machines.values().filter_map(|machine| Some(&machine.cleanup.as_ref()?.access));
        let servers = self
            .servers
            .values()
            .filter(|server| server.lifecycle != super::Lifecycle::Deleted)
            .map(|server| &server.account);
        let addresses = self
            .floating_ips
            .values()
            .flat_map(|floating| floating.source.iter().map(|source| &source.account).chain(&floating.unswept));
        let accounts = servers.chain(addresses).map(|account| &account.credentials);
        claims.chain(cleanups).filter_map(|access| access.bootstrap_key.as_ref()).chain(accounts)
    }
}
