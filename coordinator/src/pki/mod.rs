//! The fleet's own certificate authority, and the other keys that a coordinator makes once.

mod keys;
mod profile;

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use muster_shared::blob::Hash;
use muster_shared::durable::Stored;
use muster_shared::identity::PublicKey;
use muster_shared::names::NodeId;
use muster_shared::wire::Joined;
use muster_shared::{clock, transport};
use rcgen::{
    CertificateParams, Issuer, KeyPair, PKCS_ECDSA_P256_SHA256, PKCS_ED25519, PublicKeyData, SignatureAlgorithm,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};

pub use keys::{CHAIN, Ca, Keys};
pub use profile::certified_node;

use crate::providers::ssh::MaintenanceKey;
use crate::store::Store;
use crate::store::vault::Vault;

/// The seconds that a node's certificate lasts. The node is told to renew it halfway.
pub const NODE_CERTIFICATE_LIFE: i64 = 365 * 86_400;
/// Where the keys lie in the store.
pub const RECORD: &str = "keys";

/// Signs with the fleet's current CA. All clones follow a rotation together.
#[derive(Clone)]
pub struct Authority(Arc<RwLock<Arc<Unsealed>>>);

struct Unsealed {
    first: Hash,
    current: Hash,
    authorities: Vec<Ca>,
    issuer: Issuer<'static, KeyPair>,
    reset_key: Vec<u8>,
}

/// What a coordinator needs to end TLS.
pub struct Tls {
    /// Its own certificate, then the CAs from the newest back, so that a node finds the one that it trusts.
    pub chain: Vec<CertificateDer<'static>>,
    /// It is never stored.
    pub key: PrivateKeyDer<'static>,
    /// The CAs whose nodes it takes.
    pub roots: Vec<CertificateDer<'static>>,
}

/// Loads the coordinator's keys, or makes them on its first start.
pub fn open(store: &mut dyn Store, vault: &Vault) -> Result<(Authority, MaintenanceKey)> {
    let keys = match Keys::load(store)? {
        Some(keys) => keys,
        None => {
            // With a new CA, no node would obey, and no machine would be known as this fleet's.
            ensure!(store.range("")?.is_empty(), "the store has records, but not the fleet's keys; restore a backup");
            let keys = Keys::generate(vault, jiff::Timestamp::now())?;
            store.commit(vec![(RECORD.to_owned(), Some(keys.to_json()?))])?;
            keys
        }
    };
    Ok((Authority::open(&keys, vault)?, keys.maintenance_key(vault)?))
}

/// For browsers, which take a certificate with an Ed25519 signature for broken, and offer no way past it.
pub fn self_signed(names: &[String]) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>)> {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    Ok((profile::https(names)?.self_signed(&key)?.der().clone(), PrivatePkcs8KeyDer::from(key.serialize_der()).into()))
}

struct NodePublicKey(PublicKey);

impl PublicKeyData for NodePublicKey {
    fn der_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_ED25519
    }
}

impl Unsealed {
    fn of(keys: &Keys, vault: &Vault) -> Result<Arc<Self>> {
        let (first, current) = keys.authorities.first().zip(keys.current()).context("the store has no CA")?;
        Ok(Arc::new(Self {
            first: first.fingerprint(),
            current,
            authorities: keys.authorities.clone(),
            issuer: keys.issuer(vault)?,
            reset_key: vault.unseal(&keys.reset_key)?,
        }))
    }
}

impl Authority {
    pub fn open(keys: &Keys, vault: &Vault) -> Result<Self> {
        Ok(Self(Arc::new(RwLock::new(Unsealed::of(keys, vault)?))))
    }

    /// Takes up a changed record.
    pub fn follow(&self, keys: &Keys, vault: &Vault) -> Result<()> {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Unsealed::of(keys, vault)?;
        Ok(())
    }

    fn unsealed(&self) -> Arc<Unsealed> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Of the current CA, which new join tokens name.
    pub fn fingerprint(&self) -> Hash {
        self.unsealed().current
    }

    /// The fingerprint of the first CA, which tells this fleet from others for good.
    pub fn fleet(&self) -> Hash {
        self.unsealed().first
    }

