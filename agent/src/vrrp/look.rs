//! One look at keepalived and its addresses. It blocks.

use muster_shared::desired::Track;
use muster_shared::report::VrrpState;

use super::addresses::{self, Misplaced};
use super::config::Config;
use super::follower::Aim;
use super::instance::Instance;
use super::{dump, tracks};
use crate::host::systemd::UnitState;
use crate::layout::Layout;
use crate::resources::KEEPALIVED_UNIT;

#[derive(Default)]
pub struct Look {
    pub instances: Vec<Instance>,
    pub misplaced: Vec<Misplaced>,
    /// The instance of each address that was put right.
    pub repaired: Vec<String>,
}

/// Repairs what it finds among `suspected`, which an earlier look has found too.
pub fn look(layout: &Layout, aim: &Aim, suspected: &[Misplaced]) -> Look {
    if aim.enforces {
        tracks::set(layout, Track::Drain, aim.is_drained);
    }
    if layout.is_confined() {
        return Look { instances: Config::on_disk(layout).instances, ..Look::default() };
    }
    let mut instances = instances(layout);
    instances.retain(|instance| aim.is_managed || instance.state != VrrpState::Stopped);
    let (mut misplaced, mut repaired) = (addresses::misplaced(&instances, &addresses::held()), Vec::new());
    misplaced.retain(|found| {
        let may_repair = aim.enforces && aim.is_managed && suspected.contains(found);
        let Some(result) = may_repair.then(|| found.repair()).flatten() else { return true };
        let outcome = result.as_ref().map_or_else(|error| format!("{error:#}"), |()| "that is put right".to_owned());
        tracing::warn!("VRRP instance {}: {}; {outcome}", found.instance, found.problem());
        repaired.extend(result.is_ok().then(|| found.instance.clone()));
        result.is_err()
    });
    Look { instances, misplaced, repaired }
}

fn instances(layout: &Layout) -> Vec<Instance> {
    let service = UnitState::of(KEEPALIVED_UNIT).ok();
    let is_stopped = service.as_ref().is_some_and(|service| service.is_stopped() || service.has_crashed());
    let mut declared = Config::on_disk(layout).instances;
    let running = service.filter(|_| !is_stopped).and_then(|service| dump::ask(service.main_pid));
    running.unwrap_or_else(|| {
        let held = addresses::held();
        for instance in &mut declared {
            if is_stopped {
                instance.state = VrrpState::Stopped;
            } else if instance.ips().any(|ip| held.contains(&ip)) && !instance.is_generated {
                // Of a generated one, a guess would run hooks and move a cloud address.
                instance.state = VrrpState::Master;
            }
        }
        declared
    })
}
