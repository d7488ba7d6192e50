//! Virtual addresses that are not where their instance's state says.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use muster_shared::report::VrrpState;

use super::instance::Instance;
use crate::facts::addresses::all_addresses;
use crate::host::process::Process;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Misplaced {
    pub instance: String,
    /// Else it is there, and should not be.
    is_lost: bool,
    address: String,
    /// `None` if it is not Muster's to repair: to a hand-written backup, the address may be the node's own.
    device: Option<String>,
}

pub fn held() -> BTreeSet<IpAddr> {
    all_addresses().into_iter().flatten().map(|(address, _)| address.ip).collect()
}

pub fn misplaced(instances: &[Instance], held: &BTreeSet<IpAddr>) -> Vec<Misplaced> {
    let may_hold = |instance: &&Instance| matches!(instance.state, VrrpState::Master | VrrpState::Unknown);
    let mut found = Vec::new();
    for instance in instances {
        for address in &instance.addresses {
            let is_lost = instance.state == VrrpState::Master && !held.contains(&address.ip);
            if is_lost || held.contains(&address.ip) && !instances.iter().filter(may_hold).any(|it| it.has(address.ip))
            {
                let device = address.device.clone().filter(|_| is_lost || instance.is_generated);
                found.push(Misplaced {
                    instance: instance.name.clone(),
                    is_lost,
                    address: address.text.clone(),
                    device,
                });
            }
        }
    }
    found
}

impl Misplaced {
    pub fn problem(&self) -> String {
        let what = if self.is_lost { "it is master, and has lost" } else { "it is not master, and still has" };
        format!("{what} {}", self.address)
    }

    /// `None` if it is not to be tried.
    pub fn repair(&self) -> Option<Result<()>> {
        let ip = |verb, address: &str, device: &str| {
            Process::new("ip", ["address", verb, address, "dev", device], TIMEOUT).run().map(drop)
        };
        let device = self.device.as_deref()?;
        if self.is_lost {
            return Some(ip("add", &self.address, device));
        }
        // Whoever put it there may have chosen another interface or prefix.
        let is_it = |found: IpAddr| self.address.split('/').next().and_then(|ip| ip.parse().ok()) == Some(found);
        let (found, _) = all_addresses()?.into_iter().find(|(found, _)| is_it(found.ip))?;
        Some(ip("delete", &format!("{}/{}", found.ip, found.prefix), &found.interface))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_taken_away_only_from_a_generated_instance_and_only_if_no_other_may_hold_it() {
        let judge = |instances: &[(VrrpState, bool)], is_held: bool| -> Vec<_> {
            let instance = |(state, is_generated): &(VrrpState, bool)| {
                let mut instance = Instance { is_generated: *is_generated, ..Instance::new("front", *state) };
                instance.add_address(&["192.0.2.100/24", "dev", "eth0"], true);
                instance
            };
            let instances: Vec<_> = instances.iter().map(instance).collect();
            let held = instances[0].ips().filter(|_| is_held).collect();
            misplaced(&instances, &held).iter().map(|found| (found.is_lost, found.device.is_some())).collect()
        };
        assert_eq!(judge(&[(VrrpState::Master, false)], false), [(true, true)]);
        assert_eq!(judge(&[(VrrpState::Stopped, true)], true), [(false, true)]);
        assert_eq!(judge(&[(VrrpState::Backup, false)], true), [(false, false)]);
        assert_eq!(judge(&[(VrrpState::Backup, true), (VrrpState::Master, false)], true), []);
        assert_eq!(judge(&[(VrrpState::Unknown, true)], true), []);
    }
}