    pub fn certify(&self, node: NodeId, key: PublicKey) -> Result<Joined> {
        let (unsealed, expires_at) = (self.unsealed(), clock::now().saturating_add(NODE_CERTIFICATE_LIFE));
        let certificate = profile::node(&node, expires_at)?.signed_by(&NodePublicKey(key), &unsealed.issuer)?;
        let authorities = unsealed.authorities.iter().map(|ca| ca.certificate.clone()).collect();
        Ok(Joined { node, certificate: certificate.der().to_vec(), expires_at, authorities })
    }

    pub fn tls(&self) -> Result<Tls> {
        self.issue(&profile::coordinator()?)
    }

    /// For the port that `--http` opens.
    pub fn https(&self, names: &[String]) -> Result<Tls> {
        self.issue(&profile::https(names)?)
    }

    fn issue(&self, profile: &CertificateParams) -> Result<Tls> {
        let (unsealed, key) = (self.unsealed(), KeyPair::generate_for(&PKCS_ED25519)?);
        let own = profile.signed_by(&key, &unsealed.issuer)?.der().clone();
        let der = |ca: &Ca| CertificateDer::from(ca.certificate.clone());
        Ok(Tls {
            chain: std::iter::once(own).chain(unsealed.authorities.iter().rev().take(CHAIN).map(der)).collect(),
            key: PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            roots: unsealed.authorities.iter().filter(|ca| !ca.retired).map(der).collect(),
        })
    }

    pub fn server_config(&self) -> Result<rustls::ServerConfig> {
        let Tls { chain, key, roots } = self.tls()?;
        Ok(transport::server_tls(roots, chain, key)?)
    }

    pub fn endpoint_config(&self) -> Result<quinn::EndpointConfig> {
        let unsealed = self.unsealed();
        let (id_key, reset_key) =
            unsealed.reset_key.split_first_chunk().context("the stored reset key is too short")?;
        let id_key = u64::from_le_bytes(*id_key);
        let mut config = quinn::EndpointConfig::new(Arc::new(ring::hmac::Key::new(ring::hmac::HMAC_SHA256, reset_key)));
        config.cid_generator(move || Box::new(quinn_proto::HashedConnectionIdGenerator::from_key(id_key)));
        // Any interval would tell only one agent of a restart for each batch of keep-alives that is read. A reset answers
        // only a connection ID that this key made, and is smaller than what it answers.
        config.min_reset_interval(Duration::ZERO);
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::Records;

    #[test]
    fn after_a_restart_every_keep_alive_of_a_batch_gets_a_smaller_reset_and_a_made_up_one_gets_none() {
        use quinn_proto::{ConnectionIdGenerator, DatagramEvent, Endpoint, HashedConnectionIdGenerator};

        let (authority, _) = open(&mut Records::default(), &Vault::with_key(&[9; 32]).unwrap()).unwrap();
        let mut endpoint = Endpoint::new(authority.endpoint_config().unwrap().into(), None, false, None);
        let now = std::time::Instant::now();
        let mut resets = |id_key| {
            let mut ids = HashedConnectionIdGenerator::from_key(id_key);
            let answers = (0..100).map(|_| {
                let packet = [&[0x40][..], &ids.generate_cid(), &[0; 21]].concat();
                endpoint.handle(now, ([127, 0, 0, 1], 9).into(), None, None, packet[..].into(), &mut Vec::new())
            });
            answers.filter(|answer| matches!(answer, Some(DatagramEvent::Response(reset)) if reset.size < 30)).count()
        };
        let own = u64::from_le_bytes(*authority.unsealed().reset_key.first_chunk().unwrap());
        assert_eq!([own, !own].map(&mut resets), [100, 0]);
    }

    #[test]
    fn keys_are_made_once_and_never_for_a_store_that_has_lost_them() {
        let (mut store, vault) = (Records::default(), Vault::with_key(&[9; 32]).unwrap());
        let mut fleet = || open(&mut store, &vault).unwrap().0.fleet();
        assert_eq!(fleet(), fleet());

        store.commit(vec![("control".into(), Some(b"{}".into())), (RECORD.into(), None)]).unwrap();
        let before = store.clone();
        assert!(open(&mut store, &vault).err().unwrap().to_string().contains("restore a backup"));
        assert_eq!(store, before);
    }
}
