//! Packages, services, sysctls and the firewall.

use super::*;

pub fn resources() -> Vec<(Resource, ResourceFrame)> {
    let states = [("a", PackageState::Present), ("b", PackageState::Absent), ("c", PackageState::Pinned("1".into()))];
    vec![
        (
            Resource::Packages(PackagesSpec { packages: states.map(|(name, state)| (name.into(), state)).into() }),
            frame("packages", "packages", bytes![b"\x03\x01a\0\x01b\x01\x01c\x02\x011"]),
        ),
        (
            Resource::Service(ServiceSpec { unit: parsed("u"), running: Some(true), enabled: None }),
            frame("service:u", "service", bytes![b"\x01u\x01\x01\0"]),
        ),
        (
            Resource::Sysctl(SysctlSpec { name: "a.b".into(), value: "1".into(), file: parsed("/f") }),
            frame("sysctl:a.b", "sysctl", bytes![b"\x03a.b\x011\x02/f"]),
        ),
        (Resource::Firewall(FirewallSpec { ruleset: "r".into() }), frame("firewall", "firewall", bytes![b"\x01r"])),
    ]
}
