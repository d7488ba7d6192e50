//! Encrypts the private keys in the store, under a key that lies outside it.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use muster_shared::durable::{Stored, base64_bytes};
use muster_shared::identity::random;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

/// A nonce, then the ciphertext.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sealed(#[serde(with = "base64_bytes")] Vec<u8>);

pub struct Vault(LessSafeKey);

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
        let file = match KeyFile::load(path)? {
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
        let key =
            UnboundKey::new(&CHACHA20_POLY1305, &file.key).map_err(|_| anyhow!("{} is damaged", path.display()))?;
        Ok(Self(LessSafeKey::new(key)))
    }

    pub fn seal(&self, secret: &[u8]) -> Result<Sealed> {
        let nonce = random::<NONCE_LEN>()?;
        let mut sealed = secret.to_vec();
        let done = self.0.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed);
        done.map_err(|_| anyhow!("the secret is too large"))?;
        Ok(Sealed([&nonce[..], &sealed].concat()))
    }

    pub fn unseal(&self, sealed: &Sealed) -> Result<Vec<u8>> {
        let opened = sealed.0.split_first_chunk().and_then(|(nonce, ciphertext)| {
            let mut buffer = ciphertext.to_vec();
            Some(self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut buffer).ok()?.to_vec())
        });
        opened.context("a secret in the store does not open with this state directory's key")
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
