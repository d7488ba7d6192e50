//! Who gets into the fleet: joins and approval.

mod removal;
mod tokens;

use muster_shared::blob::Hash;
use muster_shared::identity::{self, PublicKey};
use muster_shared::names::{Arch, Hostname, Name, NodeId};
use muster_shared::text;
use muster_shared::token::Secret;
use muster_shared::wire::{self, Dismissal, Message};
use serde::{Deserialize, Serialize};

use super::{Engine, Refusal};
use crate::fleet::Machine;
use crate::plan::cloud::size;
use crate::plan::reshape::Newcomer;
use crate::world::{Author, EventKind, Naming, Node, Now, Token};

#[derive(Debug, Clone, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "JoinTokenRequest")]
pub struct TokenRequest {
    pub pool: Name,
    pub ttl_seconds: u64,
    pub uses: u32,
    pub name: Option<Hostname>,
    #[serde(default)]
    pub needs_approval: bool,
    /// `name` is a node already, and whoever joins with the token is that node from then on.
    #[serde(default)]
    pub replace: bool,
}

/// The answer to a peer that has proved which key it holds.
#[derive(Debug, PartialEq)]
pub enum Admission<T> {
    Admitted(T),
    Refused(wire::Refusal),
    Dismissed(Dismissal),
    /// Another machine is this node.
    Duplicate(String),
}

impl<T> Admission<T> {
    /// What was admitted, or else the frame that says why not.
    pub fn into_result(self) -> Result<T, Box<Message>> {
        match self {
            Self::Admitted(admitted) => Ok(admitted),
            Self::Refused(refusal) => Err(Message::Refused(refusal).into()),
            Self::Dismissed(dismissal) => Err(Message::Dismissed(dismissal).into()),
            Self::Duplicate(reason) => Err(Message::Duplicate(reason).into()),
        }
    }
}

fn random<const N: usize>() -> Result<[u8; N], Refusal> {
    identity::random().map_err(|error| Refusal::Conflict(error.to_string()))
}

impl Engine {
    /// The answer for a key that belongs to no node.
    pub(super) fn turn_away<T>(&self, key: PublicKey, refusal: wire::Refusal) -> Admission<T> {
        match self.world.tombstones.get(&key.to_string()) {
            Some(tombstone) => Admission::Dismissed(Dismissal { keep_files: tombstone.keep_files }),
            None => Admission::Refused(refusal),
        }
    }

    pub fn join(&mut self, key: PublicKey, secret: Option<Secret>, hostname: &str, now: Now) -> Admission<NodeId> {
        let token =
            secret.and_then(|secret| Some((secret.hash(), self.world.join_tokens.get(&secret.hash())?.clone())));
        let admitted = match (self.world.seen.by_key.get(&key).and_then(|id| self.world.nodes.get(id)), token) {
            (Some(node), Some((_, Token { node: Some(other), .. }))) if other != node.id => {
                Err(format!("this machine is node {} already", node.name))
            }
            (Some(node), Some((_, token)))
                if token.node.is_some() && token.is_an_operators() && token.uses_left > 0 =>
            {
                Err(format!(
                    "it is for a new key, and this machine has the old key of {}; add --new-identity",
                    node.name
                ))
            }
            // A renewal, or a join whose answer was lost.
            (Some(node), _) => Ok(node.id.clone()),
            (None, Some((hash, token))) => self.redeem(hash, token, key, hostname, now),
            (None, None) if secret.is_some() => {
                Err("the coordinator does not know this join token; it may have been revoked".into())
            }
            (None, None) => Err("the coordinator does not know this node".into()),
        };
        match admitted {
            Ok(id) => Admission::Admitted(id),
            Err(reason) => self.turn_away(key, wire::Refusal { reason, permanent: secret.is_some() }),
        }
    }

    fn redeem(&mut self, hash: Hash, token: Token, key: PublicKey, hostname: &str, now: Now) -> Result<NodeId, String> {
        const NEW_ONE: &str = "`muster join-token create` makes a new one";
        if token.uses_left == 0 {
            return Err(format!("the join token is used up; {NEW_ONE}"));
        }
        if token.expires_at <= now.wall {
            return Err(format!(
                "the join token expired at {:.0}, and the coordinator's clock shows {:.0}; {NEW_ONE}",
                token.expires_at, now.wall
            ));
        }
        let node = match (&token.node, &token.name) {
            (Some(id), _) => {
                self.world.nodes.get(id).cloned().ok_or("the node that this token was made for is gone")?
            }
            (None, Some(name)) if self.register.is_taken(name) => {
                return Err(format!("there is a node {name} already"));
            }
            (None, name) => {
                let node = self.new_node(&token.pool, hostname, None, now)?;
                let node = Node { approved: !token.needs_approval, ..node };
                name.clone().map_or(node.clone(), |name| Node { name, naming: Naming::Fixed, ..node })
            }
        };
        let message = match (node.key, node.approved) {
            (Some(_), _) => format!("joined again with token {}, and its old key is shut out", Token::id(&hash)),
            (None, true) => format!("joined pool {} with token {}", node.pool, Token::id(&hash)),
            (None, false) => format!("asks to join pool {} with token {}", node.pool, Token::id(&hash)),
        };
        self.world.record(now, EventKind::Membership, None, Some(&node.name), &message);
        self.world.join_tokens.update(&hash, |token| token.uses_left -= 1);
        self.world.tombstones.remove(&key.to_string());
        let id = node.id.clone();
        self.shut_out(&id, node.key, false);
        self.replace_node(&id, Some(Node { key: Some(key), credential: None, twin: None, ..node }));
        if let Some(session) = self.world.seen.presence.get(&id).map(|presence| presence.session) {
            self.disconnect(&id, session, "its machine has joined with a new key", true, now);
        }
        Ok(id)
    }

    pub(super) fn new_node(
        &mut self,
        pool: &Name,
        own_name: &str,
        machine: Option<(&Machine, Arch)>,
        now: Now,
    ) -> Result<Node, String> {
        let id = loop {
            let id = NodeId::from_bytes(random().map_err(|error| error.to_string())?);
            if !self.world.nodes.contains_key(&id) {
                break id;
            }
        };
        let own_name = text::clip(&text::one_line(own_name), 100);
        let cloud = self.world.fleet().filter(|fleet| fleet.pools.get(pool).is_some_and(|pool| pool.cloud.is_some()));
        let in_zones = &size::in_zones(cloud.into_iter().flat_map(|fleet| self.world.nodes_in(fleet, pool)));
        let newcomer =
            Newcomer { id, serial: self.world.control.last_serial + 1, pool, own_name: &own_name, in_zones, machine };
        let node = self.world.fleet().and_then(|fleet| newcomer.into_node(fleet, &self.register, now));
        let node = node.ok_or_else(|| format!("pool {pool} is no longer in the fleet"))?;
        self.world.control.update(|control| control.last_serial = node.serial);
        Ok(node)
    }

    pub fn approve(&mut self, typed: &str, author: &Author, now: Now) -> Result<(), Refusal> {
        let Node { id, name, approved, .. } = self.node_named(typed)?.clone();
        if !approved {
            self.update_node(&id, |node| node.approved = true);
            self.world.record(now, EventKind::Membership, Some(author), Some(&name), "approved");
        }
        Ok(())
    }
}
