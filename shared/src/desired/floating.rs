//! What the holder of a cloud VIP needs to move the address to its own server.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FloatingSpec {
    /// The base URL of the cloud's API.
    pub endpoint: String,
    pub credentials: CloudCredentials,
    pub route: Route,
}

/// An API token, or `USER:KEY` for IBM Cloud.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CloudCredentials(pub String);

impl fmt::Debug for CloudCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

/// An address, and this node's server, as the cloud calls them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    Hetzner {
        floating_ip: i64,
        server: i64,
    },
    /// `peers` are the other servers that may have the alias.
    HetznerAlias {
        network: i64,
        alias: std::net::IpAddr,
        server: i64,
        peers: Vec<i64>,
    },
    Cloudscale {
        floating_ip: std::net::IpAddr,
        server: String,
    },
    /// `target` is the server's own public address.
    Ibm {
        subnet: i64,
        target: std::net::IpAddr,
    },
}
