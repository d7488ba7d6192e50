//! The one record that holds the fleet's CAs and the coordinator's other keys.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::durable::{Stored, base64_bytes};
use muster_shared::identity;
use rcgen::{Issuer, KeyPair, PKCS_ED25519};
use serde::{Deserialize, Serialize};

use super::{RECORD, profile};
use crate::providers::ssh::MaintenanceKey;
use crate::store::Store;
use crate::store::vault::{Sealed, Vault};

/// A handshake shows this many CAs at most, since a verifier follows six intermediates from the one that it trusts.
pub const CHAIN: usize = 7;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ca {
    /// Signed by the CA before it; the first, by itself.
    #[serde(with = "base64_bytes")]
    pub certificate: Vec<u8>,
    pub created_at: Timestamp,
    /// The certificates that it gave to nodes open no session any more.
    pub retired: bool,
}

impl Ca {
    pub fn fingerprint(&self) -> Hash {
        identity::fingerprint(&self.certificate)
    }

    pub fn pem(&self) -> String {
        let lines = String::from_iter(self.certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n"));
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    }
}

/// The default has no CA, and stands only for a store that has not been set up.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    /// Oldest first.
    pub authorities: Vec<Ca>,
    /// Of the last CA. No other is kept.
    ca_key: Sealed,
    /// Lets a restarted coordinator tell agents at once that their connections are gone.
    pub(super) reset_key: Sealed,
    maintenance_key: Sealed,
    maintenance_public_key: String,
}

impl Stored for Keys {
    const FORMAT: u32 = 1;
}

impl Keys {
    pub fn load(store: &mut dyn Store) -> Result<Option<Self>> {
        let keys = store.range(RECORD)?.first().map(|(_, json)| Self::from_json(json)).transpose();
        keys.context("cannot read the coordinator's keys in the store")
    }

    pub fn generate(vault: &Vault, now: Timestamp) -> Result<Self> {
        let ca_key = KeyPair::generate_for(&PKCS_ED25519)?;
        let maintenance = MaintenanceKey::generate("muster-maintenance")?;
        let certificate = profile::ca(1).self_signed(&ca_key)?.der().to_vec();
        Ok(Self {
            authorities: vec![Ca { certificate, created_at: now, retired: false }],
            ca_key: vault.seal(ca_key.serialized_der())?,
            reset_key: vault.seal(&identity::random::<64>()?)?,
            maintenance_key: vault.seal(maintenance.private.as_bytes())?,
            maintenance_public_key: maintenance.public,
        })
    }

    /// With a new CA. Signing it is the last thing that the old key does.
    pub fn rotated(&self, vault: &Vault, now: Timestamp) -> Result<Self> {
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let certificate = profile::ca(self.authorities.len() + 1).signed_by(&key, &self.issuer(vault)?)?.der().to_vec();
        let mut keys = Self { ca_key: vault.seal(key.serialized_der())?, ..self.clone() };
        keys.authorities.push(Ca { certificate, created_at: now, retired: false });
        Ok(keys)
    }

    /// The fingerprint of the CA that signs.
    pub fn current(&self) -> Option<Hash> {
        self.authorities.last().map(Ca::fingerprint)
    }

    pub fn maintenance_key(&self, vault: &Vault) -> Result<MaintenanceKey> {
        let private = String::from_utf8(vault.unseal(&self.maintenance_key)?)?;
        Ok(MaintenanceKey { private, public: self.maintenance_public_key.clone() })
    }

    pub(super) fn issuer(&self, vault: &Vault) -> Result<Issuer<'static, KeyPair>> {
        let key = KeyPair::from_pkcs8_der_and_sign_algo(&vault.unseal(&self.ca_key)?.into(), &PKCS_ED25519)?;
        Ok(Issuer::new(profile::ca(self.authorities.len()), key))
    }
}
