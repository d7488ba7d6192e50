//! Checked names. Text becomes one of these where it enters, and is never checked again.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Text that is not a valid name of some kind.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{given:?} is not a valid {kind}: {rule}")]
pub struct BadName {
    pub kind: &'static str,
    pub given: String,
    pub rule: &'static str,
}

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $kind:literal, $check:path) => {
        name!($(#[$doc])* $type, $kind, $check, std::sync::Arc<str>);
    };
    ($(#[$doc:meta])* $type:ident, $kind:literal, $check:path, $text:ty) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(try_from = "String")]
        pub struct $type(#[cfg_attr(feature = "schema", schemars(with = "String"))] $text);

        impl Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.0)
            }
        }

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $type {
            type Error = BadName;

            fn try_from(given: String) -> Result<Self, BadName> {
                match $check(&given) {
                    Ok(()) => Ok(Self(given.into())),
                    Err(rule) => Err(BadName { kind: $kind, given: given.chars().take(200).collect(), rule }),
                }
            }
        }

        impl std::str::FromStr for $type {
            type Err = BadName;

            fn from_str(given: &str) -> Result<Self, BadName> {
                given.to_owned().try_into()
            }
        }

        impl std::borrow::Borrow<str> for $type {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name!(
    /// A node's name: lower-case DNS labels, within the kernel's 64 bytes.
    Hostname, "hostname", check_hostname
);
name!(
    /// The DNS domain that a fleet's hostnames lie in.
    Domain, "domain", check_domain
);
name!(
    /// The name of a fleet, pool, provider, tag, zone or check.
    Name, "name", check_name
);
name!(
    /// A node's permanent identifier. It outlives changes of name, address and key.
    NodeId, "node ID", check_node_id, Digits
);
name!(
    /// The source revision of a build: a git hash, or whatever `MUSTER_COMMIT` said.
    Commit, "commit", check_word
);
name!(
    /// A processor architecture as Rust names it, such as `x86_64` or `aarch64`.
    Arch, "architecture", check_word
);
name!(
    /// An absolute path on a node, with no `.`, `..` or empty part.
    NodePath, "path", check_path
);
name!(
    /// A systemd unit. It cannot be mistaken for an option or a pattern.
    Unit, "unit", check_unit
);
name!(
    /// A user or group on a node, by name or number.
    Account, "user or group", check_account
);
name!(
    /// `host:port` or `[v6]:port`, resolved anew at each use.
    Endpoint, "address", check_endpoint
);

/// The text of a [`NodeId`], kept in place: most maps have it as their key, and comparing two follows no pointer.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Digits([u8; 12]);

impl From<String> for Digits {
    fn from(checked: String) -> Self {
        Self(checked.as_bytes().try_into().unwrap_or_default())
    }
}

impl std::ops::Deref for Digits {
    type Target = str;

    fn deref(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

/// As its text, by which a map may be asked.
impl std::hash::Hash for Digits {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        std::hash::Hash::hash(&**self, state);
    }
}

impl fmt::Debug for Digits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}

type Verdict = Result<(), &'static str>;

fn require(holds: bool, rule: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(rule) }
}

fn made_of(text: &str, most: usize, punctuation: &[u8]) -> bool {
    (1..=most).contains(&text.len())
        && !text.starts_with('-')
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || punctuation.contains(&b))
}

fn check_domain(text: &str) -> Verdict {
    require(text.len() <= 253, "it is longer than 253 characters")?;
    require(!text.bytes().any(|b| b.is_ascii_uppercase()), "use lower case")?;
    require(
        text.split('.').all(|label| made_of(label, 63, b"-") && !label.ends_with('-')),
        "use letters, digits and inner hyphens, 1 to 63 of them between dots",
    )
}

fn check_hostname(text: &str) -> Verdict {
    require(text.len() <= 64, "it is longer than 64 characters")?;
    require(text != "localhost" && !text.starts_with("localhost."), "every machine answers to it")?;
    check_domain(text)?;
    require(!text.bytes().all(|b| b.is_ascii_digit() || b == b'.'), "it would be read as an IP address")
}

fn check_name(text: &str) -> Verdict {
    require(made_of(text, 63, b"-_."), "use 1 to 63 letters from a to z, digits, '-', '_' or '.', with no '-' first")
}

fn check_node_id(text: &str) -> Verdict {
    require(text.len() == 12 && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')), "it is 12 hex digits")
}

fn check_word(text: &str) -> Verdict {
    require(made_of(text, 64, b"._+-"), "use 1 to 64 letters, digits, '.', '_', '+' or '-'")
}

fn check_path(text: &str) -> Verdict {
    let relative = text.strip_prefix('/').ok_or("it must begin with '/'")?;
    require(text.len() <= 4000, "it is longer than 4000 bytes")?;
    require(!text.chars().any(char::is_control), "it holds a control character")?;
    require(!text.ends_with('/'), "it must name a file, so it cannot end with '/'")?;
    relative.split('/').try_for_each(|part| {
        require(!matches!(part, "" | "." | ".."), "write it without '//', '.' or '..'")?;
        require(part.len() <= 255, "a part of it is longer than 255 bytes")
    })
}

fn check_unit(text: &str) -> Verdict {
    require(made_of(text, 255, b":-_.@\\"), "write it as systemctl takes it, like \"nginx.service\"")
}

fn check_account(text: &str) -> Verdict {
    require(made_of(text, 64, b"-_.$@"), "give one name like \"www-data\", or a number")
}

fn check_endpoint(text: &str) -> Verdict {
    const FORM: &str = "write HOST:PORT, with an IPv6 address in brackets";
    let (host, port) = text.rsplit_once(':').ok_or(FORM)?;
    let host_is_valid = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(v6) => v6.parse::<Ipv6Addr>().is_ok(),
        None => made_of(host, 253, b"-_."),
    };
    require(host_is_valid, FORM)?;
    require(
        !port.starts_with('+') && port.parse::<u16>().is_ok_and(|port| port != 0),
        "the port must be from 1 to 65535",
    )
}

impl NodeId {
    pub fn from_bytes(bytes: [u8; 6]) -> Self {
        Self(crate::text::hex(&bytes).into())
    }
}

impl Commit {
    /// Whether the build had uncommitted changes, so that the commit alone does not identify it.
    pub(crate) fn is_dirty(&self) -> bool {
        self.0.ends_with("-dirty")
    }

    fn git_hash(&self) -> Option<&str> {
        let hash = self.0.strip_suffix("-dirty").unwrap_or(&self.0);
        (hash.len() >= 7 && hash.bytes().all(|b| b.is_ascii_hexdigit())).then_some(hash)
    }

    /// The form for tables: a git hash is cut to seven digits.
    pub fn short(&self) -> String {
        match self.git_hash() {
            Some(hash) => format!("{}{}", &hash[..7], &self.0[hash.len()..]),
            None => self.0.to_string(),
        }
    }

    /// Whether `typed` is this commit, or an abbreviation of it as git allows.
    pub fn answers_to(&self, typed: &Commit) -> bool {
        match (self.git_hash(), typed.git_hash()) {
            (Some(own), Some(given)) => {
                own.to_ascii_lowercase().starts_with(&given.to_ascii_lowercase()) && self.is_dirty() == typed.is_dirty()
            }
            _ => self == typed,
        }
    }
}

impl Unit {
    /// With `.service` if it names no type, as systemctl reads it.
    pub fn in_full(&self) -> Self {
        const TYPES: [&str; 11] =
            ["service", "socket", "device", "mount", "automount", "swap", "target", "path", "timer", "slice", "scope"];
        match self.0.rsplit_once('.') {
            Some((_, suffix)) if TYPES.contains(&suffix) => self.clone(),
            _ => format!("{self}.service").parse().unwrap_or_else(|_| self.clone()),
        }
    }
}

impl NodePath {
    pub fn as_path(&self) -> &Path {
        Path::new(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostnames_are_what_the_kernel_and_dns_both_take() {
        for good in ["lb-1", "a", "web1.example.net", "1a"] {
            assert!(good.parse::<Hostname>().is_ok(), "{good}");
        }
        let too_long = format!("{}.{}", "a".repeat(40), "b".repeat(24));
        for bad in ["", "-a", "a-", "A", "a_b", "a..b", "a b", "a\nb", "localhost", "10.0.0.1", "zürich", &too_long] {
            assert!(bad.parse::<Hostname>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_path_cannot_climb_or_be_spelled_two_ways() {
        assert!("/etc/my dir/zürich.conf".parse::<NodePath>().is_ok());
        for bad in ["", "/", "etc/x", "/etc/", "/etc//x", "/etc/./x", "/etc/../x", "/a\0", "/a\nb"] {
            assert!(bad.parse::<NodePath>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_unit_is_never_an_option_or_a_pattern() {
        assert!("getty@tty1.service".parse::<Unit>().is_ok());
        for bad in ["--now", "*", "a b", ""] {
            assert!(bad.parse::<Unit>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn endpoints_take_names_and_both_address_families() {
        for good in ["ctl.example.net:7447", "127.0.0.1:1", "[::1]:7447"] {
            assert!(good.parse::<Endpoint>().is_ok(), "{good}");
        }
        for bad in ["host", "::1:7447", "host:0", "host:70000", "host:+1", ":1", "[x]:1"] {
            assert!(bad.parse::<Endpoint>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_git_hash_may_be_abbreviated_but_a_label_may_not() {
        let commit = |text: &str| text.parse::<Commit>().unwrap();
        let full = commit("3f2c1ab9e0d14c7700aa3f2c1ab9e0d14c7700aa");
        assert!(full.answers_to(&commit("3F2C1AB")));
        assert!(!full.answers_to(&commit("3f2c1ab-dirty")));
        assert!(!commit("release-10").answers_to(&commit("release-1")));
        assert_eq!(commit(&format!("{full}-dirty")).short(), "3f2c1ab-dirty");
    }

    #[test]
    fn serde_goes_through_the_same_check() {
        assert!(serde_json::from_str::<NodePath>("\"/a/../b\"").is_err());
    }
}
