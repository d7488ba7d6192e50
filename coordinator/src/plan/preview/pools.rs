//! The pools that come and go, the nodes that leave, and the machines that are claimed.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::names::Name;

use super::{Action, PlannedChange, Preview, clouds, is_nameless};
use crate::plan::claims::{Availability, Survey};
use crate::plan::naming::Register;
use crate::plan::reshape::Newcomer;
use crate::world::Node;

impl Preview<'_> {
    pub(super) fn pool_changes(&self) -> Vec<PlannedChange> {
        let (old, new) = (self.world.fleet(), &self.proposal.fleet);
        let had = |pool: &Name| old.is_some_and(|old| old.pools.contains_key(pool));
        let mut changes = Vec::new();
        if let Some(old) = old.filter(|old| old.name != new.name) {
            let detail =
                format!("this coordinator keeps fleet {}, and the file describes fleet {}", old.name, new.name);
            changes.push(PlannedChange {
                destroys: !self.world.nodes.is_empty(),
                ..PlannedChange::new(Action::Change, "fleet".into(), detail)
            });
        }
        for (name, pool) in new.pools.iter().filter(|(name, _)| !had(name)) {
            let (action, detail) = match (&pool.renamed_from, &pool.rack) {
                (Some(from), _) if had(from) => (Action::Change, format!("renamed from {from}")),
                (_, Some(rack)) => {
                    (Action::Add, format!("{} of {} machines from {}", rack.size, rack.machines.len(), rack.provider))
                }
                (_, None) => match &pool.cloud {
                    Some(cloud) => (
                        Action::Add,
                        format!("{} machines from {} ({})", cloud.size, cloud.account.name, cloud.account.cloud),
                    ),
                    None => (Action::Add, "machines join it with a token".to_owned()),
                },
            };
            changes.push(PlannedChange::new(action, format!("pool:{name}"), detail));
        }
        let lives_on = |name: &Name| {
            new.pools.contains_key(name) || new.pools.values().any(|pool| pool.renamed_from.as_ref() == Some(name))
        };
        for name in old.iter().flat_map(|old| old.pools.keys()).filter(|name| !lives_on(name)) {
            changes.push(PlannedChange::new(
                Action::Remove,
                format!("pool:{name}"),
                "it is no longer in the file".into(),
            ));
        }
        changes
    }

    /// The nodes that the proposal has no room for.
    pub(super) fn departures(&self) -> Vec<PlannedChange> {
        let is_out = |node: &Node| {
            self.world.is_singled_out(node) && self.world.nodes.get(&node.id).is_some_and(|present| present.leaving)
        };
        let mut leaving: Vec<_> = self.reshaped.values().filter(|node| node.leaving && !is_out(node)).collect();
        leaving.sort_by_key(|node| (&node.pool, node.index));
        let departure = |node: &Node| {
            if let Some(server) = self.world.servers.get(&node.id) {
                return clouds::removal(node, server);
            }
            let detail = match &node.claim {
                Some(claim) => {
                    format!("release {}: its files are restored and the agent is removed", claim.access.machine())
                }
                None => "its files are restored, and it cannot come back without a new token".to_owned(),
            };
            PlannedChange {
                destroys: node.claim.is_none(),
                ..PlannedChange::new(Action::Remove, format!("node:{}", node.name), detail)
            }
        };
        leaving.into_iter().map(departure).collect()
    }

    /// Adds the nodes that claims are expected to bring to `after`. Nothing is contacted, so it is a forecast.
    pub(super) fn claims(&self, after: &mut Vec<Node>, warnings: &mut Vec<String>) -> Vec<PlannedChange> {
        let (fleet, survey) = (&self.proposal.fleet, Survey::new(self.world));
        let mut register = Register::of(after.iter());
        let claimed: BTreeSet<_> =
            after.iter().filter_map(|node| Some(node.claim.as_ref()?.access.machine())).collect();
        let mut serial = self.world.control.last_serial;
        let mut changes = Vec::new();
        for (pool, rack) in fleet.racks() {
            let (have, open): (Vec<_>, Vec<_>) =
                rack.machines.iter().partition(|m| claimed.contains(&m.access.machine()));
            let lack = rack.size.saturating_sub(have.len());
            if open.len() < lack {
                warnings.push(format!(
                    "no machines left in pool {pool}: it wants {}, and lists {}",
                    rack.size,
                    rack.machines.len()
                ));
            }
            let trouble = |id: &String| match survey.availability(id) {
                Availability::Unavailable(_) => self.world.seen.visits.get(id).and_then(|visit| visit.trouble()),
                _ => None,
            };
            let mut open: Vec<_> = open.into_iter().map(|machine| (machine, machine.access.machine())).collect();
            open.sort_by_key(|(_, id)| trouble(id).is_some());
            for (machine, id) in open.into_iter().take(lack) {
                warnings.extend(trouble(&id).map(|why| format!("{id} was not available when last tried: {why}")));
                serial += 1;

                let Ok(arch) = std::env::consts::ARCH.parse() else { continue };
                let newcomer = Newcomer {
                    id: Newcomer::forecast_id(serial),
                    serial,
                    pool,
                    own_name: "",
                    in_zones: &BTreeMap::new(),
                    machine: Some((machine, arch)),
                };
                let Some(node) = newcomer.into_node(fleet, &register, self.now) else { continue };
                let name = if is_nameless(&node, fleet) {
                    "under its own name".to_owned()
                } else {
                    format!("as {}", node.name)
                };
                changes.push(PlannedChange::new(
                    Action::Add,
                    format!("machine:{id}"),
                    format!("claim it for pool {pool}, {name}, if it is free"),
                ));
                register.add(&node);
                after.push(node);
            }
        }
        changes
    }
}
