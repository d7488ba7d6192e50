//! Packages, services, sysctls and the firewall.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::names::{BadName, NodePath, Unit};

/// The nftables table that Muster owns, in the family `inet`.
pub const FIREWALL_TABLE: &str = "muster";

/// All of a node's packages, since they change in one transaction.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackagesSpec {
    pub packages: BTreeMap<String, PackageState>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PackageState {
    Present,
    Absent,
    /// Held at this version. A `*` at its end stands for any rest.
    Pinned(String),
}

impl fmt::Display for PackageState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Present => f.write_str("present"),
            Self::Absent => f.write_str("absent"),
            Self::Pinned(version) => write!(f, "pinned to {version}"),
        }
    }
}

/// What is `None` is left as it is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceSpec {
    pub unit: Unit,
    pub running: Option<bool>,
    pub enabled: Option<bool>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SysctlSpec {
    /// As sysctl.d spells it: with dots between the parts, and a slash for a dot within one.
    pub name: String,
    pub value: String,
    /// The file that sets it at boot.
    pub file: NodePath,
}

impl SysctlSpec {
    /// Its place under `/proc/sys`, which it cannot leave.
    pub fn relative_path(name: &str) -> Result<String, BadName> {
        let parts: Vec<_> = name.split('.').map(|part| part.replace('/', ".")).collect();
        let is_plain = |part: &String| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.@".contains(&b))
        };
        if name.len() > 200 || parts.len() < 2 || !parts.iter().all(is_plain) {
            let rule = "write it as sysctl takes it, like \"net.ipv4.ip_forward\", with no pattern";
            return Err(BadName { kind: "sysctl", given: crate::text::clip(name, 200), rule });
        }
        Ok(parts.join("/"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FirewallSpec {
    /// The definition of [`FIREWALL_TABLE`], as nft reads it.
    pub ruleset: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sysctl_stays_under_proc_sys() {
        let path = SysctlSpec::relative_path("net.ipv4.conf.eth0/100.rp_filter");
        assert_eq!(path.unwrap(), "net/ipv4/conf/eth0.100/rp_filter");
        for bad in ["", "net", "net..x", ".net.x", "net.//.//.etc.passwd", "net./.x", "net.*.x", "-net.x", "a.b\nc.d"] {
            assert!(SysctlSpec::relative_path(bad).is_err(), "{bad:?}");
        }
    }
}
