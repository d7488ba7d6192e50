//! Gets and gives back the addresses of floating VIPs.

use muster_shared::names::Name;

use super::Call;
use crate::engine::{Engine, Refusal};
use crate::fleet::Fleet;
use crate::fleet::cloud::Account;
use crate::plan::cloud::floating::{self, Step};
use crate::providers::cloud::{CloudError, FloatingIp};
use crate::world::{EventKind, FloatingSource, Now};

impl Engine {
    /// An address cannot follow its VIP to another cloud, where the peers arrive one by one.
    pub(in crate::engine) fn check_floating_ips(&self, fleet: &Fleet) -> Result<(), Refusal> {
        for (vip, record) in self.world.floating_ips.iter().filter(|(_, record)| record.ip.is_some()) {
            if record
                .source
                .as_ref()
                .zip(floating::source(fleet, vip))
                .is_some_and(|(old, new)| !old.account.is_same_cloud(&new.account))
            {
                return Err(Refusal::Conflict(format!(
                    "the floating IP of VIP {vip} cannot move to another cloud; add a second VIP in a new pool there, and remove this one afterwards"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn want_floating_ips(&mut self, fleet: &Fleet) {
        // The file may have what the calls were lacking, such as another token.
        let renew = |old: &mut Account| {
            let mut accounts = fleet.cloud_pools().map(|(_, pool)| &pool.account);
            accounts
                .find(|new| new.name == old.name && new.is_same_cloud(old))
                .into_iter()
                .for_each(|new| *old = new.clone());
        };
        self.world.floating_ips.update_where(
            |_| true,
            |record| {
                record.source.iter_mut().map(|source| &mut source.account).chain(&mut record.unswept).for_each(renew)
            },
        );
        for (vip, source) in fleet.vips.keys().filter_map(|vip| Some((vip, floating::source(fleet, vip)?))) {
            let mut record = self.world.floating_ips.get(vip).cloned().unwrap_or_default();
            if record.source.as_ref().is_some_and(|old| !old.gives_same_address(&source)) {
                record.leave_source();
            }
            record.source = Some(source);
            self.world.floating_ips.insert(vip.clone(), record);
        }
    }

    /// Hands the addresses in the records to all that renders with them.
    pub(in crate::engine) fn follow_floating_ips(&mut self) {
        let floating = self
            .world
            .floating_ips
            .iter()
            .filter_map(|(vip, record)| Some((vip.clone(), record.ip.clone()?)))
            .collect();
        if self.world.seen.floating != floating {
            self.renderer.observe_floating(&floating);
            self.world.seen.floating = floating;
            self.stale.extend(self.world.nodes.keys().cloned());
        }
    }

    pub(super) fn take_floating_step(&mut self, vip: &Name, step: Step) {
        let (account, call) = match step {
            Step::Acquire(source) => {
                // After a restore its address is only looked up again, and another with its label may be newer.
                let has_one =
                    self.world.floating_ips.get(vip).is_some_and(|record| record.owned && record.ip.is_some());
                if source.adopt.is_none() && !has_one {
                    self.world.floating_ips.update(vip, |record| record.sweep_later(&source.account));
                }
                (source.account.clone(), Call::Acquire(vip.clone(), source))
            }
            Step::Sweep(account) => (
                account,
                Call::Sweep {
                    vip: vip.clone(),
                    keep: self
                        .world
                        .seen
                        .floating
                        .values()
                        .map(|ip| ip.address)
                        .chain(self.world.floating_ips.values().flat_map(|record| record.spared.clone()))
                        .collect(),
                },
            ),
            Step::Retire => {
                self.world.floating_ips.update(vip, |record| {
                    record.leave_source();
                    record.ip = None;
                });
                self.world.seen.clouds.floating.remove(vip);
                return self.follow_floating_ips();
            }
            Step::Forget => return drop(self.world.floating_ips.remove(vip)),
        };
        self.world.seen.clouds.floating.entry(vip.clone()).or_default().underway = true;
        self.call(account, call);
    }

    fn floating_call_ended(&mut self, vip: &Name, error: Option<CloudError>, now: Now) {
        let error = error.map(|error| self.tamed(error));
        self.world.seen.clouds.floating.entry(vip.clone()).or_default().end(error, now.up);
    }

    pub(super) fn acquired(
        &mut self,
        vip: &Name,
        source: &FloatingSource,
        result: Result<FloatingIp, CloudError>,
        now: Now,
    ) {
        let rival = |ip: &FloatingIp| {
            let in_force =
                self.world.fleet().into_iter().flat_map(|fleet| fleet.vips.keys()).filter(|other| *other != vip);
            in_force
                .filter(|other| self.world.floating_ips.get(*other).is_some_and(|record| record.current))
                .find(|other| self.world.seen.floating.get(*other).is_some_and(|its| its.address == ip.address))
                .cloned()
        };
        let result = result.and_then(|ip| match rival(&ip) {
            Some(other) => Err(CloudError::Permanent(format!("{} is the address of VIP {other}", ip.address))),
            None => Ok(ip),
        });
        self.floating_call_ended(vip, result.as_ref().err().cloned(), now);
        let is_wanted = self
            .world
            .floating_ips
            .get(vip)
            .and_then(|record| record.source.as_ref())
            .is_some_and(|wanted| wanted.gives_same_address(source));
        if let Some(ip) = result.ok().filter(|_| is_wanted) {
            self.world.record_of_vip(
                now,
                EventKind::Membership,
                vip.as_str(),
                None,
                &format!("VIP {vip} has the floating IP {}", ip.address),
            );
            // Once another VIP has adopted an address, the one that it was made for has no say over it.
            self.world
                .floating_ips
                .update_where(|_| source.adopt.is_some(), |record| _ = record.spared.insert(ip.address));
            self.world.floating_ips.update(vip, |record| {
                let is_kept = record.owned && record.ip.as_ref().is_some_and(|old| old.address == ip.address);
                record.owned = is_kept || source.adopt.is_none();
                if record.owned {
                    record.spared.remove(&ip.address);
                }
                (record.ip, record.current) = (Some(ip), true);
            });
            self.follow_floating_ips();
        }
    }

    pub(super) fn swept(
        &mut self,
        vip: &Name,
        account: &Account,
        result: Result<Vec<FloatingIp>, CloudError>,
        now: Now,
    ) {
        self.floating_call_ended(vip, result.as_ref().err().cloned(), now);
        let Ok(released) = result else { return };
        self.world.floating_ips.update(vip, |record| record.unswept.retain(|other| other.key() != account.key()));
        for ip in released {
            self.world
                .seen
                .clouds
                .watches
                .values_mut()
                .for_each(|watch| watch.addresses.retain(|other| other.address != ip.address));
            self.world.record_of_vip(
                now,
                EventKind::Membership,
                vip.as_str(),
                None,
                &format!("the floating IP {} is released", ip.address),
            );
        }
    }
}
