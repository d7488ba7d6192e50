//! Several coordinators that share one fleet in etcd.
//!
//! One is elected, and alone runs the engine. The others take agents' links and commands as it does, and relay them.

mod election;
mod peers;
pub(crate) mod protocol;
mod relay;
mod relayed;
mod replicas;
mod requests;
mod roster;
mod route;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use muster_shared::blob::Hash;
use muster_shared::names::Endpoint;
use tokio::sync::{mpsc, watch};

pub use self::peers::{ALPN, Peers};
pub use self::replicas::Inventory;
pub use self::roster::{Member, Roster};
use crate::api::callers::Incoming;
use crate::links::Line;
use crate::links::transfer::Transfers;
use crate::store::blobs::Blobs;
use crate::store::etcd::{Gateway, Lease};

/// How a leader's term is handed work, whichever coordinator that came to.
#[derive(Clone)]
pub struct Desk {
    pub lines: mpsc::UnboundedSender<Arc<dyn Line>>,
    pub commands: mpsc::UnboundedSender<Incoming>,
}

/// This coordinator among the others. It outlives every term.
pub struct Cluster {
    pub me: Member,
    pub peers: Peers,
    pub gateway: Gateway,
    lease_length: Duration,
    roster: watch::Receiver<Roster>,
    /// The lease that it is listed under, or why it has none.
    standing: Mutex<Result<Lease, Option<String>>>,
    /// `Some` while it leads.
    desk: watch::Sender<Option<Desk>>,
    blobs: Blobs,
    transfers: Transfers,
    /// The leader's last word on the fleet's blobs.
    inventory: watch::Sender<Arc<Inventory>>,
    /// Held for a revision or release that no inventory has named yet.
    promised: Mutex<BTreeSet<Hash>>,
    /// When each copy was last found whole.
    verified: tokio::sync::Mutex<HashMap<Hash, Instant>>,
    /// It lacks blobs, so another would make a better leader.
    is_behind: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Cluster {
    pub fn start(
        me: Member,
        peers: Peers,
        (gateway, lease_length): (Gateway, Duration),
        roster: watch::Receiver<Roster>,
        (blobs, inventory): (Blobs, watch::Sender<Arc<Inventory>>),
    ) -> Arc<Self> {
        let cluster = Arc::new(Self {
            me,
            peers,
            gateway,
            lease_length,
            roster,
            standing: Mutex::new(Err(None)),
            desk: watch::Sender::default(),
            blobs,
            transfers: Transfers::default(),
            inventory,
            promised: Mutex::default(),
            verified: Default::default(),
            is_behind: AtomicBool::new(false),
        });
        tokio::spawn(cluster.clone().follow_inventory());
        tokio::spawn(cluster.clone().keep_blobs(cluster.inventory.subscribe()));
        cluster
    }

    pub fn roster(&self) -> watch::Receiver<Roster> {
        self.roster.clone()
    }

    /// Those that are up, this one first.
    pub fn members(&self) -> Vec<Member> {
        [vec![self.me.clone()], self.others()].concat()
    }

    fn others(&self) -> Vec<Member> {
        // One that has just been restarted finds its former self there, until that lease runs out.
        let is_other = |member: &&Member| member.name != self.me.name || member.direct != self.me.direct;
        self.roster.borrow().members.iter().filter(is_other).cloned().collect()
    }

    /// Where agents find a coordinator.
    pub fn addresses(&self) -> Vec<Endpoint> {
        let mut seen = BTreeSet::new();
        let all = self.members().into_iter().flat_map(|member| member.addresses);
        all.filter(|address| seen.insert(address.clone())).collect()
    }

    /// `None` ends the term.
    pub fn set_desk(&self, desk: Option<Desk>) {
        self.desk.send_replace(desk);
    }
}
