//! How a server comes to be: the intent, then the order.

use std::time::Duration;

use muster_shared::names::{Name, NodeId};

use super::{Bootstrap, Call};
use crate::engine::Engine;
use crate::fleet::cloud::CloudPool;
use crate::providers::cloud::{Order, Server};
use crate::world::{ConditionKind, Hosting, Lifecycle, Node, Now, ServerRecord};

/// A join token outlives the wait for its server by this much, in case that is only slow.
const TOKEN_GRACE: Duration = Duration::from_secs(86_400);

fn intent(node: &Node, pool: &CloudPool, zone: &Name, now: Now) -> ServerRecord {
    ServerRecord {
        name: node.name.clone(),
        pool: node.pool.clone(),
        account: pool.account.clone(),
        shape: pool.shape.clone(),
        zone: zone.clone(),
        region: None,
        id: None,
        lifecycle: Lifecycle::Requested,
        since: now.wall,
        may_exist: false,
        kept_apart: false,
        listed: false,
        deleted_on_purpose: false,
        removed_by_name: false,
        holds_place: false,
        conditions: Vec::new(),
        shape_guessed: false,
    }
}

impl Engine {
    pub(super) fn request(&mut self, pool: &Name, now: Now) {
        let Ok(node) = self.new_node(pool, "", None, now) else { return };
        let cloud = self.world.fleet().and_then(|fleet| fleet.pools.get(pool)?.cloud.as_ref());
        let (Some(cloud), Some(zone)) = (cloud, node.zone()) else { return };
        let mut server = intent(&node, cloud, zone, now);
        server.note(ConditionKind::Created, false, "requested", "it has not been ordered yet", now.wall);
        self.world.servers.insert(node.id.clone(), server);
        self.replace_node(&node.id.clone(), Some(node));
    }

    /// Makes the record that a backup lacks. What kind of machine it is, is not known, and is taken to be the pool's.
    pub(super) fn adopt_server(&mut self, server: &Server, now: Now) {
        let Some(node) = self.world.nodes.get(&server.node).filter(|node| node.hosting.is_none()) else { return };
        let Some(cloud) = self.world.fleet().and_then(|fleet| fleet.pools.get(&node.pool)?.cloud.as_ref()) else {
            return;
        };
        let listed = server.zone.as_ref().and_then(|zone| zone.parse().ok());
        let Some(zone) = listed.or_else(|| cloud.zones.first().cloned()) else { return };
        let record = ServerRecord {
            id: Some(server.id.clone()),
            listed: true,
            shape_guessed: self.world.recovery.standstill.is_some(),
            ..intent(node, cloud, &zone, now)
        };
        self.world.servers.insert(server.node.clone(), record);
        self.update_node(&server.node, |node| {
            node.hosting = Some(Hosting { zone, id: None, public: None, network: None })
        });
        self.enter(
            &server.node,
            Lifecycle::Ready,
            &format!("server {} was made for it after the backup", server.id),
            now,
            |_| {},
        );
        self.observe(server, now);
    }

    pub(super) fn order(&mut self, id: &NodeId, now: Now) {
        let (Some(node), Some(server), Some(fleet)) =
            (self.world.nodes.get(id), self.world.servers.get(id).cloned(), self.world.fleet())
        else {
            return;
        };
        let Some(pool) = fleet.pools.get(&node.pool).and_then(|pool| pool.cloud.clone()) else { return };
        let apart = fleet.vips.values().any(|vip| vip.pool == node.pool);
        let agents = self.first_agents();
        let own = pool
            .user_data
            .as_ref()
            .map(|secret| self.world.sealed(secret).cloned().ok_or_else(|| secret.missing()))
            .transpose();
        let token_life = 2 * pool.account.ready_timeout + TOKEN_GRACE;
        let order = Order {
            node: id.clone(),
            name: server.name,
            pool: node.pool.clone(),
            zone: server.zone,
            shape: pool.shape.clone(),
            apart,
            user_data: None,
        };
        match own.and_then(|own| Ok((own, self.issue_for_machine(id, order.pool.clone(), token_life, now)?))) {
            Ok((own, secret)) => {
                self.world.servers.update(id, |server| {
                    (server.may_exist, server.kept_apart, server.shape) = (true, apart, pool.shape.clone());
                    server.note(ConditionKind::Created, false, "ordered", "it has been ordered", now.wall);
                });
                let progress = self.progress_of(id);
                (progress.calls.underway, progress.misses, progress.is_asked) = (true, 0, server.may_exist);
                self.call(
                    server.account,
                    Call::Create {
                        order,
                        bootstrap: Bootstrap { secret, agents, own, is_own_only: pool.ssh.is_some() },
                    },
                );
            }
            Err(why) => self.give_up(id, ConditionKind::Created, "refused", &why, now),
        }
    }
}
