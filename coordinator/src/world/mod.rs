//! All that the coordinator knows: the records that it stores, and what it has seen since it started.

mod addresses;
mod api_token;
mod event;
mod formats;
mod live;
mod load;
mod machine;
mod mask;
mod moment;
mod node;
mod notice;
mod presence;
mod recovery;
mod revision;
mod rollout;
mod roster;
mod secret;
mod seen;
mod server;
mod table;
mod token;
mod upkeep;
mod wave_log;

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use muster_shared::blob::Hash;
use muster_shared::names::{Name, NodeId};
use serde::{Deserialize, Serialize};

pub use addresses::{Addresses, is_local_interface};
pub use api_token::{ApiSecret, ApiToken, Role};
pub use event::{Author, Event, EventKind};
pub use live::{ExportedKind, FirstNode, Hold, OpenTrials};
pub use load::RecentLoad;
pub use machine::{Cleanup, Finding, MachineRecord, Visit};
pub use mask::{MASKED, Mask, SHORTEST_MASKED};
pub use moment::Moment;
pub use node::{Absence, Build, Claim, Naming, Node, Tombstone, Twin};
pub use notice::{Absentee, Failover, Holder, Missed, News, Notice};
pub use presence::{Attendance, Expected, Presence};
pub use recovery::{Doubt, Holding, Omens, Recovery, Withheld};
pub use revision::{AgentBinary, Revision, WantedAgent};
pub use rollout::{Class, Rollout, RolloutState, Transit, Traveller, Wave};
pub use roster::{Departed, Peer, Phase, RefusedDialect, Roster, Traffic};
pub use secret::{MAX_SECRET, NamedSecret, Pins, Secret, SecretVersion, Unsealed};
pub use seen::Seen;
pub use server::{
    AccountKey, Calls, Clouds, Condition, ConditionKind, FloatingRecord, FloatingSource, Hosting, Lifecycle,
    ServerProgress, ServerRecord,
};
use table::{Single, Table};
pub use token::Token;
pub use upkeep::{Drain, DrainCause, Reboot, RebootStep, Replacement, Upkeep};
pub use wave_log::{WaveLog, WaveRecord, WaveState};

use crate::fleet::{Fleet, MachineId};
use crate::store::{Store, Write};

/// Timers run on `up`, so that setting the clock disturbs none of them.
#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub wall: Timestamp,
    /// Since this coordinator started.
    pub up: Duration,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Control {
    /// The first half of each generation. A restore raises it.
    pub epoch: u64,
    /// The upper half of each generation counter, so that generations grow with no write for each.
    pub starts: u64,
    pub last_serial: u64,
    /// The revision whose pools are in force. Machines come and go with an apply, not with its waves.
    pub pools_from: u64,
    /// The last revision that went out whole. New nodes start on it, and a halted rollout returns to it.
    pub stable: u64,
    pub frozen_by: Option<Author>,
    /// The coordinator's own build when it last started. Only a change of it starts an upgrade.
    pub own_build: Option<String>,
}

