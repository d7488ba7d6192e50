//! `[[packages]]`, `[[services]]`, `[[sysctls]]` and `[[firewall]]`.

use std::collections::BTreeSet;

use ipnet::IpNet;
use muster_shared::desired::{PackageState, Resource};
use muster_shared::names::Name;
use serde::{Deserialize, Serialize};

use super::Selector;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// Packages, services and sysctls. Those with one key [`merge`] on a node that gets several.
    pub settings: Vec<(Selector, Resource)>,
    /// The first that matches a packet decides.
    pub firewall: Vec<Rule>,
}

/// A part that is empty matches every packet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub select: Selector,
    pub verdict: Verdict,
    /// As nft names them.
    pub protocols: BTreeSet<String>,
    /// The first and the last of each range.
    pub ports: BTreeSet<(u16, u16)>,
    pub sources: BTreeSet<Source>,
    pub interface: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Accept,
    Drop,
    Reject,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Network(IpNet),
    Pool(Name),
}

/// Adds what another entry says under the same key, or tells where the two disagree.
pub fn merge(known: &mut Resource, more: &Resource) -> Result<(), String> {
    let both = |what: &str, one: &dyn ToString, other: &dyn ToString| {
        Err(format!("one entry wants {what} {}, and another {}", one.to_string(), other.to_string()))
    };
    match (known, more) {
        (Resource::Packages(known), Resource::Packages(more)) => {
            for (name, state) in &more.packages {
                match (known.packages.entry(name.clone()).or_insert_with(|| state.clone()), state) {
                    (known, _) if known == state => {}
                    (PackageState::Pinned(_), PackageState::Present) => {}
                    (known @ PackageState::Present, PackageState::Pinned(_)) => *known = state.clone(),
                    (known, _) => return both(&format!("the package {name}"), known, state),
                }
            }
        }
        (Resource::Service(known), Resource::Service(more)) => {
            for (known, said, [yes, no]) in [
                (&mut known.running, more.running, ["running", "stopped"]),
                (&mut known.enabled, more.enabled, ["enabled", "disabled"]),
            ] {
                if said.is_some_and(|said| *known.get_or_insert(said) != said) {
                    return both(more.unit.as_str(), &yes, &no);
                }
            }
        }
        (Resource::Sysctl(known), Resource::Sysctl(more)) if known.value != more.value => {
            return both(&format!("{} to be", more.name), &known.value, &more.value);
        }
        _ => {}
    }
    Ok(())
}
