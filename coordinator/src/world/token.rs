//! Join tokens, as stored.

use jiff::Timestamp;
use muster_shared::names::{Hostname, Name, NodeId};
use serde::{Deserialize, Serialize};

use super::Author;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub pool: Name,
    pub author: Author,
    pub expires_at: Timestamp,
    pub uses_left: u32,
    pub name: Option<Hostname>,
    pub needs_approval: bool,
    /// Made for one claimed or reinstalled machine: whoever joins with it is that node.
    pub node: Option<NodeId>,
}

impl Token {
    /// Whether somebody asked for it. Those that Muster makes for its own installations have a `node` and no `name`.
    pub fn is_an_operators(&self) -> bool {
        self.node.is_none() || self.name.is_some()
    }
}
