//! Cloud accounts, and the pools whose machines they make.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use muster_shared::names::{Endpoint, Name};
use serde::{Deserialize, Serialize};

use super::{Access, SecretRef};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cloud {
    Hetzner,
    Cloudscale,
    Ibm,
}

impl fmt::Display for Cloud {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hetzner => "Hetzner",
            Self::Cloudscale => "cloudscale",
            Self::Ibm => "IBM Cloud",
        })
    }
}

/// A `[providers.NAME]` that is a cloud.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub name: Name,
    pub cloud: Cloud,
    /// The base URL of the API, with no slash at its end.
    pub endpoint: String,
    /// An API token, or `USER:KEY` for IBM Cloud.
    pub credentials: SecretRef,
    /// What the peers of a cloud VIP get instead.
    pub vip_credentials: Option<SecretRef>,
    pub poll_interval: Duration,
    pub ready_timeout: Duration,
    /// How long a machine is given to shut down before it is powered off.
    pub shutdown_timeout: Duration,
    /// Where its machines find the coordinator, if not at the advertised addresses.
    pub join_address: Option<Endpoint>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CloudPool {
    pub account: Account,
    pub size: usize,
    /// Where its machines may go: never empty, and without the zones that refuse a control plane if it is one.
    pub zones: BTreeSet<Name>,
    pub shape: Shape,
    pub user_data: Option<SecretRef>,
    /// Set where the image runs no user data: how to log in and install the agent. Each machine fills in its address.
    pub ssh: Option<Access>,
}

/// What a machine is made from. A field that its cloud does not have is left at its default.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// Hetzner's server type, or cloudscale's flavor.
    pub machine_type: Option<String>,
    /// An image, or IBM Cloud's OS reference code.
    pub image: String,
    /// Names or labels of stored keys; at cloudscale, whole public keys.
    pub ssh_keys: Vec<String>,
    /// A private network that exists, by name or ID.
    pub network: Option<String>,
    /// A placement or server group that exists, by name or ID.
    pub group: Option<String>,
    pub volume_size_gb: Option<u32>,
    pub cpus: Option<u32>,
    pub memory_mb: Option<u32>,
    pub domain: Option<String>,
    pub local_disk: bool,
    pub hourly: bool,
    /// In Mbit/s.
    pub port_speed: Option<u32>,
}
