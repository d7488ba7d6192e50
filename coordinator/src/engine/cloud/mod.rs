//! Carries out the decisions about cloud pools. Each call is preceded by a stored intent, and can be repeated.

mod answers;
mod floating;
mod job;
mod removal;

use std::time::Duration;

use muster_shared::names::{Name, NodeId};

pub use self::answers::{CloudAnswer, Listing};
pub use self::job::{Bootstrap, Call, CloudJob};
use super::{Effect, Engine, Errand};
use crate::fleet::Fleet;
use crate::fleet::cloud::{Account, CloudPool};
use crate::plan::cloud::{self, CALM, Step};
use crate::providers::cloud::{Order, ProviderId, Server, ServerState};
use crate::world::{
    Claim, ConditionKind, Dealings, EventKind, Hosting, Lifecycle, Node, Now, Replacement, ServerRecord, Token,
};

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
        is_apart: false,
        was_listed: false,
        is_condemned: false,
        is_doomed: false,
        holds_place: false,
        conditions: Vec::new(),
        is_shape_guessed: false,
    }
}

impl Engine {
    /// Says when to be called again.
    pub(super) fn tend_clouds(&mut self, now: Now) -> Option<Duration> {
        let steps = cloud::decide(&self.world, now);
        let wake = if steps.now.is_empty() { steps.wake } else { Some(Duration::ZERO) };
        steps.now.into_iter().for_each(|step| self.take_cloud_step(step, now));
        wake
    }

    fn take_cloud_step(&mut self, step: Step, now: Now) {
        match step {
            Step::Poll(account) => self.poll(account, now),
            Step::Request(pool) => self.request(&pool, now),
            Step::Order(id) => self.order(&id, now),
            Step::Inspect(access) => self.visit(access, Errand::Inspect),
            Step::Claim(id, access, arch) => {
                self.world.seen.visits.remove(&access.machine());
                self.update_node(&id, |node| node.claim = Some(Claim { access, zone: None, arch, installed: false }));
            }
            Step::Ready(id) => {
                self.world.tokens.remove_where(|_, token| token.node.as_ref() == Some(&id));
                self.enter(&id, Lifecycle::Ready, "is ready", now, |server| {
                    server.note(ConditionKind::Ready, true, "joined", "its agent has joined", now.wall)
                });
            }
            Step::Adopt(server) => self.adopt_server(&server, now),
            Step::GiveUp(id, why) => self.give_up(&id, ConditionKind::Ready, "timeout", &why, now),
            Step::Mourn(id) => {
                let Some(node) = self.world.nodes.get(&id).cloned() else { return };
                self.world.seen.clouds.mourned_at.insert(node.pool.clone(), now.up);
                self.world.record(
                    now,
                    EventKind::Membership,
                    None,
                    Some(&node.name),
                    "its server was deleted, and not by Muster",
                );
                self.dismiss(node, false, false, now);
                self.enter(&id, Lifecycle::Deleted, "", now, |server| server.is_condemned = false);
            }
            Step::Replace(id) => {
                let replacement = Replacement { after_serial: self.world.control.last_serial, by_name: false };
                self.set_upkeep(&id, None, "is next in the rolling replacement", now, |upkeep| {
                    upkeep.replacement = Some(replacement)
                });
            }
            Step::ShutDown(node) => self.call_about(&node, |id, _| Call::ShutDown(node.clone(), id)),
            Step::Condemn(id) => self.enter(&id, Lifecycle::Deleting, "", now, |_| {}),
            Step::Delete(node) => {
                self.call_about(&node, |id, power_off| Call::Delete { node: node.clone(), id, power_off })
            }
            Step::Deleted(id) => {
                let Some(server) = self.world.servers.get(&id) else { return };
                let message = server.id.as_ref().map_or(String::new(), |id| format!("server {id} is deleted"));
                self.world.seen.clouds.watches.entry(server.account.key()).and_modify(|watch| watch.is_untidy = true);
                self.enter(&id, Lifecycle::Deleted, &message, now, |_| {});
            }
            Step::Forget(id) => {
                self.world.servers.remove(&id);
                self.world.seen.clouds.servers.remove(&id);
            }
            Step::DeleteDuplicate(account, server) => {
                self.world.seen.clouds.duplicates.entry(server.id.clone()).or_default().underway = true;
                self.call(account, Call::DeleteDuplicate(server.node, server.id));
            }
            Step::Floating(vip, step) => self.take_floating_step(&vip, step),
        }
    }

