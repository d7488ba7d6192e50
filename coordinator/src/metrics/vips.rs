//! VRRP and the balancers, by VIP.

use std::collections::BTreeSet;

use muster_shared::report::VrrpState;
use muster_shared::text;

use super::{Labels, Sheet, label};
use crate::plan::vip::state::{self, VipState};
use crate::world::World;

/// Nodes name hand-written instances themselves, as many as they like.
const MOST_VIPS: usize = 500;

fn count(vip: &VipState<'_>, state: VrrpState) -> usize {
    vip.peers.iter().filter(|(_, vrrp)| vrrp.is_some_and(|vrrp| vrrp.state == state)).count()
}

pub(super) fn add(sheet: &mut Sheet, world: &World) {
    let mut vips: Vec<_> = state::all(world).into_iter().map(|vip| (vip.problem(world).is_some(), vip)).collect();
    let troubled = vips.iter().filter(|(is_troubled, _)| *is_troubled).count();
    // No problem is known of a VIP whose peers are away, and no holder either.
    let unknown = vips.iter().filter(|(is_troubled, vip)| !is_troubled && vip.masters().is_empty()).count();
    let totals = [("ok", vips.len() - troubled - unknown), ("troubled", troubled), ("unknown", unknown)];
    sheet.gauges(
        "vips",
        "VIPs by their state; each is in one",
        totals.map(|(state, count)| (vec![label("state", state)], count)),
    );

    // What one node alone speaks of goes last, so that it cannot crowd out the VIPs of others.
    vips.sort_by_key(|(is_troubled, vip)| (vip.generated.is_none(), vip.peers.len() < 2, !is_troubled));
    let labelled = vips.iter().map(|(is_troubled, vip)| {
        let address = vip.addresses.first().map_or(String::new(), ToString::to_string);
        let name = text::clip(&world.seen.mask.hide(&vip.name), 64);
        (vec![label("vip", name), label("address", address)], *is_troubled, vip)
    });
    // Prometheus objects to two series with the same labels.
    let mut seen = BTreeSet::new();
    let shown: Vec<_> = labelled.filter(|(labels, ..)| seen.insert(labels.clone())).take(MOST_VIPS).collect();

    let troubles = shown.iter().map(|(labels, is_troubled, _)| (labels.clone(), *is_troubled));
    sheet.gauges("vip_troubled", "Whether a VIP is known to have a problem", troubles);
    let mut by_vip = |name, help, value: fn(&VipState<'_>) -> usize| {
        sheet.gauges(name, help, shown.iter().map(|(labels, _, vip)| (labels.clone(), value(vip))));
    };
    by_vip("vip_peers", "The peers of a VIP, online or not", |vip| vip.peers.len());
    by_vip("vip_masters", "The peers that say they are master", |vip| count(vip, VrrpState::Master));
    by_vip("vip_backups", "The peers that say they are backup", |vip| count(vip, VrrpState::Backup));
    let holders = shown.iter().filter_map(|(labels, _, vip)| match vip.masters()[..] {
        [only] => Some(([&labels[..], &[label("node", &only.name)]].concat(), 1)),
        _ => None,
    });
    sheet.gauges("vip_holder_info", "The one node that holds a VIP", holders);
    let backends = shown.iter().flat_map(|(labels, _, vip)| backends(world, vip, labels));
    sheet.gauges("vip_backends", "A service's backends, as the holder's balancer sees them", backends);
}

/// Nothing for a service of which the holder has said nothing.
fn backends(world: &World, vip: &VipState<'_>, labels: &Labels) -> Vec<(Labels, usize)> {
    let status = vip.masters().first().and_then(|holder| world.seen.presence.get(&holder.id)?.status.as_ref());
    let (Some((definition, _)), Some(status)) = (vip.generated, status) else { return Vec::new() };
    let mut series = Vec::new();
    for service in definition.vip.services.keys() {
        let own = || status.backends.iter().filter(|one| one.vip == *definition.name && one.service == *service);
        for (state, is_up) in [("up", true), ("down", false)].into_iter().filter(|_| own().next().is_some()) {
            let labels = [&labels[..], &[label("service", service), label("state", state)]].concat();
            series.push((labels, own().filter(|backend| backend.up == is_up).count()));
        }
    }
    series
}
