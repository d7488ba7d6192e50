//! Finds a machine in its rack without a walk through all the others.

use std::collections::HashMap;
use std::sync::OnceLock;

use super::{Machine, MachineId, Rack};

/// Where each machine stands in its rack. It is made at first use, and is no part of the rack's value.
#[derive(Debug, Clone, Default)]
pub struct MachineIndex(OnceLock<HashMap<MachineId, usize>>);

impl PartialEq for MachineIndex {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Rack {
    pub fn machine(&self, id: &MachineId) -> Option<&Machine> {
        let places = || self.machines.iter().map(|machine| machine.access.machine()).zip(0..).collect();
        self.machines.get(*self.index.0.get_or_init(places).get(id)?)
    }
}
