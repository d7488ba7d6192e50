//! A node's key, and the proof that a peer holds it.

use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

use crate::blob::Hash;

/// What precedes an Ed25519 key in a certificate's SubjectPublicKeyInfo (RFC 8410).
const SPKI_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];
/// What precedes an Ed25519 signature at the end of a certificate.
const SIGNATURE_PREFIX: [u8; 10] = [0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x41, 0x00];

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("the system gives no random numbers")]
    NoRandomness,
    #[error("the key is not an Ed25519 key in PKCS #8 form")]
    Malformed,
}

/// Bytes from the system's random source.
pub fn random<const N: usize>() -> Result<[u8; N], KeyError> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| KeyError::NoRandomness)?;
    Ok(bytes)
}

/// What a join token pins a CA by.
pub fn fingerprint(certificate: &[u8]) -> Hash {
    Hash::of(certificate)
}

/// Given a fleet's CAs, oldest first, the one to trust in place of `pinned`: the last, if each one on the way there
/// bears the signature of the one before.
pub fn heir(pinned: Hash, authorities: &[Vec<u8>]) -> Option<Hash> {
    let line = authorities.get(authorities.iter().position(|ca| fingerprint(ca) == pinned)?..)?;
    let is_unbroken = line.iter().zip(line.iter().skip(1)).all(|(old, new)| check_signature(new, old).is_some());
    line.last().filter(|_| is_unbroken).map(|ca| fingerprint(ca))
}

fn check_signature(certificate: &[u8], issuer: &[u8]) -> Option<()> {
    // A sequence of 128 to 65,535 bytes: the signed part, the algorithm, and the signature (RFC 5280, 4.1).
    let ([0x30, 0x81, _, content @ ..] | [0x30, 0x82, _, _, content @ ..]) = certificate else { return None };
    let (rest, signature) = content.split_last_chunk::<64>()?;
    let key = PublicKey::of_certificate(&issuer.into())?;
    UnparsedPublicKey::new(&ED25519, key.as_bytes()).verify(rest.strip_suffix(&SIGNATURE_PREFIX)?, signature).ok()
}

/// An Ed25519 public key: the identity of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PublicKey(Hash);

impl PublicKey {
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(Hash(bytes))
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0.0
    }

    pub fn of_certificate(certificate: &CertificateDer<'_>) -> Option<Self> {
        let info = rustls::server::ParsedCertificate::try_from(certificate).ok()?.subject_public_key_info();
        info.strip_prefix(&SPKI_PREFIX)?.try_into().ok().map(Self::from_bytes)
    }

    /// Checks a [`NodeKey::prove`] made on the same connection.
    pub fn is_proved_by(&self, binding: &[u8; 32], proof: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, self.as_bytes()).verify(&statement(binding), proof).is_ok()
    }
}

impl std::fmt::Display for PublicKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// A node's private key. It never leaves the node.
pub struct NodeKey {
    pkcs8: Vec<u8>,
    pair: Ed25519KeyPair,
    public: PublicKey,
}

impl NodeKey {
    pub fn generate() -> Result<Self, KeyError> {
        let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).map_err(|_| KeyError::NoRandomness)?;
        Self::from_pkcs8(document.as_ref().to_vec())
    }

    pub fn from_pkcs8(pkcs8: Vec<u8>) -> Result<Self, KeyError> {
        let pair = Ed25519KeyPair::from_pkcs8_maybe_unchecked(&pkcs8).map_err(|_| KeyError::Malformed)?;
        let public = pair.public_key().as_ref().try_into().map_err(|_| KeyError::Malformed)?;
        Ok(Self { pkcs8, pair, public: PublicKey::from_bytes(public) })
    }

    pub fn pkcs8(&self) -> &[u8] {
        &self.pkcs8
    }

    pub fn public(&self) -> PublicKey {
        self.public
    }

    /// Signs a connection's [`crate::transport::binding`], so that the proof is worthless on any other.
    pub fn prove(&self, binding: &[u8; 32]) -> Vec<u8> {
        self.pair.sign(&statement(binding)).as_ref().to_vec()
    }

    pub(crate) fn for_tls(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.pkcs8.clone()).into()
    }
}

fn statement(binding: &[u8; 32]) -> Vec<u8> {
    [b"muster join proof\0".as_slice(), binding].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_key_on_one_connection() {
        let (key, other) = (NodeKey::generate().unwrap(), NodeKey::generate().unwrap());
        let proof = key.prove(&[1; 32]);
        assert!(key.public().is_proved_by(&[1; 32], &proof));
        assert!(!key.public().is_proved_by(&[2; 32], &proof));
        assert!(!other.public().is_proved_by(&[1; 32], &proof));
    }

    #[test]
    fn a_proof_and_a_fingerprint_keep_their_bytes() {
        let pkcs8 = [&b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20"[..], &[7; 32]].concat();
        assert_eq!(
            crate::text::hex(&NodeKey::from_pkcs8(pkcs8).unwrap().prove(&[1; 32])),
            "ce00f41ba415572b44e58b44bf803c05483c689300f36353b7079c827da75a58\
             7bd2715d879ffbb8b5ce0d6c278ff874bb2fe161ee9ff3354dca7c7e4efe8b09"
        );
        assert_eq!(fingerprint(b"").to_string(), "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262");
    }
}
