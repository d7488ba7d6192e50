//! How much a fleet file can hold. docs/limits.md states each, and a test keeps it true.

use std::time::Duration;

use muster_shared::wire::MAX_RESOURCES;

pub const MAX_FLEET_FILE: u64 = 16 << 20;
pub const MAX_NESTING: usize = 32;
pub const MAX_DURATION: Duration = Duration::from_secs(30 * 86_400);

pub const MAX_POOLS: usize = 1000;
/// Listed or ordered, in all pools together.
pub const MAX_MACHINES: usize = 100_000;
/// Each needs a router ID of its own.
pub const MAX_VIPS: usize = 255;
/// An advert has room for no more in keepalived.
pub const MAX_VIP_ADDRESSES: usize = 20;
pub const MAX_WEBHOOKS: usize = 16;

/// Files, checks and exports, in the whole fleet.
pub const MAX_ENTRIES: usize = 200_000;
/// The names in their selectors. Each file of a directory has a copy.
pub const MAX_SELECTED: usize = 2_000_000;
/// What the fleet file can give one node. The rest is left for its hostname, VIPs, balancer and firewall.
pub const MAX_OF_A_NODE: usize = MAX_RESOURCES - 1000;
/// Services and sysctls, in the whole fleet.
pub const MAX_SETTINGS: usize = 5000;
/// The entries under a key such as `firewall`, and the names, ports or sources in one of them.
pub const MAX_LISTED: usize = 1000;

/// The files and directories in one `source`.
pub const MAX_IN_SOURCE: usize = 20_000;
pub const MAX_SOURCE_DEPTH: usize = 64;

pub const MAX_TEMPLATE: u64 = 1 << 20;
pub const MAX_TEMPLATES: usize = 20_000;
/// All templates together.
pub const MAX_TEMPLATE_BYTES: usize = 64 << 20;

#[cfg(test)]
mod tests;
