//! Packages, services, sysctls and the firewall, in a plan's words.

use std::collections::BTreeMap;

use muster_shared::desired::Resource;

/// Each property by name. Empty for other kinds.
pub fn attributes(resource: &Resource) -> BTreeMap<String, String> {
    let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
    match resource {
        Resource::Packages(spec) => (spec.packages.iter().map(|(name, state)| (name.clone(), state.to_string())))
            .chain([pair("then", "one transaction, which cannot be undone in full")])
            .collect(),
        Resource::Service(spec) => {
            let state = spec.running.map(|running| pair("state", if running { "running" } else { "stopped" }));
            let boot = spec.enabled.map(|enabled| pair("at boot", if enabled { "enabled" } else { "disabled" }));
            state.into_iter().chain(boot).collect()
        }
        Resource::Sysctl(spec) => [pair("value", &spec.value)].into(),
        Resource::Firewall(_) => [pair("then", "load it with nftables, which is installed if it is missing")].into(),
        _ => BTreeMap::new(),
    }
}

/// What it means that this leaves, where that is not simply a return to what was there.
pub fn removal(resource: &Resource) -> Option<&'static str> {
    match resource {
        Resource::Packages(_) => Some("those that Muster installed are removed, which cannot be undone in full"),
        Resource::Firewall(_) => Some("Muster's table is deleted, so nothing of Muster's filters what comes in"),
        _ => None,
    }
}

/// What to show a diff of.
pub fn text(resource: &Resource) -> Option<&str> {
    if let Resource::Firewall(spec) = resource { Some(&spec.ruleset) } else { None }
}
