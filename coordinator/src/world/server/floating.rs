//! The address that a cloud has given a floating VIP.

use std::collections::BTreeSet;
use std::net::IpAddr;

use muster_shared::names::Name;
use serde::{Deserialize, Serialize};

use crate::fleet::cloud::Account;
use crate::providers::cloud::FloatingIp;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FloatingRecord {
    /// `None` once the VIP is gone.
    pub source: Option<FloatingSource>,
    /// It may be from an earlier source, until `current`.
    pub ip: Option<FloatingIp>,
    pub current: bool,
    /// Muster created `ip` for this VIP, and so releases it.
    pub owned: bool,
    /// The accounts that may have addresses which were made for this VIP and are not in use. Set before each create.
    pub unswept: Vec<Account>,
    /// Addresses with this VIP's label that are not Muster's to release: they were adopted, or there before.
    pub spared: BTreeSet<IpAddr>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FloatingSource {
    pub account: Account,
    pub adopt: Option<String>,
    pub zone: Name,
}

impl FloatingSource {
    pub fn gives_same_address(&self, other: &Self) -> bool {
        self.account.is_same_cloud(&other.account) && self.adopt == other.adopt
    }
}

impl FloatingRecord {
    pub fn sweep_later(&mut self, account: &Account) {
        self.unswept.retain(|other| other.key() != account.key());
        self.unswept.push(account.clone());
    }

    /// Gives up its source, and what was made there unless a VIP still uses that.
    pub fn leave_source(&mut self) {
        match self.source.take() {
            // What it adopted stays. But what was made for it and then named is still its own.
            Some(source) if source.adopt.is_some() && !self.owned => {
                self.spared.extend(self.ip.as_ref().map(|ip| ip.address))
            }
            Some(source) => self.sweep_later(&source.account),
            None => {}
        }
        self.current = false;
    }
}
