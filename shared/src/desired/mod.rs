//! The whole of what one node should be. It holds nothing of pools, templates or the fleet file.

mod floating;
mod host;
mod vip;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::floating::*;
pub use self::host::*;
pub use self::vip::*;
use crate::blob::{Blob, Hash};
use crate::exports::ExportSpec;
use crate::names::{Account, Arch, Commit, Domain, Endpoint, Hostname, Name, NodePath, Unit};

/// Orders the desired states sent to a node. It only grows; a restore from backup starts a new epoch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    pub epoch: u64,
    pub counter: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Desired {
    pub header: Header,
    /// `None`: stay on whatever runs.
    pub agent: Option<Release>,
    /// Keys are unique.
    pub resources: Vec<Resource>,
    /// The contents of small blobs that the resources name.
    pub inline: BTreeMap<Hash, Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub generation: Generation,
    /// Identifies the content of this state, whatever its generation. The agent only repeats it.
    pub digest: Hash,
    /// The revision that this was rendered from. A node is not told of a revision that changes nothing for it.
    pub revision: u64,
    /// False: report how the machine differs, and change nothing but the agent itself.
    pub enforce: bool,
    /// How long a new revision may keep the node from reaching the coordinator before the node undoes it.
    pub confirm_timeout: Duration,
}

/// The agent that a node should run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub commit: Commit,
    pub arch: Arch,
    /// `None`: the coordinator has no binary for this node.
    pub binary: Option<Blob>,
    pub trial_timeout: Duration,
    /// The revision in which somebody last asked for this release. One that failed is tried again only if this changes.
    pub asked_in: u64,
}

impl Release {
    /// Whether an agent of this commit and hash needs no upgrade. Only the hash tells two dirty builds apart.
    pub fn is_met_by(&self, commit: &Commit, binary: Hash) -> bool {
        match self.binary {
            Some(wanted) if wanted.hash == binary => true,
            Some(_) if self.commit.is_dirty() => false,
            _ => commit.answers_to(&self.commit),
        }
    }
}

/// Names a resource on its node: `hostname`, `keepalived`, `file:/etc/motd`, `check:nginx`.
pub type ResourceKey = String;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    Hostname(HostnameSpec),
    File(FileSpec),
    Keepalived(KeepalivedSpec),
    Check(CheckSpec),
    Vip(VipSpec),
    Balancer(BalancerSpec),
    /// The node is being drained: it gives its VIPs to any peer that can hold them.
    Drain,
    Packages(PackagesSpec),
    Service(ServiceSpec),
    Sysctl(SysctlSpec),
    Firewall(FirewallSpec),
    Export(ExportSpec),
    /// The coordinator could not render this resource. The node keeps the last version it had, and reports the reason.
    Held {
        key: ResourceKey,
        reason: String,
    },
    /// A kind that this build does not know. It is reported, and whatever stands under its key is left alone.
    Unknown {
        key: ResourceKey,
        kind: String,
    },
}

impl Resource {
    pub const HOSTNAME_KEY: &str = "hostname";
    pub const KEEPALIVED_KEY: &str = "keepalived";
    pub const BALANCER_KEY: &str = "balancer";
    pub const DRAIN_KEY: &str = "drain";
    const PACKAGES_KEY: &str = "packages";
    pub const FIREWALL_KEY: &str = "firewall";

    pub fn file_key(path: &NodePath) -> ResourceKey {
        format!("file:{path}")
    }

