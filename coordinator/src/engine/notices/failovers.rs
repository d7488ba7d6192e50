//! Tells a failover from a handover, for generated and hand-written VIPs alike.

use std::collections::BTreeMap;
use std::net::IpAddr;

use muster_shared::report::VrrpState;

use super::MOST_LISTED;
use crate::engine::Engine;
use crate::plan::vip::state::{self, VipState};
use crate::world::{Failover, Holder, News, Node, Now, Phase, World};

impl Engine {
    pub(super) fn follow_holders(&mut self, now: Now) {
        let (mut holders, mut failovers) = (BTreeMap::new(), Vec::new());
        for vip in state::all(&self.world).iter().filter(|vip| vip.peers.len() > 1) {
            // The names of hand-written instances need not differ.
            let Some(&address) = vip.addresses.first() else { continue };
            let (holder, failover) = judge(&self.world, vip, address, now);
            holders.extend(holder.map(|holder| (address, holder)));
            failovers.extend(failover);
        }
        self.world.vip_holders.remove_where(|address, _| !holders.contains_key(address));
        holders.into_iter().for_each(|(address, holder)| self.world.vip_holders.insert(address, holder));
        for failover in failovers {
            self.world.seen.tally.failovers.inc();
            for webhook in self.webhook_names() {
                let last = self.world.notices.iter().rev().find(|(_, notice)| {
                    notice.webhook == webhook && !notice.tried && matches!(notice.news, News::VipFailover { .. })
                });
                match last.map(|(key, _)| *key) {
                    Some(key) => _ = self.world.notices.update(&key, |notice| add(&mut notice.news, failover.clone())),
                    None => self.post(&webhook, News::VipFailover { count: 1, failovers: vec![failover.clone()] }, now),
                }
            }
        }
    }
}

/// The latest are kept, since they say where the VIPs are now.
fn add(news: &mut News, failover: Failover) {
    if let News::VipFailover { count, failovers } = news {
        *count += 1;
        failovers.push(failover);
        failovers.drain(..failovers.len().saturating_sub(MOST_LISTED));
    }
}

/// The VIP's record from now on, and the failover that has led to it.
fn judge(world: &World, vip: &VipState<'_>, address: IpAddr, now: Now) -> (Option<Holder>, Option<Failover>) {
    let known = world.vip_holders.get(&address);
    let [master] = vip.masters()[..] else { return (known.cloned(), None) };
    let roster = vip.generated.and_then(|(_, roster)| roster);
    let mut awaited = known.map(|known| known.awaited.clone()).unwrap_or_default();
    awaited.extend(roster.filter(|roster| roster.homing).and_then(|roster| Some(roster.peers.first()?.node.clone())));
    awaited.retain(|id| vip.peers.iter().any(|(peer, _)| peer.id == *id));
    let is_preferred =
        vip.generated.is_some_and(|(definition, _)| definition.vip.prefer.as_ref() == Some(&master.name));
    let is_awaited = awaited.remove(&master.id) || is_preferred;

    let is_peer = |node: &&Node| {
        let is_active =
            roster.is_none_or(|roster| roster.peer(&node.id).is_some_and(|peer| peer.phase == Phase::Active));
        is_active && node.virtual_addresses.contains(&address)
    };
    let former = known.filter(|known| known.node != master.id).and_then(|known| world.nodes.get(&known.node));
    let mut failover = None;
    if let Some(former) = former.filter(is_peer) {
        let said = vip.peers.iter().find(|(peer, _)| peer.id == former.id).and_then(|(_, vrrp)| *vrrp);
        match said.map(|vrrp| vrrp.state) {
            // It may be master too, for all that is known.
            None if former.absence.is_none() => return (known.cloned(), None),
            // A generated VIP does not go back by itself, unless it prefers the node.
            _ if former.is_excused() => awaited.extend(roster.is_none().then(|| former.id.clone())),
            Some(VrrpState::Backup) if is_awaited => {}
            _ => {
                let (from, to) = (former.name.clone(), master.name.clone());
                failover = Some(Failover { vip: world.seen.mask.hide(&vip.name), address, from, to, at: now.wall });
            }
        }
    }
    (Some(Holder { node: master.id.clone(), awaited }), failover)
}
