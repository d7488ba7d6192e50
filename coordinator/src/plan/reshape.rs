//! What a fleet file's pools mean for the nodes that exist: who is renamed, who stays and who goes.

use std::collections::{BTreeMap, HashMap};

use muster_shared::names::{Name, NodeId};

use super::naming::Register;
use crate::fleet::{Fleet, Machine, Slots};
use crate::world::{Addresses, Claim, Hosting, Naming, Node, Now, World};

/// The records of all nodes once this fleet's pools are in force, or why they cannot be.
pub fn reshape(world: &World, fleet: &Fleet) -> Result<BTreeMap<NodeId, Node>, String> {
    let nodes = &*world.nodes;
    let mut reshaped = nodes.clone();
    let undecided: Vec<_> = reshaped.extract_if(.., |_, node| world.is_undecided(node)).collect();
    let new_names: HashMap<&Name, &Name> =
        fleet.pools.iter().filter_map(|(name, pool)| Some((pool.renamed_from.as_ref()?, name))).collect();
    let machines = fleet.racks().flat_map(|(pool, rack)| rack.machines.iter().map(move |machine| (machine, pool)));
    let machines: HashMap<_, _> = machines.map(|(machine, pool)| (machine.access.machine(), (machine, pool))).collect();
    // A node that joined after a backup may know its pool by the very name that this file brings in.
    let is_early = |node: &Node| {
        world.withheld.contains_key(&node.id) && world.fleet().is_some_and(|old| !old.pools.contains_key(&node.pool))
    };
    let occupied: std::collections::HashSet<_> =
        nodes.values().filter(|node| !world.is_undecided(node) && !is_early(node)).map(|node| &node.pool).collect();

    for node in reshaped.values_mut() {
        // A former name is back when an earlier revision is.
        let former =
            node.former_pools.iter().rev().find(|name| fleet.pools.contains_key(*name) && !occupied.contains(name));
        let new_name = new_names.get(&node.pool).copied().or(former).filter(|_| !fleet.pools.contains_key(&node.pool));
        if let Some(new_name) = new_name.cloned() {
            if occupied.contains(&new_name) {
                return Err(format!("pool {} cannot be renamed to {new_name}, which has nodes of its own", node.pool));
            }
            node.former_pools.retain(|name| *name != new_name);
            node.former_pools.push(std::mem::replace(&mut node.pool, new_name));
        }
        node.leaving = !fleet.pools.contains_key(&node.pool) || (node.leaving && node.upkeep.replacement.is_some());
        node.reports_only |= fleet.pools.get(&node.pool).is_some_and(|pool| !pool.enforce);
        let Some(claim) = node.claim.as_mut().filter(|_| node.hosting.is_none()) else { continue };
        match machines.get(&claim.access.machine()) {
            Some((machine, pool)) if **pool == node.pool => {
                (claim.access, claim.zone) = (machine.access.clone(), machine.zone.clone());
            }
            _ => node.leaving = true,
        }
    }

    for (pool, rack) in fleet.racks() {
        let mut claimed: Vec<_> = reshaped
            .values_mut()
            .filter(|node| node.pool == *pool && node.claim.is_some() && node.hosting.is_none() && node.counts())
            .collect();
        // Claims that never came to anything go first, then the highest numbers.
        claimed.sort_by_key(|node| (node.key.is_none(), world.is_unheard(&node.id), node.index));
        claimed.into_iter().skip(rack.size).for_each(|node| node.leaving = true);
    }
    super::cloud::size::reshape(world, fleet, &mut reshaped);
    reshaped.extend(undecided);
    Ok(reshaped)
}

/// A node that is about to be.
pub struct Newcomer<'a> {
    pub id: NodeId,
    pub serial: u64,
    pub pool: &'a Name,
    pub own_name: &'a str,
    /// How many of the pool's nodes each zone has.
    pub in_zones: &'a BTreeMap<Name, usize>,
    /// For a claimed machine.
    pub machine: Option<(&'a Machine, muster_shared::names::Arch)>,
}

impl Newcomer<'_> {
    /// For a node that only a plan has.
    pub fn forecast_id(serial: u64) -> NodeId {
        let [.., a, b, c, d] = serial.to_be_bytes();
        NodeId::from_bytes([0, 0, a, b, c, d])
    }

    pub fn into_node(self, fleet: &Fleet, register: &Register, now: Now) -> Option<Node> {
        let pool = fleet.pools.get(self.pool)?;
        let pattern = pool.hostname.as_ref();
        let claim = self.machine.map(|(machine, arch)| Claim {
            access: machine.access.clone(),
            zone: machine.zone.clone(),
            arch,
            installed: false,
        });
        let index = register.free_index(self.pool);
        let slots = Slots { pool: self.pool.as_str(), zone: "", index, serial: self.serial };
        let hosting = pool.cloud.as_ref().and_then(|cloud| {
            // A name that has the zone in it cannot choose the zone.
            let name = register.name(pattern.filter(|pattern| !pattern.uses("{zone}")), "", slots, None)?;
            let zone = super::cloud::size::zone_for(&name, cloud, self.in_zones)?;
            Some(Hosting { zone: zone.clone(), id: None, public: None, network: None })
        });
        let zone =
            hosting.as_ref().map(|hosting| &hosting.zone).or(claim.as_ref().and_then(|claim| claim.zone.as_ref()));
        let slots = Slots { zone: zone.map_or("", Name::as_str), ..slots };
        let name = register.name(pattern, self.own_name, slots, None)?;
        let address = claim.as_ref().and_then(|claim| claim.access.host.parse().ok());
        Some(Node {
            naming: Naming::Pool(pattern.cloned()),
            own_name: self.own_name.to_owned(),
            index,
            serial: self.serial,
            approved: true,
            reports_only: !pool.enforce,
            claim,
            hosting,
            addresses: Addresses::first_of_each(address.as_slice()),
            ..Node::new(self.id, name, self.pool.clone(), now.wall)
        })
    }
}
