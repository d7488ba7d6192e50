//! Who is up and who leads, as etcd has it.

use std::time::Duration;

use muster_shared::blob::Blob;
use muster_shared::durable::Stored;
use muster_shared::names::{Commit, Endpoint};
use muster_shared::stamp::Stamp;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::pki;
use crate::store::etcd::{EtcdError, Gateway, LEADER, RECORDS};

const COORDINATORS: &str = "coordinators/";
pub(super) const MEMBERS: &str = "coordinators/members/";
/// A watch on a member of etcd that hangs says nothing, so none is trusted for longer than this.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

/// One run of a coordinator. Other builds read this, so fields may only be added, with defaults.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// New at each start.
    pub id: String,
    pub name: String,
    pub commit: Commit,
    pub version: String,
    /// For agents. Several coordinators may give the same.
    pub addresses: Vec<Endpoint>,
    /// Where it listens, which other coordinators try as well.
    pub direct: Vec<Endpoint>,
    /// The agent of its own build.
    pub agent: Option<(Stamp, Blob)>,
}

impl Stored for Member {
    const FORMAT: u32 = 1;
}

#[derive(Debug, Clone, PartialEq)]
pub struct Leader {
    /// Of a member, unless a command has the store.
    pub id: String,
    /// Tells one term from the next.
    pub lease: i64,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Roster {
    pub members: Vec<Member>,
    pub leader: Option<Leader>,
    /// The record of the fleet's keys.
    pub keys: Option<Vec<u8>>,
    /// Why the rest is as it was last seen.
    pub trouble: Option<EtcdError>,
}

impl Roster {
    /// Returns after the first look, whatever came of it.
    pub async fn follow(gateway: &Gateway) -> watch::Receiver<Self> {
        let (roster, mut followed) = watch::channel(Self::default());
        gateway.spawn(follow(gateway.clone(), roster));
        let _ = followed.changed().await;
        followed
    }

    pub(super) fn leading_member(&self) -> Option<&Member> {
        self.members.iter().find(|member| self.leader.as_ref().is_some_and(|leader| leader.id == member.id))
    }
}

async fn follow(gateway: Gateway, roster: watch::Sender<Roster>) {
    let prefixes = [gateway.key(COORDINATORS), gateway.key(&format!("{RECORDS}{}", pki::RECORD))];
    let mut is_first = true;
    let mut publish = |new: Roster| {
        if std::mem::take(&mut is_first) || *roster.borrow() != new {
            roster.send_replace(new);
        }
    };
    // It is kept while nothing happens, to spare etcd the handshakes.
    let mut watching = None;
    loop {
        let outcome = match gateway.look(&prefixes).await {
            Ok(outcome) => outcome,
            Err(error) => {
                let last = roster.borrow().clone();
                if last.trouble.is_none() {
                    tracing::warn!("{error}");
                }
                publish(Roster { trouble: Some(error), ..last });
                sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        let (revision, mut new) = (outcome.revision(), Roster::default());
        for entry in outcome.entries() {
            if entry.key == gateway.key(LEADER).as_bytes() {
                new.leader =
                    Some(Leader { id: String::from_utf8_lossy(&entry.value).into_owned(), lease: entry.lease });
            } else if entry.key == prefixes[1].as_bytes() {
                new.keys = Some(entry.value);
            } else if entry.key.starts_with(gateway.key(MEMBERS).as_bytes()) {
                new.members.extend(Member::from_json(&entry.value).ok());
            }
        }
        if *roster.borrow() != new {
            watching = None;
        }
        publish(new);
        let (gateway, prefixes) = (&gateway, &prefixes);
        let watch = watching.get_or_insert_with(|| {
            Box::pin(async move {
                tokio::select! {
                    changed = gateway.changed(&prefixes[0], revision) => changed,
                    changed = gateway.changed(&prefixes[1], revision) => changed,
                }
            })
        });
        if let Ok(ended) = timeout(LOOK_AGAIN, watch).await {
            watching = None;
            if ended.is_err() {
                sleep(Duration::from_millis(250)).await;
            }
        }
    }
}
