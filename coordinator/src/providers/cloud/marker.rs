//! How this fleet's servers, addresses and groups are told from other people's.

use std::collections::BTreeMap;

use muster_shared::blob::Hash;
use muster_shared::names::{Name, NodeId};

use super::Order;

pub const FLEET: &str = "muster-fleet";
pub const NODE: &str = "muster-node";
const POOL: &str = "muster-pool";
const VIP: &str = "muster-vip";

pub type Labels = BTreeMap<String, String>;

/// The fleet's 12 hex digits.
#[derive(Clone)]
pub struct Marker(String);

impl Marker {
    pub fn new(fleet: &str) -> Option<Self> {
        fleet.parse::<NodeId>().is_ok().then(|| Self(fleet.to_owned()))
    }

    pub fn fleet(&self) -> &str {
        &self.0
    }

    pub fn labels(&self, more: &[(&str, &str)]) -> Labels {
        more.iter().chain(&[(FLEET, self.fleet())]).map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    pub fn of_server(&self, order: &Order) -> Labels {
        self.labels(&[(NODE, order.node.as_str()), pool_label(&order.pool)])
    }

    pub fn of_group(&self, order: &Order) -> Labels {
        self.labels(&[pool_label(&order.pool)])
    }

    pub fn of_address(&self, vip: &Name) -> Labels {
        self.labels(&[(VIP, vip.as_str())])
    }

    pub fn is_on(&self, labels: &Labels) -> bool {
        labels.get(FLEET) == Some(&self.0)
    }

    pub fn node(&self, labels: &Labels) -> Option<NodeId> {
        labels.get(NODE).filter(|_| self.is_on(labels))?.parse().ok()
    }

    pub fn vip(&self, labels: &Labels) -> Option<Name> {
        labels.get(VIP).filter(|_| self.is_on(labels))?.parse().ok()
    }

    /// The name of one of Muster's own groups. It is short, and marks the group where there are no labels.
    pub fn group(&self, pool: &Name, zone: &Name, number: usize) -> String {
        format!("m{}-{:.6}", self.0, Hash::of(format!("{pool} {zone} {number}").as_bytes()))
    }

    pub fn names_group(&self, name: &str) -> bool {
        let rest = name.strip_prefix(&format!("m{}-", self.0));
        rest.is_some_and(|rest| rest.len() == 6 && rest.bytes().all(|b| b.is_ascii_hexdigit()))
    }
}

/// A pool's name as a label, which is only for people to read.
fn pool_label(pool: &Name) -> (&'static str, &str) {
    (POOL, pool.as_str().trim_matches(|c: char| !c.is_ascii_alphanumeric()))
}