    fn call(&mut self, account: Account, call: Call) {
        let credentials = self.world.sealed(&account.credentials).cloned();
        self.effects.push(Effect::Cloud(Box::new(CloudJob { account, credentials, call })));
    }

    /// `call` is told the server's ID, and whether it is known to be running.
    fn call_about(&mut self, node: &NodeId, call: impl FnOnce(ProviderId, bool) -> Call) {
        let Some(ServerRecord { account, id: Some(id), .. }) = self.world.servers.get(node).cloned() else { return };
        let mut listed =
            self.world.seen.clouds.watches.get(&account.key()).into_iter().flat_map(|watch| &watch.servers);
        let is_running = listed.any(|server| server.id == id && server.state == ServerState::Running);
        self.dealings(node).calls.underway = true;
        self.call(account, call(id, is_running));
    }

    fn dealings(&mut self, node: &NodeId) -> &mut Dealings {
        self.world.seen.clouds.servers.entry(node.clone()).or_default()
    }

    /// `message` goes on record, unless it is empty.
    fn enter(
        &mut self,
        id: &NodeId,
        lifecycle: Lifecycle,
        message: &str,
        now: Now,
        change: impl FnOnce(&mut ServerRecord),
    ) {
        self.world.servers.update(id, |server| {
            server.enter(lifecycle, now.wall);
            change(server);
        });
        let dealings = self.dealings(id);
        (dealings.step_began, dealings.is_asked, dealings.calls.error) = (now.up, false, None);
        if let Some(name) = self.world.servers.get(id).filter(|_| !message.is_empty()).map(|server| server.name.clone())
        {
            self.world.record(now, EventKind::Membership, None, Some(&name), message);
        }
    }

    fn give_up(&mut self, id: &NodeId, kind: ConditionKind, reason: &str, why: &str, now: Now) {
        self.enter(id, Lifecycle::Failed, &format!("failed: {why}"), now, |server| {
            server.conditions.retain(|condition| condition.status || condition.kind == kind);
            server.note(kind, false, reason, why, now.wall);
        });
    }

    fn poll(&mut self, account: Account, now: Now) {
        let key = account.key();
        let living = self
            .world
            .servers
            .iter()
            .filter(|(_, server)| server.lifecycle != Lifecycle::Deleted && server.account.key() == key);
        let is_busy = living.clone().any(|(_, server)| server.lifecycle == Lifecycle::Requested);
        // One that has been asked for in vain a few times is left to the listings, which cost far less.
        let is_worth_asking =
            |node| self.world.seen.clouds.servers.get(node).is_none_or(|dealings| dealings.misses < 3);
        let expected =
            living.filter(|(node, _)| is_worth_asking(*node)).filter_map(|(_, server)| server.id.clone()).collect();
        let watch = self.world.seen.clouds.watches.entry(key).or_default();
        let with_addresses = watch.addresses_listed_at.is_none_or(|at| at + account.poll_interval * CALM <= now.up);
        let tidy = !is_busy && std::mem::take(&mut watch.is_untidy);
        watch.calls.underway = true;
        watch.addresses_listed_at = if with_addresses { Some(now.up) } else { watch.addresses_listed_at };
        self.call(account, Call::List { expected, with_addresses, tidy, began: now.up });
    }

    fn request(&mut self, pool: &Name, now: Now) {
        let Ok(node) = self.new_node(pool, "", None, now) else { return };
        let cloud = self.world.fleet().and_then(|fleet| fleet.pools.get(pool)?.cloud.as_ref());
        let (Some(cloud), Some(zone)) = (cloud, node.zone()) else { return };
        let mut server = intent(&node, cloud, zone, now);
        server.note(ConditionKind::Created, false, "requested", "it has not been ordered yet", now.wall);
        self.world.servers.insert(node.id.clone(), server);
        self.replace_node(&node.id.clone(), Some(node));
    }

