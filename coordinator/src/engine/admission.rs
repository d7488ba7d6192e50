//! Who is in the fleet: tokens, joins, approval and removal.

use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::identity::{self, PublicKey};
use muster_shared::names::{Hostname, Name, NodeId};
use muster_shared::text;
use muster_shared::token::Secret;
use muster_shared::wire::{self, Dismissal, Message};
use serde::{Deserialize, Serialize};

use super::{Effect, Engine, Refusal};
use crate::fleet::Fleet;
use crate::plan::cloud::size;
use crate::plan::reshape::Newcomer;
use crate::world::{Author, Cleanup, EventKind, Naming, Node, Now, Token, Tombstone};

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

/// Time for a dismissed node to stop keepalived, and for a peer to take over with the slowest usual settings.
const HANDOVER: Duration = Duration::from_secs(5);

impl Token {
    /// What operators call the token with this hash.
    pub fn id(hash: &Hash) -> String {
        format!("{hash:.8}")
    }
}

fn random<const N: usize>() -> Result<[u8; N], Refusal> {
    identity::random().map_err(|error| Refusal::Conflict(error.to_string()))
}

impl Engine {
    pub fn create_token(&mut self, request: TokenRequest, author: &Author, now: Now) -> Result<Secret, Refusal> {
        let TokenRequest { pool, ttl_seconds, uses, name, needs_approval, replace } = request;
        let refuse = |why: String| Err(Refusal::Conflict(why));
        match self.world.fleet().map(|fleet| fleet.pools.get(&pool)) {
            None => {
                return refuse(format!(
                    "no fleet has been applied; add [pools.{pool}] to a fleet file and `muster apply` it"
                ));
            }
            Some(None) => return Err(Refusal::NotFound(format!("there is no pool {pool}; `muster pools` lists them"))),
            Some(Some(found)) if found.size().is_some() && !replace => {
                return refuse(format!("pool {pool} gets its machines from its provider"));
            }
            Some(Some(_)) => {}
        }
        match &name {
            _ if uses == 0 || ttl_seconds == 0 => {
                return refuse("a token needs at least one use and one second".into());
            }
            Some(_) if uses > 1 => return refuse("a token that fixes a name can be used only once".into()),
            Some(name) if !replace && self.register.is_taken(name) => {
                return refuse(format!(
                    "there is a node {name} already; if its machine was reinstalled, add --replace"
                ));
            }
            _ => {}
        }
        let replaced = match name.as_ref().filter(|_| replace).map(|name| self.node_named(name.as_str())).transpose()? {
            None if replace => return refuse("a token that replaces a node needs its name".into()),
            Some(node) if node.pool != pool => return refuse(format!("node {} is in pool {}", node.name, node.pool)),
            node => node.map(|node| (node.id.clone(), node.name.clone())),
        };
        let Ok(expires_at) = now.wall.checked_add(Duration::from_secs(ttl_seconds)) else {
            return refuse("the token would last too long".into());
        };
        let secret = self.issue(Token {
            pool: pool.clone(),
            author: author.clone(),
            expires_at,
            uses_left: uses,
            name,
            needs_approval,
            node: replaced.as_ref().map(|(id, _)| id.clone()),
        })?;
        let purpose =
            replaced.map_or(format!("for {uses} use(s)"), |(_, name)| format!("to replace the key of {name}"));
        let message = format!("join token {} made for pool {pool}, {purpose}", Token::id(&secret.hash()));
        self.world.record(now, EventKind::Token, Some(author), None, &message);
        Ok(secret)
    }

    pub(super) fn issue(&mut self, token: Token) -> Result<Secret, Refusal> {
        let secret = Secret(random()?);
        self.world.tokens.insert(secret.hash(), token);
        Ok(secret)
    }

    pub fn revoke_token(&mut self, id: &str, author: &Author, now: Now) -> Result<(), Refusal> {
        if self.world.tokens.remove_where(|hash, _| Token::id(hash).eq_ignore_ascii_case(id.trim())).is_empty() {
            return Err(Refusal::NotFound(
                "there is no token with this ID; `muster join-token list` shows the IDs".into(),
            ));
        }
        self.world.record(now, EventKind::Token, Some(author), None, &format!("join token {id} revoked"));
        Ok(())
    }

