//! Takes in what the clouds answer.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::names::{Name, NodeId};
use muster_shared::text;

use crate::engine::Engine;
use crate::fleet::cloud::{Account, Cloud};
use crate::providers::cloud::{CloudError, FloatingIp, ProviderId, Server, ServerState};
use crate::world::{Addresses, ConditionKind, EventKind, FloatingSource, Lifecycle, Now, ServerRecord};

pub enum CloudAnswer {
    Listed(Result<Listing, CloudError>),
    /// `token` is the hash of the join token that went with the order.
    Created {
        node: NodeId,
        token: Hash,
        result: Result<Server, CloudError>,
    },
    /// To a shutdown or a delete, which `lifecycle` is the step of.
    Stopped {
        node: NodeId,
        lifecycle: Lifecycle,
        result: Result<(), CloudError>,
    },
    DuplicateDeleted(ProviderId, Result<(), CloudError>),
    Acquired(Name, FloatingSource, Result<FloatingIp, CloudError>),
    Swept(Name, Result<Vec<FloatingIp>, CloudError>),
}

pub struct Listing {
    pub began: Duration,
    pub servers: Vec<Server>,
    pub addresses: Option<Vec<FloatingIp>>,
}

/// A cloud's words end up in terminals and on disk.
fn tame(engine: &Engine, text: &str) -> String {
    text::clip(&text::one_line(&engine.world.seen.mask.hide(text)), 500)
}

impl Engine {
    pub(super) fn tamed(&self, error: CloudError) -> CloudError {
        match error {
            CloudError::Permanent(why) => CloudError::Permanent(tame(self, &why)),
            CloudError::Unknown(why) => CloudError::Unknown(tame(self, &why)),
            CloudError::Passing { why, retry_after } => CloudError::Passing { why: tame(self, &why), retry_after },
        }
    }

    pub fn cloud_answered(&mut self, account: &Account, answer: CloudAnswer, now: Now) {
        match answer {
            CloudAnswer::Listed(result) => {
                let error = result.as_ref().err().cloned().map(|error| self.tamed(error));
                let watch = self.world.seen.clouds.watches.entry(account.key()).or_default();
                let news = match (&error, watch.calls.failures) {
                    (Some(error), 0) => Some(format!("provider {} cannot be asked: {error}", account.name)),
                    (None, 1..) => Some(format!("provider {} answers again", account.name)),
                    _ => None,
                };
                watch.calls.end(error, now.up);
                news.iter().for_each(|news| self.world.record(now, EventKind::Machine, None, None, news));
                result.into_iter().for_each(|listing| self.take_listing(account, listing, now));
            }
            CloudAnswer::Created { node, token, result } => {
                self.created(&node, token, result.map_err(|error| self.tamed(error)), now)
            }
            CloudAnswer::Stopped { node, lifecycle, result } => {
                let error = result.err().map(|error| self.tamed(error));
                let is_current = self.world.servers.get(&node).is_some_and(|server| server.lifecycle == lifecycle);
                let progress = self.progress_of(&node);
                progress.is_asked = is_current && error.is_none();
                progress.calls.end(error, now.up);
            }
            CloudAnswer::DuplicateDeleted(id, result) => {
                let error = result.err().map(|error| self.tamed(error));
                if error.is_none() {
                    self.world.record(
                        now,
                        EventKind::Machine,
                        None,
                        None,
                        &format!("server {id} came of an order that was sent twice, and is deleted"),
                    );
                }
                self.world.seen.clouds.duplicates.entry(id).or_default().end(error, now.up);
            }
            CloudAnswer::Acquired(vip, source, result) => self.acquired(&vip, &source, result, now),
            CloudAnswer::Swept(vip, result) => self.swept(&vip, account, result, now),
        }
        self.review_machines();
    }

    fn created(&mut self, node: &NodeId, token: Hash, result: Result<Server, CloudError>, now: Now) {
        let progress = self.progress_of(node);
        // An earlier order may still have gone through, whatever has come of this one.
        let was_in_doubt = std::mem::take(&mut progress.is_asked);
        progress.calls.end(result.as_ref().err().cloned(), now.up);
        let Some(record) = self.world.servers.get(node) else { return };
        let is_waiting = record.lifecycle == Lifecycle::Requested;
        // Hetzner's names are unique, so there the answer may be the server of an earlier order, with that order's token.
        let may_be_second = was_in_doubt && record.account.cloud != Cloud::Hetzner;
        match result {
            Ok(server) if record.id.as_ref().is_none_or(|id| *id == server.id) => {
                // Should the server of an earlier order turn up, it must not take this one's place in the fleet.
                self.world
                    .join_tokens
                    .remove_where(|hash, other| other.node.as_ref() == Some(node) && *hash != token && may_be_second);
                self.observe(&server, now);
            }
            Ok(_) => drop(self.world.join_tokens.remove(&token)),
            Err(CloudError::Unknown(why)) => {
                let message =
                    format!("the order may or may not have gone through, so the cloud is watched for it: {why}");
                self.world.servers.update(node, |record| {
                    if is_waiting {
                        record.note(ConditionKind::Created, false, "unknown", &message, now.wall);
                    }
                });
            }
            Err(error) => {
                self.world.join_tokens.remove(&token);
                self.world.servers.update(node, |record| record.may_exist = was_in_doubt);
                match error {
                    _ if !is_waiting => {}
                    CloudError::Permanent(why) => self.give_up(node, ConditionKind::Created, "refused", &why, now),
                    _ => {
                        let message = format!("it will be ordered again: {error}");
                        self.world.servers.update(node, |record| {
                            record.note(ConditionKind::Created, false, "retrying", &message, now.wall)
                        });
                    }
                }
            }
        }
    }

