//! The secrets that a fleet uses.

use std::collections::BTreeSet;
use std::fmt;

use muster_shared::blob::Hash;
use muster_shared::names::Name;
use serde::{Deserialize, Serialize};

use super::vip::Password;
use super::{Fleet, SecretRef};

/// What the templates pass to `secret()`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TemplateSecrets {
    pub named: BTreeSet<Name>,
    /// One of them works a name out, so it may read any secret.
    pub computed: bool,
}

impl SecretRef {
    pub fn uploaded(&self) -> Option<Hash> {
        match self {
            Self::Named(_) => None,
            Self::Uploaded(hash) => Some(*hash),
        }
    }

    /// What to say if the coordinator does not have it.
    pub fn missing(&self) -> String {
        match self {
            Self::Named(name) => format!("there is no secret {name}; `muster secret set {name}` sets it"),
            Self::Uploaded(_) => "the coordinator no longer has a key that the fleet file names; plan again".to_owned(),
        }
    }
}

impl fmt::Display for SecretRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => write!(f, "secret {name}"),
            Self::Uploaded(_) => f.write_str("a secret file"),
        }
    }
}

impl Fleet {
    /// Every secret that the fleet file names. Templates may ask for more.
    pub fn secrets(&self) -> BTreeSet<&SecretRef> {
        let clouds = || self.pools.values().flat_map(|pool| &pool.cloud);
        let racked = self.racks().flat_map(|(_, rack)| &rack.machines).map(|machine| &machine.access);
        let logins = racked.chain(clouds().flat_map(|pool| &pool.ssh)).flat_map(|access| &access.bootstrap_key);
        let of_clouds = clouds().flat_map(|pool| {
            [Some(&pool.account.credentials), pool.account.vip_credentials.as_ref(), pool.user_data.as_ref()]
        });
        let passwords = self.vips.values().filter_map(|vip| match &vip.auth_pass {
            Some(Password::Secret(secret)) => Some(secret),
            _ => None,
        });
        let contents = self.entries.iter().flat_map(|entry| &entry.secret);
        let of_webhooks = self.webhooks.values().flat_map(|webhook| webhook.secrets());
        logins.chain(of_clouds.flatten()).chain(passwords).chain(contents).chain(of_webhooks).collect()
    }

    /// The names that the fleet file or a template spells out.
    pub fn secret_names(&self) -> BTreeSet<&Name> {
        let named = self.secrets().into_iter().filter_map(|secret| match secret {
            SecretRef::Named(name) => Some(name),
            SecretRef::Uploaded(_) => None,
        });
        named.chain(&self.template_secrets.named).collect()
    }

    /// The parser knows a secret file by its plain hash, against which guesses could be tested. Before the fleet is
    /// sent or saved, each such hash gives way to the coordinator's fingerprint of the file.
    pub fn with_fingerprints(self, fingerprints: &[(Hash, Hash)]) -> serde_json::Result<Self> {
        if fingerprints.is_empty() {
            return Ok(self);
        }
        let (mut json, spelt) =
            (serde_json::to_string(&self)?, |hash| serde_json::to_string(&SecretRef::Uploaded(hash)));
        for (plain, fingerprint) in fingerprints {
            json = json.replace(&spelt(*plain)?, &spelt(*fingerprint)?);
        }
        serde_json::from_str(&json)
    }
}