    pub(super) fn follow_renamed_pools(&mut self, fleet: &Fleet) {
        for (name, pool) in &fleet.pools {
            self.world.tokens.update_where(
                |token| Some(&token.pool) == pool.renamed_from.as_ref(),
                |token| token.pool = name.clone(),
            );
        }
    }

    /// The answer for a key that belongs to no node.
    pub(super) fn turn_away<T>(&self, key: PublicKey, refusal: wire::Refusal) -> Admission<T> {
        match self.world.tombstones.get(&key.to_string()) {
            Some(tombstone) => Admission::Dismissed(Dismissal { keep_files: tombstone.keep_files }),
            None => Admission::Refused(refusal),
        }
    }

    pub fn join(&mut self, key: PublicKey, secret: Option<Secret>, hostname: &str, now: Now) -> Admission<NodeId> {
        let token = secret.and_then(|secret| Some((secret.hash(), self.world.tokens.get(&secret.hash())?.clone())));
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
        self.world.tokens.update(&hash, |token| token.uses_left -= 1);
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
        machine: Option<(&crate::fleet::Machine, muster_shared::names::Arch)>,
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

    pub fn remove(&mut self, typed: &str, keep_files: bool, author: &Author, now: Now) -> Result<(), Refusal> {
        let node = self.node_named(typed)?.clone();
        if node.hosting.is_some() {
            return self.doom(&node, keep_files, author, now);
        }
        let message = if keep_files { "removed; its files stay as they are" } else { "removed" };
        self.world.record(now, EventKind::Membership, Some(author), Some(&node.name), message);
        self.dismiss(node, keep_files, true, now);
        Ok(())
    }

    /// Shuts a node out now, and leaves the intent to clean its machine.
    pub(super) fn dismiss(&mut self, node: Node, keep_files: bool, by_name: bool, now: Now) {
        self.strike_off(&node, keep_files, now);
        let by_name = by_name || node.upkeep.replacement.is_some();
        let Node { id, name, key, claim, virtual_addresses, .. } = node;
        self.world.seen.vacated.extend(virtual_addresses.into_iter().map(|vip| (vip, now.up + HANDOVER)));
        let keep_files = self.shut_out(&id, key, keep_files);
        if self.world.servers.contains_key(&id) {
            self.tear_down(&id, claim.map(|claim| claim.access.machine()), now);
        } else if let Some(claim) = claim {
            let machine = claim.access.machine();
            let revision = (!by_name).then_some(self.world.control.pools_from);
            let mut record = self.world.machines.get(&machine).cloned().unwrap_or_default();
            record.set_aside = by_name;
            record.cleanup =
                Some(Cleanup { node: id.clone(), name, access: claim.access, arch: claim.arch, keep_files, revision });
            self.world.seen.visits.entry(machine.clone()).and_modify(|visit| visit.finding = None);
            self.world.machines.insert(machine, record);
        }
        self.forget(&id);
    }

    /// Dismisses whoever holds this key, now or whenever they call. Says whether they keep their files.
    fn shut_out(&mut self, id: &NodeId, key: Option<PublicKey>, keep_files: bool) -> bool {
        // A machine that Muster only watched is left as it is found.
        let keep_files = keep_files || self.outputs.get(id).is_some_and(|output| !output.enforce);
        if let Some(key) = key {
            self.world.tombstones.insert(key.to_string(), Tombstone { node: Some(id.clone()), keep_files });
        }
        if let Some(presence) = self.world.seen.presence.get(id) {
            self.effects.push(Effect::End { session: presence.session, dismissal: Some(Dismissal { keep_files }) });
        }
        keep_files
    }

    pub(super) fn forget(&mut self, id: &NodeId) {
        self.world.seen.presence.remove(id);
        self.world.seen.lost_at.remove(id);
        self.world.tokens.remove_where(|_, token| token.node.as_ref() == Some(id));
        self.world.transit.update(|transit| {
            transit.unproved.remove(id);
            transit.passed.remove(id);
        });
        self.replace_node(id, None);
        self.review_machines();
    }
}
