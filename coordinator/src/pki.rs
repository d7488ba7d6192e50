//! The fleet's own certificate authority, and the other keys that a coordinator makes once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use muster_shared::blob::Hash;
use muster_shared::durable::{Stored, base64_bytes};
use muster_shared::identity::{self, PublicKey};
use muster_shared::names::NodeId;
use muster_shared::transport;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ED25519, PublicKeyData, SerialNumber, SignatureAlgorithm,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::{Deserialize, Serialize};

use crate::providers::ssh::MaintenanceKey;
use crate::store::Store;
use crate::store::vault::{Sealed, Vault};

/// How long a node's certificate lasts. The node is told to renew it halfway.
pub const NODE_CERTIFICATE_LIFE: Duration = Duration::from_secs(365 * 86_400);
/// Where the keys lie in the store.
pub const RECORD: &str = "keys";

#[derive(Serialize, Deserialize)]
struct Keys {
    #[serde(with = "base64_bytes")]
    ca_certificate: Vec<u8>,
    ca_key: Sealed,
    /// Lets a restarted coordinator tell agents at once that their connections are gone.
    reset_key: Sealed,
    maintenance_key: Sealed,
    maintenance_public_key: String,
}

impl Stored for Keys {
    const FORMAT: u32 = 1;
}

pub struct Authority {
    certificate: Vec<u8>,
    issuer: Issuer<'static, KeyPair>,
    reset_key: Vec<u8>,
}

/// Loads the coordinator's keys, or makes them on its first start.
pub fn open(store: &mut dyn Store, vault: &Vault) -> Result<(Authority, MaintenanceKey)> {
    let keys = match store.range(RECORD)?.first() {
        Some((_, json)) => Keys::from_json(json).context("cannot read the coordinator's keys in the store")?,
        None => {
            let ca_key = KeyPair::generate_for(&PKCS_ED25519)?;
            let maintenance = MaintenanceKey::generate("muster-maintenance")?;
            let keys = Keys {
                ca_certificate: ca_params().self_signed(&ca_key)?.der().to_vec(),
                ca_key: vault.seal(ca_key.serialized_der())?,
                reset_key: vault.seal(&identity::random::<64>()?)?,
                maintenance_key: vault.seal(maintenance.private.as_bytes())?,
                maintenance_public_key: maintenance.public,
            };
            store.commit(vec![(RECORD.to_owned(), Some(keys.to_json()?))])?;
            keys
        }
    };
    let ca_key = KeyPair::from_pkcs8_der_and_sign_algo(&vault.unseal(&keys.ca_key)?.into(), &PKCS_ED25519)?;
    let authority = Authority {
        certificate: keys.ca_certificate,
        issuer: Issuer::new(ca_params(), ca_key),
        reset_key: vault.unseal(&keys.reset_key)?,
    };
    let private = String::from_utf8(vault.unseal(&keys.maintenance_key)?)?;
    Ok((authority, MaintenanceKey { private, public: keys.maintenance_public_key }))
}

/// Valid from 1975 to 4096 unless changed, so that a node with a wrong clock can still reach its coordinator.
fn params(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params
}

fn ca_params() -> CertificateParams {
    let mut params = params("Muster fleet CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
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

impl Authority {
    pub fn fingerprint(&self) -> Hash {
        identity::fingerprint(&self.certificate)
    }

    /// A certificate that is good for being a client, and nothing else.
    pub fn certify(&self, node: &NodeId, key: PublicKey) -> Result<Vec<u8>> {
        let mut params = params(node.as_str());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.serial_number = Some(SerialNumber::from_slice(&identity::random::<16>()?));
        params.not_after = time::OffsetDateTime::now_utc() + NODE_CERTIFICATE_LIFE;
        Ok(params.signed_by(&NodePublicKey(key), &self.issuer)?.der().to_vec())
    }

    /// The coordinator's side of TLS, under a key that lives only as long as this process.
    pub fn server_config(&self) -> Result<rustls::ServerConfig> {
        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let mut params = params("Muster coordinator");
        params.subject_alt_names = vec![rcgen::SanType::DnsName(transport::SERVER_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&key, &self.issuer)?.der().clone();
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        Ok(transport::server_tls(self.certificate.clone().into(), certificate, key.into())?)
    }

    pub fn endpoint_config(&self) -> Result<quinn::EndpointConfig> {
        let (id_key, reset_key) = self.reset_key.split_first_chunk().context("the stored reset key is too short")?;
        let id_key = u64::from_le_bytes(*id_key);
        let mut config = quinn::EndpointConfig::new(Arc::new(ring::hmac::Key::new(ring::hmac::HMAC_SHA256, reset_key)));
        config.cid_generator(move || Box::new(quinn_proto::HashedConnectionIdGenerator::from_key(id_key)));
        // At the default of 20 ms, telling 10,000 agents of a restart would take 200 s.
        config.min_reset_interval(Duration::from_micros(100));
        Ok(config)
    }
}