    fn take_listing(&mut self, account: &Account, Listing { began, servers, addresses }: Listing, now: Now) {
        let key = account.key();
        let mut by_node: BTreeMap<&NodeId, Vec<&Server>> = BTreeMap::new();
        servers.iter().for_each(|server| by_node.entry(&server.node).or_default().push(server));
        let is_watched = |record: &ServerRecord| {
            record.lifecycle != Lifecycle::Deleted && record.is_real() && record.account.key() == key
        };
        let watched: Vec<_> = self
            .world
            .servers
            .iter()
            .filter(|(_, record)| is_watched(record))
            .map(|(node, record)| (node.clone(), record.id.clone()))
            .collect();
        for (node, recorded) in watched {
            let progress = self.progress_of(&node);
            if progress.calls.underway || progress.calls.ended_at.is_some_and(|ended| ended > began) {
                continue;
            }
            // Of two servers for one intent, the one whose agent has joined is the one to keep.
            let own: Vec<_> = self
                .world
                .nodes
                .get(&node)
                .iter()
                .flat_map(|node| &node.facts)
                .flat_map(|facts| &facts.addresses)
                .map(|own| own.ip)
                .collect();
            let candidates = by_node
                .get(&node)
                .into_iter()
                .flatten()
                .filter(|server| Some(&server.id) == recorded.as_ref() || server.state != ServerState::Deleting);
            let has_joined = |server: &Server| server.public.iter().chain(&server.private).any(|ip| own.contains(ip));
            let best = candidates
                .filter(|server| recorded.is_none() || Some(&server.id) == recorded.as_ref() || has_joined(server));
            match best.max_by_key(|server| (has_joined(server), Some(&server.id) == recorded.as_ref())) {
                Some(server) => {
                    self.observe(server, now);
                    self.world.servers.update(&node, |record| record.listed = true);
                }
                None => {
                    self.progress_of(&node).misses += 1;
                    self.world.servers.update(&node, |record| {
                        if record.id.is_some() && record.lifecycle != Lifecycle::Failed {
                            record.note(
                                ConditionKind::Running,
                                false,
                                "missing",
                                "the cloud no longer has it",
                                now.wall,
                            );
                        }
                    });
                }
            }
        }
        let clouds = &mut self.world.seen.clouds;
        clouds.duplicates.retain(|id, calls| {
            calls.underway || calls.ended_at >= Some(began) || servers.iter().any(|server| server.id == *id)
        });
        let watch = clouds.watches.entry(key).or_default();
        (watch.servers, watch.listed_at) = (servers, Some(began));
        if let Some(addresses) = addresses {
            watch.addresses = addresses;
        }
    }

    /// Takes in what the cloud says of the server that an intent has.
    pub(super) fn observe(&mut self, server: &Server, now: Now) {
        let node = &server.node;
        let Some(ServerRecord { id: before, lifecycle, .. }) = self.world.servers.get(node).cloned() else { return };
        self.progress_of(node).misses = 0;
        let (reason, state) = match &server.state {
            ServerState::Running => ("running", "it runs".to_owned()),
            ServerState::Off => ("off", "it is switched off".to_owned()),
            ServerState::Deleting => ("deleting", "it is being deleted".to_owned()),
            ServerState::Busy(word) => ("busy", format!("the cloud says {}", tame(self, word))),
            ServerState::Failed(why) => ("failed", tame(self, why)),
        };
        let (region, is_running) =
            (server.region.as_ref().map(|region| tame(self, region)), server.state == ServerState::Running);
        self.world.servers.update(node, |record| {
            (record.id, record.region) = (Some(server.id.clone()), region.or(record.region.take()));
            record.note(ConditionKind::Created, true, "created", &server.id.to_string(), now.wall);
            if lifecycle != Lifecycle::Failed || is_running {
                record.note(ConditionKind::Running, is_running, reason, &state, now.wall);
            }
        });
        self.update_node(node, |node| {
            if node.facts.is_none() {
                node.addresses = Addresses { private: server.private, public: server.public };
            }
            if let Some(hosting) = &mut node.hosting {
                (hosting.id, hosting.public, hosting.network) =
                    (Some(server.id.clone()), server.public, server.network);
            }
        });
        let is_new = before.is_none() && matches!(lifecycle, Lifecycle::Requested | Lifecycle::Failed);
        if is_new {
            self.enter(node, Lifecycle::Provisioning, &format!("server {} is created", server.id), now, |_| {});
        }
        match server.state {
            _ if !is_new && lifecycle != Lifecycle::Provisioning => {}
            ServerState::Failed(_) => self.give_up(node, ConditionKind::Running, reason, &state, now),
            ServerState::Running => self.enter(node, Lifecycle::Joining, "", now, |record| {
                record.note(ConditionKind::Ready, false, "joining", "its agent has not joined yet", now.wall);
            }),
            _ => {}
        }
    }
}
