//! The join token: where the coordinator is, how to recognise it, and a secret to show it.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::blob::Hash;
use crate::names::Endpoint;

const PREFIX: &str = "muster1.";
const CHECKSUM: usize = 4;
const MAX_LENGTH: usize = 8192;

/// The secret part of a token. The coordinator stores only its hash.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(pub [u8; 16]);

impl Secret {
    pub fn hash(&self) -> Hash {
        Hash::of(&self.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JoinToken {
    /// Never empty.
    pub addresses: Vec<Endpoint>,
    /// The [`crate::identity::fingerprint`] of the fleet's CA.
    pub ca: Hash,
    pub secret: Secret,
}

/// The errors never quote the token.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadToken {
    #[error("this is not a join token: one begins with \"{PREFIX}\", and `muster join-token create` makes one")]
    NotAToken,
    #[error("the join token is cut short or mistyped; copy it again")]
    Damaged,
}

impl JoinToken {
    /// The text to hand to a node. There is no `Display`, so that a token cannot slip into a log.
    pub fn reveal(&self) -> String {
        let addresses = self.addresses.iter().map(Endpoint::as_str).collect::<Vec<_>>().join(",");
        let mut bytes = [&self.ca.0[..], &self.secret.0, addresses.as_bytes()].concat();
        let checksum = Hash::of(&bytes);
        bytes.extend(&checksum.0[..CHECKSUM]);
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (body, checksum) = bytes.split_last_chunk::<CHECKSUM>()?;
        if !Hash::of(body).0.starts_with(checksum) {
            return None;
        }
        let (ca, rest) = body.split_first_chunk()?;
        let (secret, addresses) = rest.split_first_chunk()?;
        let addresses = str::from_utf8(addresses).ok()?.split(',').map(|a| a.parse().ok()).collect::<Option<_>>()?;
        Some(Self { addresses, ca: Hash(*ca), secret: Secret(*secret) })
    }
}

impl std::str::FromStr for JoinToken {
    type Err = BadToken;

    /// Ignores what pasting and editors add: quotes, and anything but visible ASCII. The checksum guards the rest.
    fn from_str(text: &str) -> Result<Self, BadToken> {
        if text.len() > MAX_LENGTH {
            return Err(BadToken::NotAToken);
        }
        let text: String = text.chars().filter(|&c| c.is_ascii_graphic() && !"\"'`".contains(c)).collect();
        let encoded = text.strip_prefix(PREFIX).ok_or(BadToken::NotAToken)?;
        URL_SAFE_NO_PAD.decode(encoded).ok().and_then(|bytes| Self::from_bytes(&bytes)).ok_or(BadToken::Damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> JoinToken {
        let addresses = vec!["ctl:7447".parse().unwrap(), "[::1]:7447".parse().unwrap()];
        JoinToken { addresses, ca: Hash([1; 32]), secret: Secret([2; 16]) }
    }

    #[test]
    fn a_token_survives_being_pasted() {
        let text = token().reveal();
        assert_eq!(format!("\u{feff} {}\r\n{}\n", &text[..40], &text[40..]).parse(), Ok(token()));
        assert_eq!(format!("“{text}”\u{200b}").parse(), Ok(token()));
    }

    #[test]
    fn any_truncation_is_noticed() {
        let text = token().reveal();
        for length in PREFIX.len()..text.len() {
            assert_eq!(text[..length].parse::<JoinToken>(), Err(BadToken::Damaged));
        }
    }

    #[test]
    fn debug_output_keeps_the_secret() {
        assert!(format!("{:?}", token()).ends_with("secret: Secret(..) }"));
    }
}
