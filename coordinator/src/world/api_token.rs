//! API tokens: as their holders have them, and as they are stored.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::names::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Author, Now, World};
use crate::store::vault::Vault;

/// It lets a scanner for leaked secrets know one.
const PREFIX: &str = "muster_api_";

/// Each may do all that the ones before it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Look at the fleet
    Read,
    /// Also upload files and make plans
    Plan,
    /// Anything, as root on every node
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ApiToken {
    /// Of its [`ApiSecret`].
    pub hash: Hash,
    pub role: Role,
    pub author: Author,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

/// 16 random bytes, then 16 that only the state key can derive from them. The latter let any coordinator turn a
/// made-up token away by itself; only the stored hash lets one in.
pub struct ApiSecret([u8; 32]);

impl ApiSecret {
    pub fn new(random: [u8; 16], vault: &Vault) -> Self {
        let mut bytes = vault.fingerprint("API tokens", &random).0;
        bytes[..16].copy_from_slice(&random);
        Self(bytes)
    }

    pub fn is_of(&self, vault: &Vault) -> bool {
        // These compare in constant time.
        let is_right =
            |random: &[u8; 16]| blake3::Hash::from(Self::new(*random, vault).0) == blake3::Hash::from(self.0);
        self.0.first_chunk().is_some_and(is_right)
    }

    pub fn hash(&self) -> Hash {
        Hash::of(&self.0)
    }

    pub fn reveal(&self) -> String {
        format!("{PREFIX}{}", Hash(self.0))
    }
}

impl FromStr for ApiSecret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.trim().strip_prefix(PREFIX).ok_or("that is no API token; one begins with muster_api_")?;
        Ok(Self(digits.parse::<Hash>().map_err(|_| "the API token is cut short or damaged")?.0))
    }
}

impl World {
    /// The token with this hash, or why it opens nothing.
    pub fn api_token(&self, hash: Hash, now: Now) -> Result<(&Name, &ApiToken), String> {
        // Restored tokens are about to be revoked.
        let found = self.api_tokens.iter().find(|(_, token)| token.hash == hash && !self.recovery.just_restored);
        let (name, token) = found.ok_or("the API token has been revoked, by an operator or by a restore")?;
        match token.expires_at.filter(|end| *end <= now.wall) {
            Some(end) => Err(format!("the API token {name} expired at {end:.0}")),
            None => Ok((name, token)),
        }
    }
}
