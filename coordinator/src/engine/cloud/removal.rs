//! The ways in which the end of a server begins, or is given up.

use muster_shared::names::NodeId;

use crate::engine::{Engine, Refusal};
use crate::fleet::MachineId;
use crate::plan::cloud;
use crate::world::{Author, ConditionKind, EventKind, Lifecycle, Node, Now, ServerRecord};

impl Engine {
    /// Begins the end of the server of a node that is being dismissed. `machine` is what SSH knew it as.
    pub(in crate::engine) fn tear_down(&mut self, id: &NodeId, machine: Option<MachineId>, now: Now) {
        let (Some(server), Some(node)) = (self.world.servers.get(id), self.world.nodes.get(id)) else { return };
        let (has_served, name) = (node.key.is_some() && server.id.is_some(), node.name.clone());
        // The cloud will give its address to a machine with another host key.
        if let Some(machine) = machine.or_else(|| Some(cloud::lifecycle::access(&self.world, node, server)?.machine()))
        {
            self.world.machines.remove(&machine);
            self.world.seen.visits.remove(&machine);
        }
        self.world.servers.update(id, |server| server.deleted_on_purpose = true);
        let lifecycle = if has_served { Lifecycle::ShuttingDown } else { Lifecycle::Deleting };
        self.enter(id, lifecycle, "", now, |server| {
            server.note(ConditionKind::Ready, false, "removed", &format!("{name} has left"), now.wall)
        });
    }

    /// `node remove` for a cloud's machine: it is drained first, and its place stays empty until the next apply.
    pub(in crate::engine) fn remove_with_server(
        &mut self,
        node: &Node,
        keep_files: bool,
        author: &Author,
        now: Now,
    ) -> Result<(), Refusal> {
        if keep_files {
            return Err(Refusal::Conflict(format!(
                "removing {} deletes its server, so no file can be kept",
                node.name
            )));
        }
        let holds_place = node.counts();
        self.world.servers.update(&node.id, |server| {
            (server.removed_by_name, server.holds_place) = (true, server.holds_place || holds_place)
        });
        self.world.record(
            now,
            EventKind::Membership,
            Some(author),
            Some(&node.name),
            "removed; its server is to be deleted",
        );
        self.update_node(&node.id, |node| node.leaving = true);
        self.review_machines();
        Ok(())
    }

    /// Refuses to go on with a command that deletes a server, unless that was allowed.
    pub fn check_destroy(&self, typed: &str, allow_destroy: bool) -> Result<(), Refusal> {
        let node = self.node_named(typed)?;
        match self.world.servers.get(&node.id).filter(|server| server.is_real() && !allow_destroy) {
            Some(_) => Err(Refusal::Conflict(format!(
                "this deletes the server of {}, which cannot be undone; --allow-destroy allows it",
                node.name
            ))),
            None => Ok(()),
        }
    }

    /// Stops trying to delete the server that a node of this name had. Says whether there was one.
    pub(in crate::engine) fn abandon_server(&mut self, name: &str, author: &Author, now: Now) -> bool {
        let is_meant = |server: &ServerRecord| {
            server.name.as_str() == name || server.id.as_ref().is_some_and(|id| id.to_string() == name)
        };
        let going = self.world.servers.iter().filter(|(_, server)| server.is_being_removed() && is_meant(server));
        let accounts = cloud::accounts(&self.world);
        let strays = accounts.values().flat_map(|account| cloud::strays::of(&self.world, account));
        let strays = strays.filter(|stray| stray.name == name || stray.id.to_string() == name).map(|stray| &stray.node);
        let written_off: Vec<_> = going.map(|(id, _)| id).chain(strays).cloned().collect();
        self.world.recovery.update(|recovery| recovery.written_off.extend(written_off.iter().cloned()));
        self.review_machines();
        let abandoned = self.world.servers.remove_where(|_, server| server.is_being_removed() && is_meant(server));
        for server in &abandoned {
            self.world.record(
                now,
                EventKind::Membership,
                Some(author),
                Some(&server.name),
                "its server is forgotten, and not deleted",
            );
        }
        !written_off.is_empty()
    }
}