    /// Makes the record that a backup lacks. What kind of machine it is, is not known, and is taken to be the pool's.
    fn adopt_server(&mut self, server: &Server, now: Now) {
        let Some(node) = self.world.nodes.get(&server.node).filter(|node| node.hosting.is_none()) else { return };
        let Some(cloud) = self.world.fleet().and_then(|fleet| fleet.pools.get(&node.pool)?.cloud.as_ref()) else {
            return;
        };
        let listed = server.zone.as_ref().and_then(|zone| zone.parse().ok());
        let Some(zone) = listed.or_else(|| cloud.zones.first().cloned()) else { return };
        let record = ServerRecord {
            id: Some(server.id.clone()),
            was_listed: true,
            is_shape_guessed: self.world.recovery.standstill.is_some(),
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

    fn order(&mut self, id: &NodeId, now: Now) {
        let (Some(node), Some(server), Some(fleet)) =
            (self.world.nodes.get(id), self.world.servers.get(id).cloned(), self.world.fleet())
        else {
            return;
        };
        let Some(pool) = fleet.pools.get(&node.pool).and_then(|pool| pool.cloud.clone()) else { return };
        let apart = fleet.vips.values().any(|vip| vip.pool == node.pool);
        // The installed binary stays there as the launcher, so a proved one is preferred.
        let revisions = [self.world.control.pools_from, self.world.control.stable]
            .into_iter()
            .filter_map(|number| self.world.revisions.get(&number));
        let agents = revisions.flat_map(|revision| revision.agent.binaries.clone()).collect();
        let own = pool
            .user_data
            .as_ref()
            .map(|secret| self.world.sealed(secret).cloned().ok_or_else(|| secret.missing()))
            .transpose();
        let token = Token {
            pool: node.pool.clone(),
            author: "muster".to_owned(),
            expires_at: now.wall.checked_add(2 * pool.account.ready_timeout + TOKEN_GRACE).unwrap_or(now.wall),
            uses_left: 1,
            name: None,
            needs_approval: false,
            node: Some(id.clone()),
        };
        let order = Order {
            node: id.clone(),
            name: server.name,
            pool: node.pool.clone(),
            zone: server.zone,
            shape: pool.shape.clone(),
            apart,
            user_data: None,
        };
        match own.and_then(|own| Ok((own, self.issue(token).map_err(|error| error.to_string())?))) {
            Ok((own, secret)) => {
                self.world.servers.update(id, |server| {
                    (server.may_exist, server.is_apart, server.shape) = (true, apart, pool.shape.clone());
                    server.note(ConditionKind::Created, false, "ordered", "it has been ordered", now.wall);
                });
                let dealings = self.dealings(id);
                (dealings.calls.underway, dealings.misses, dealings.is_asked) = (true, 0, server.may_exist);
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

    /// After an apply.
    pub(super) fn follow_cloud_pools(&mut self, fleet: &Fleet) {
        for id in self.world.servers.keys().cloned().collect::<Vec<_>>() {
            let pool = self.world.nodes.get(&id).map(|node| node.pool.clone());
            self.world.servers.update(&id, |server| {
                (server.holds_place, server.pool) = (false, pool.unwrap_or(server.pool.clone()));
                // The file may have what the calls were lacking, such as another token.
                let own = fleet.pools.get(&server.pool).and_then(|pool| pool.cloud.as_ref());
                if let Some(own) = own.filter(|_| std::mem::take(&mut server.is_shape_guessed)) {
                    server.shape = own.shape.clone();
                }
                let namesakes =
                    fleet.cloud_pools().map(|(_, pool)| pool).filter(|pool| pool.account.name == server.account.name);
                let account = own
                    .into_iter()
                    .chain(namesakes)
                    .map(|pool| &pool.account)
                    .find(|account| account.is_same_cloud(&server.account));
                if let Some(account) = account {
                    server.account = account.clone();
                }
            });
        }
        self.want_floating_ips(fleet);
    }

    /// Somebody has changed something, so what failed gets another try at once.
    pub(super) fn forget_cloud_troubles(&mut self) {
        let clouds = &mut self.world.seen.clouds;
        let of_servers = clouds.servers.values_mut().map(|dealings| &mut dealings.calls);
        for calls in clouds
            .watches
            .values_mut()
            .map(|watch| &mut watch.calls)
            .chain(of_servers)
            .chain(clouds.floating.values_mut())
        {
            if matches!(calls.error, Some(crate::providers::cloud::CloudError::Permanent(_))) {
                (calls.error, calls.failures) = (None, 0);
            }
        }
        clouds
            .watches
            .values_mut()
            .filter(|watch| watch.calls.error.is_none())
            .for_each(|watch| watch.calls.ended_at = None);
    }
}
