//! Encrypts the keys and secrets in the store, under a key that lies outside it.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use muster_shared::blob::Hash;
use muster_shared::durable::{Stored, base64_bytes};
use muster_shared::identity::random;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

const RESTORE: &str = "restore the key from a backup";

/// A nonce, then the ciphertext.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sealed(#[serde(with = "base64_bytes")] Vec<u8>);

pub struct Vault {
    cipher: LessSafeKey,
    fingerprint_key: [u8; 32],
}

#[derive(Serialize, Deserialize)]
struct KeyFile {
    #[serde(with = "base64_bytes")]
    key: Vec<u8>,
}

impl Stored for KeyFile {
    const FORMAT: u32 = 1;
}

impl Vault {
    /// Makes a key only if nothing has been sealed yet.
    pub fn open(path: &Path, in_use: bool) -> Result<Self> {
        let file = match KeyFile::load(path).map_err(|error| anyhow!("{error}; {RESTORE}"))? {
            Some(file) => file,
            None if in_use => {
                bail!("{} is missing, and the store cannot be read without it; put it back", path.display())
            }
            None => {
                let file = KeyFile { key: random::<32>()?.into() };
                file.save(path)?;
                file
            }
        };
        Self::with_key(&file.key).with_context(|| format!("{} is damaged; {RESTORE}", path.display()))
    }

    pub fn from_key_file(json: &[u8]) -> Result<Self> {
        Self::with_key(&KeyFile::from_json(json)?.key).context("it is damaged")
    }

    pub fn with_key(key: &[u8]) -> Option<Self> {
        let cipher = LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, key).ok()?);
        Some(Self { cipher, fingerprint_key: blake3::derive_key("muster fingerprints of secrets", key) })
    }

    /// Tells values apart, and is no help in guessing one to whoever lacks the key. `purpose` keeps uses apart.
    pub fn fingerprint(&self, purpose: &str, value: &[u8]) -> Hash {
        let key = blake3::keyed_hash(&self.fingerprint_key, purpose.as_bytes());
        blake3::keyed_hash(key.as_bytes(), value).into()
    }

    pub fn seal(&self, secret: &[u8]) -> Result<Sealed> {
        let nonce = random::<NONCE_LEN>()?;
        let mut sealed = secret.to_vec();
        let done = self.cipher.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed);
        done.map_err(|_| anyhow!("the secret is too large"))?;
        Ok(Sealed([&nonce[..], &sealed].concat()))
    }

    pub fn unseal(&self, sealed: &Sealed) -> Result<Vec<u8>> {
        let opened = sealed.0.split_first_chunk().and_then(|(nonce, ciphertext)| {
            let mut buffer = ciphertext.to_vec();
            Some(
                self.cipher
                    .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut buffer)
                    .ok()?
                    .to_vec(),
            )
        });
        opened.with_context(|| format!("a secret in the store does not open with this state.key; {RESTORE}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_opens_only_with_its_own_key_and_a_lost_key_is_not_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        let sealed = Vault::open(&path("a"), false).unwrap().seal(b"hush").unwrap();
        assert_eq!(Vault::open(&path("a"), true).unwrap().unseal(&sealed).unwrap(), b"hush");
        assert!(Vault::open(&path("b"), false).unwrap().unseal(&sealed).is_err());
        assert!(Vault::open(&path("c"), true).is_err() && !path("c").exists());
    }
}
