//! Packages, services, sysctls and the firewall.

use super::*;

pub fn resources() -> Vec<(Resource, ResourceFrame)> {
    Vec::new()
}
