//! What a node needs to hold virtual IPs and to balance connections.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Command, FloatingSpec, OnRemove};
use crate::blob::Blob;
use crate::names::Name;

/// Where keepalived's config goes.
pub const KEEPALIVED_CONFIG: &str = "/etc/keepalived/keepalived.conf";

/// Holds 1 while the node is drained, and else 0. It is on disk, so that a drain holds through a reboot.
pub const DRAIN_FILE: &str = "/var/lib/muster-vrrp/drain";
/// Where the other files lie that generated instances track. Each boot starts without them.
pub const TRACK_DIRECTORY: &str = "/run/muster-vrrp";

/// A file that generated instances track. It holds 1 while what it names is so, and else 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Track<'a> {
    Drain,
    /// The balancer is not running, or has not checked its backends yet. For a moment after it dies, this holds 9.
    Unbalanced,
    /// The balancer runs and does not answer.
    Stalled,
    /// The node holds this VIP.
    Holder(&'a Name),
    /// A check that this VIP tracks fails.
    Unfit(&'a Name),
}

impl Track<'_> {
    /// What the config calls it.
    pub fn name(self) -> String {
        match self {
            Self::Drain => "muster.drain".to_owned(),
            Self::Unbalanced => "muster.unbalanced".to_owned(),
            Self::Stalled => "muster.stalled".to_owned(),
            Self::Holder(vip) => format!("muster.holder.{vip}"),
            Self::Unfit(vip) => format!("muster.unfit.{vip}"),
        }
    }

    pub fn path(self) -> String {
        if self == Self::Drain { DRAIN_FILE.to_owned() } else { format!("{TRACK_DIRECTORY}/{}", self.name()) }
    }
}

/// One keepalived runs both a user's own config and the instances that Muster generates.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeepalivedSpec {
    /// The user's own config. With neither this nor `generated`, keepalived is stopped, and is not started again
    /// when the resource goes: the VIPs live on elsewhere, and their peers no longer list this node.
    pub content: Option<Blob>,
    pub generated: Option<String>,
    pub on_remove: OnRemove,
    pub sensitive: bool,
}

/// What the agent does for a generated VRRP instance, beside keepalived.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VipSpec {
    /// Also the name of the instance.
    pub name: Name,
    pub addresses: Vec<IpAddr>,
    pub interface: String,
    /// The checks whose failure gives the VIP up.
    pub track: Vec<Name>,
    pub on_master: Option<Command>,
    pub on_backup: Option<Command>,
    pub floating: Option<FloatingSpec>,
}

/// Muster's own HAProxy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BalancerSpec {
    /// All but the `global` section, which is the agent's. The agent reads its `listen VIP:SERVICE`, `bind ADDRESS`
    /// and `server ADDRESS` lines.
    pub config: String,
    /// The backends whose connections are counted and reported.
    pub draining: Vec<SocketAddr>,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A coordinator writes these into configs, and agents of every release write the files.
    #[test]
    fn the_tracked_files_keep_their_paths() {
        let vip = "front".parse().unwrap();
        let tracks = [Track::Drain, Track::Unbalanced, Track::Stalled, Track::Holder(&vip), Track::Unfit(&vip)];
        let paths = [
            "/var/lib/muster-vrrp/drain",
            "/run/muster-vrrp/muster.unbalanced",
            "/run/muster-vrrp/muster.stalled",
            "/run/muster-vrrp/muster.holder.front",
            "/run/muster-vrrp/muster.unfit.front",
        ];
        assert_eq!(tracks.map(Track::path), paths);
        assert_eq!(Track::Drain.name(), "muster.drain");
    }
}