macro_rules! world {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        pub struct World {
            $($(#[$doc])* pub $field: $type,)*
            pub seen: Seen,
        }

        impl World {
            pub fn load(store: &mut dyn Store) -> Result<Self> {
                Ok(Self { $($field: <$type>::load(store, stringify!($field))?,)* seen: Seen::default() })
            }

            /// What has changed since the last call. Each field's name is the prefix of its keys.
            pub fn take_writes(&mut self) -> Result<Vec<Write>> {
                let mut writes = Vec::new();
                $(self.$field.take_writes(stringify!($field), &mut writes)?;)*
                Ok(writes)
            }

            /// Makes the next [`Self::take_writes`] give every record.
            #[cfg(test)]
            pub fn mark_all_unsaved(&mut self) {
                $(self.$field.mark_unsaved();)*
            }
        }
    };
}

world! {
    control: Single<Control>,
    keys: Single<crate::pki::Keys>,
    transit: Single<Transit>,
    nodes: Table<NodeId, Node>,
    /// The keys of removed nodes, which are told so if they ever call again.
    tombstones: Table<String, Tombstone>,
    machines: Table<MachineId, MachineRecord>,
    servers: Table<NodeId, ServerRecord>,
    /// By the name of their VIP.
    rosters: Table<Name, Roster>,
    /// By the name of their VIP.
    floating_ips: Table<Name, FloatingRecord>,
    revisions: Table<u64, Revision>,
    /// One for each revision.
    rollouts: Table<u64, Rollout>,
    /// By commit and architecture.
    releases: Table<String, AgentBinary>,
    /// By the hash of their secret.
    join_tokens: Table<Hash, Token>,
    api_tokens: Table<Name, ApiToken>,
    secrets: Table<Hash, Secret>,
    secret_names: Table<Name, NamedSecret>,
    /// By node and kind.
    exports: Table<String, ExportedKind>,
    trials: Single<OpenTrials>,
    recovery: Single<Recovery>,
    withheld: Table<NodeId, Withheld>,
    events: Table<u64, Event>,
    notices: Table<u64, Notice>,
    missed_nodes: Table<NodeId, Missed>,
    /// By the first address of their VIP.
    vip_holders: Table<std::net::IpAddr, Holder>,
}

/// How long after a start a node that has not called is unknown, rather than offline.
pub const START_GRACE: Duration = Duration::from_secs(30);
/// The same for a node whose coordinator was lost, which has to turn up at another.
pub const STRANDED_GRACE: Duration = Duration::from_secs(20);

impl World {
    /// The fleet whose pools are in force.
    pub fn fleet(&self) -> Option<&Fleet> {
        self.revisions.get(&self.control.pools_from).map(|revision| &*revision.fleet)
    }

    pub fn latest(&self) -> Option<(&Revision, &Rollout)> {
        let (number, revision) = self.revisions.last_key_value()?;
        Some((revision, self.rollouts.get(number)?))
    }

    /// The revision that nodes are being brought to.
    pub fn goal(&self) -> Option<(&Revision, &Rollout)> {
        match self.latest()? {
            (_, rollout) if rollout.state.was_stopped() => {
                Some((self.revisions.get(&self.control.stable)?, self.rollouts.get(&self.control.stable)?))
            }
            latest => Some(latest),
        }
    }

    /// The revision that this node should be on.
    pub fn goal_of(&self, node: &Node) -> u64 {
        let Some((revision, rollout)) = self.goal() else { return node.revision };
        if node.revision > revision.number || rollout.setbacks.contains_key(&node.id) {
            node.fallback
        } else {
            revision.number
        }
    }

    /// The nodes that are in this pool as `fleet` sees it.
    pub fn nodes_in<'a>(&'a self, fleet: &'a Fleet, pool: &'a Name) -> impl Iterator<Item = &'a Node> {
        let nodes = self.seen.by_pool.get(pool).into_iter().flatten().filter_map(|id| self.nodes.get(id));
        nodes.filter(move |node| node.pool_names().find(|name| fleet.pools.contains_key(*name)) == Some(pool))
    }

    /// Whether the node is being replaced or was removed by name, and so goes whatever the fleet file says.
    pub fn is_singled_out(&self, node: &Node) -> bool {
        node.upkeep.replacement.is_some() || self.servers.get(&node.id).is_some_and(|server| server.removed_by_name)
    }

    /// Grows whenever a record changes that a rollout depends on as a whole.
    pub fn rollout_edits(&self) -> u64 {
        self.control.edits() + self.transit.edits() + self.revisions.edits() + self.rollouts.edits()
    }

    /// Grows whenever a node's record changes, or a revision is made.
    pub fn node_edits(&self) -> u64 {
        self.nodes.edits() + self.revisions.edits()
    }

    pub fn is_boarding(&self, node: &NodeId) -> bool {
        self.transit.boarding.as_ref().is_some_and(|wave| wave.members.contains_key(node))
    }

    pub fn is_in_wave(&self, node: &NodeId) -> bool {
        self.transit.wave.as_ref().is_some_and(|wave| wave.members.contains_key(node))
    }

    /// By name or by ID.
    pub fn find_node(&self, typed: &str) -> Option<&Node> {
        let typed = typed.trim().to_ascii_lowercase();
        self.nodes.values().find(|node| node.name.as_str() == typed).or_else(|| self.nodes.get(typed.as_str()))
    }
}