    pub fn key(&self) -> ResourceKey {
        match self {
            Self::Hostname(_) => Self::HOSTNAME_KEY.to_owned(),
            Self::File(file) => Self::file_key(&file.path),
            Self::Keepalived(_) => Self::KEEPALIVED_KEY.to_owned(),
            Self::Check(check) => format!("check:{}", check.name),
            Self::Vip(vip) => format!("vip:{}", vip.name),
            Self::Balancer(_) => Self::BALANCER_KEY.to_owned(),
            Self::Drain => Self::DRAIN_KEY.to_owned(),
            Self::Packages(_) => Self::PACKAGES_KEY.to_owned(),
            Self::Service(service) => format!("service:{}", service.unit),
            Self::Sysctl(sysctl) => format!("sysctl:{}", sysctl.name),
            Self::Firewall(_) => Self::FIREWALL_KEY.to_owned(),
            Self::Export(export) => export.key(),
            Self::Held { key, .. } | Self::Unknown { key, .. } => key.clone(),
        }
    }

    pub fn content(&self) -> Option<Blob> {
        match self {
            Self::File(file) => Some(file.content),
            Self::Keepalived(keepalived) => keepalived.content,
            _ => None,
        }
    }

    /// Whether it is something to keep on the machine, rather than something for the agent to watch or do.
    pub fn is_kept_on_machine(&self) -> bool {
        !matches!(self, Self::Check(_) | Self::Vip(_) | Self::Drain | Self::Export(_))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostnameSpec {
    pub name: Hostname,
    pub domain: Option<Domain>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileSpec {
    pub path: NodePath,
    pub content: Blob,
    /// `None`: that of the file which Muster replaced, or 0644 for a new one. Likewise, with root, the next two.
    pub mode: Option<u32>,
    pub owner: Option<Account>,
    pub group: Option<Account>,
    /// Must succeed before the file is replaced. `{path}` in an argument stands for the candidate.
    pub validate: Option<Command>,
    pub triggers: Vec<Trigger>,
    pub on_remove: OnRemove,
    /// Its content must appear in no diff or message.
    pub sensitive: bool,
    /// It is in place before packages are installed: a repository, or its key.
    pub before_packages: bool,
}

/// What follows a change. Files that share a trigger change together, and it runs once.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Reload(Unit),
    Restart(Unit),
    Run(Command),
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reload(unit) => write!(f, "reload {unit}"),
            Self::Restart(unit) => write!(f, "restart {unit}"),
            Self::Run(command) => write!(f, "run {command}"),
        }
    }
}

/// A program and its arguments. No shell reads them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Command {
    pub program: String,
    pub arguments: Vec<String>,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.program)?;
        self.arguments.iter().try_for_each(|argument| write!(f, " {argument}"))
    }
}

/// What happens to a file when it leaves the desired state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnRemove {
    /// Put back what was there before Muster, which may be nothing.
    #[default]
    Restore,
    Keep,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckSpec {
    pub name: Name,
    pub probe: Probe,
    pub interval: Duration,
    pub timeout: Duration,
    /// Successes in a row that make a failing check pass.
    pub rise: u32,
    /// Failures in a row that make a check fail.
    pub fall: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    /// A GET that must answer with `status`, or with 200 to 399. It tests health, so no certificate is verified.
    Http {
        tls: bool,
        address: Endpoint,
        path: String,
        status: Option<u16>,
    },
    Tcp(Endpoint),
    Unit(Unit),
    Command(Command),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(commit: &str, binary: Option<&[u8]>) -> Release {
        Release {
            commit: commit.parse().unwrap(),
            arch: "x86_64".parse().unwrap(),
            binary: binary.map(Blob::of),
            trial_timeout: Duration::ZERO,
            asked_in: 1,
        }
    }

    #[test]
    fn another_build_of_a_clean_commit_will_do_but_not_of_a_dirty_one() {
        let other = Hash::of(b"other");
        assert!(release("abc1234", Some(b"one")).is_met_by(&"abc1234".parse().unwrap(), other));
        assert!(!release("abc1234", Some(b"one")).is_met_by(&"def5678".parse().unwrap(), other));
        assert!(!release("abc1234-dirty", Some(b"one")).is_met_by(&"abc1234-dirty".parse().unwrap(), other));
        assert!(release("abc1234-dirty", None).is_met_by(&"abc1234-dirty".parse().unwrap(), other));
    }
}
