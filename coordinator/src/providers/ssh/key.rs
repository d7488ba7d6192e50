//! The fleet's own SSH key.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_shared::identity::random;
use muster_shared::text::one_line;
use ring::signature::{Ed25519KeyPair, KeyPair};

const ALGORITHM: &str = "ssh-ed25519";

#[derive(Clone)]
pub struct MaintenanceKey {
    /// In OpenSSH's own format, with no passphrase.
    pub private: String,
    /// One line, as `authorized_keys` takes it.
    pub public: String,
}

impl MaintenanceKey {
    /// Makes the key in memory, so that it reaches no disk before the store. The layout is OpenSSH's PROTOCOL.key.
    pub fn generate(comment: &str) -> anyhow::Result<Self> {
        let (seed, check, comment) = (random::<32>()?, random::<4>()?, one_line(comment));
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|e| anyhow::anyhow!("cannot make a key: {e}"))?;
        let point = pair.public_key().as_ref();
        let public = strings(&[ALGORITHM.as_bytes(), point]);

        let secret = strings(&[&[&seed, point].concat(), comment.as_bytes()]);
        let mut section = [&check[..], &check, &public, &secret].concat();
        section.extend((1..).take(section.len().next_multiple_of(8) - section.len()));
        let (no_cipher, one_key) = (strings(&[b"none", b"none", b""]), 1u32.to_be_bytes());
        let file = [&b"openssh-key-v1\0"[..], &no_cipher, &one_key, &strings(&[&public, &section])].concat();
        let lines: String = file.chunks(51).map(|chunk| STANDARD.encode(chunk) + "\n").collect();

        Ok(Self {
            private: format!("-----BEGIN OPENSSH PRIVATE KEY-----\n{lines}-----END OPENSSH PRIVATE KEY-----\n"),
            public: format!("{ALGORITHM} {} {comment}", STANDARD.encode(public)).trim_end().to_owned(),
        })
    }
}

impl std::fmt::Debug for MaintenanceKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MaintenanceKey").field("public", &self.public).finish_non_exhaustive()
    }
}

/// SSH's encoding of strings: each one after its length.
fn strings(parts: &[&[u8]]) -> Vec<u8> {
    parts.iter().flat_map(|part| [&(part.len() as u32).to_be_bytes()[..], part].concat()).collect()
}

/// `ssh` refuses a key that an editor has given CRLF, a byte-order mark or no last newline.
pub(super) fn tidy(private: &str) -> String {
    private.trim_start_matches('\u{feff}').trim().lines().map(|line| format!("{}\n", line.trim())).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::Command;

    use super::*;

    fn public_by_openssh(private: &str) -> String {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(private.as_bytes()).unwrap();
        let output = Command::new("ssh-keygen").args(["-y", "-P", "", "-f"]).arg(file.path()).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    #[test]
    fn openssh_reads_the_key_whatever_padding_its_comment_needs() {
        for length in 1..=8 {
            let key = MaintenanceKey::generate(&"m".repeat(length)).unwrap();
            assert_eq!(public_by_openssh(&key.private), key.public);
        }
    }

    #[test]
    fn a_key_survives_a_windows_editor() {
        let key = MaintenanceKey::generate("muster").unwrap();
        let edited = format!("\u{feff}{}", key.private.trim_end().replace('\n', "\r\n"));
        assert_eq!(public_by_openssh(&tidy(&edited)), key.public);
    }

    #[test]
    fn a_comment_cannot_add_a_line_and_debug_output_keeps_the_secret() {
        let key = MaintenanceKey::generate("a\nssh-rsa b").unwrap();
        assert_eq!(key.public.lines().count(), 1);
        assert!(!format!("{key:?}").contains("PRIVATE"));
    }
}
