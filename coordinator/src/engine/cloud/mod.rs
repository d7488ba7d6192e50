//! Carries out the decisions about cloud pools. Each call is preceded by a stored intent, and can be repeated.

mod answers;
mod floating;
mod job;
mod orders;
mod removal;

use std::time::Duration;

use muster_shared::names::NodeId;

pub use self::answers::{CloudAnswer, Listing};
pub use self::job::{Bootstrap, Call, CloudJob};
use super::{Effect, Engine, Errand};
use crate::fleet::Fleet;
use crate::fleet::cloud::Account;
use crate::plan::cloud::{self, CALM, Step};
use crate::providers::cloud::{CloudError, ProviderId, ServerState};
use crate::world::{Claim, ConditionKind, EventKind, Lifecycle, Now, Replacement, ServerProgress, ServerRecord};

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
                self.revoke_tokens_of(&id);
                self.enter(&id, Lifecycle::Ready, "is ready", now, |server| {
                    server.note(ConditionKind::Ready, true, "joined", "its agent has joined", now.wall)
                });
            }
            Step::Adopt(server) => self.adopt_server(&server, now),
            Step::GiveUp(id, why) => self.give_up(&id, ConditionKind::Ready, "timeout", &why, now),
            Step::Vanished(id) => {
                let Some(node) = self.world.nodes.get(&id).cloned() else { return };
                self.world.seen.clouds.vanished_at.insert(node.pool.clone(), now.up);
                self.world.record(
                    now,
                    EventKind::Membership,
                    None,
                    Some(&node.name),
                    "its server was deleted, and not by Muster",
                );
                self.dismiss(node, false, false, now);
                self.enter(&id, Lifecycle::Deleted, "", now, |server| server.deleted_on_purpose = false);
            }
            Step::Replace(id) => {
                let replacement = Replacement { after_serial: self.world.control.last_serial, by_name: false };
                self.set_upkeep(&id, None, "is next in the rolling replacement", now, |upkeep| {
                    upkeep.replacement = Some(replacement)
                });
            }
            Step::ShutDown(node) => self.call_about(&node, |id, _| Call::ShutDown(node.clone(), id)),
            Step::BeginDeleting(id) => self.enter(&id, Lifecycle::Deleting, "", now, |_| {}),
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
        self.progress_of(node).calls.underway = true;
        self.call(account, call(id, is_running));
    }

    fn progress_of(&mut self, node: &NodeId) -> &mut ServerProgress {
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
        let progress = self.progress_of(id);
        (progress.step_began, progress.is_asked, progress.calls.error) = (now.up, false, None);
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
            |node| self.world.seen.clouds.servers.get(node).is_none_or(|progress| progress.misses < 3);
        let expected =
            living.filter(|(node, _)| is_worth_asking(*node)).filter_map(|(_, server)| server.id.clone()).collect();
        let watch = self.world.seen.clouds.watches.entry(key).or_default();
        let with_addresses = watch.addresses_listed_at.is_none_or(|at| at + account.poll_interval * CALM <= now.up);
        let tidy = !is_busy && std::mem::take(&mut watch.is_untidy);
        watch.calls.underway = true;
        watch.addresses_listed_at = if with_addresses { Some(now.up) } else { watch.addresses_listed_at };
        self.call(account, Call::List { expected, with_addresses, tidy, began: now.up });
    }

    /// After an apply.
    pub(super) fn follow_cloud_pools(&mut self, fleet: &Fleet) {
        for id in self.world.servers.keys().cloned().collect::<Vec<_>>() {
            let pool = self.world.nodes.get(&id).map(|node| node.pool.clone());
            self.world.servers.update(&id, |server| {
                (server.holds_place, server.pool) = (false, pool.unwrap_or(server.pool.clone()));
                // The file may have what the calls were lacking, such as another token.
                let own = fleet.pools.get(&server.pool).and_then(|pool| pool.cloud.as_ref());
                if let Some(own) = own.filter(|_| std::mem::take(&mut server.shape_guessed)) {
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
        let of_servers = clouds.servers.values_mut().map(|progress| &mut progress.calls);
        for calls in clouds
            .watches
            .values_mut()
            .map(|watch| &mut watch.calls)
            .chain(of_servers)
            .chain(clouds.floating.values_mut())
        {
            if matches!(calls.error, Some(CloudError::Permanent(_))) {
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
