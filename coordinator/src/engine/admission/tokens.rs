//! Makes and revokes join tokens.

use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::names::{Name, NodeId};
use muster_shared::token::Secret;

use super::{TokenRequest, random};
use crate::engine::{Engine, Refusal};
use crate::fleet::Fleet;
use crate::world::{Author, EventKind, Now, Token};

impl Token {
    /// What operators call the token with this hash.
    pub fn id(hash: &Hash) -> String {
        format!("{hash:.8}")
    }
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

    fn issue(&mut self, token: Token) -> Result<Secret, Refusal> {
        let secret = Secret(random()?);
        self.world.join_tokens.insert(secret.hash(), token);
        Ok(secret)
    }

    /// The token with which the machine that Muster sets up for a node joins as that node.
    pub(in crate::engine) fn issue_for_machine(
        &mut self,
        node: &NodeId,
        pool: Name,
        life: Duration,
        now: Now,
    ) -> Result<Secret, String> {
        let token = Token {
            pool,
            author: "muster".to_owned(),
            expires_at: now.wall.checked_add(life).unwrap_or(now.wall),
            uses_left: 1,
            name: None,
            needs_approval: false,
            node: Some(node.clone()),
        };
        self.issue(token).map_err(|error| error.to_string())
    }

    pub(in crate::engine) fn revoke_tokens_of(&mut self, node: &NodeId) {
        self.world.join_tokens.remove_where(|_, token| token.node.as_ref() == Some(node));
    }

    pub fn revoke_token(&mut self, id: &str, author: &Author, now: Now) -> Result<(), Refusal> {
        if self.world.join_tokens.remove_where(|hash, _| Token::id(hash).eq_ignore_ascii_case(id.trim())).is_empty() {
            return Err(Refusal::NotFound(
                "there is no token with this ID; `muster join-token list` shows the IDs".into(),
            ));
        }
        self.world.record(now, EventKind::Token, Some(author), None, &format!("join token {id} revoked"));
        Ok(())
    }

    pub(in crate::engine) fn follow_renamed_pools(&mut self, fleet: &Fleet) {
        for (name, pool) in &fleet.pools {
            self.world.join_tokens.update_where(
                |token| Some(&token.pool) == pool.renamed_from.as_ref(),
                |token| token.pool = name.clone(),
            );
        }
    }
}
