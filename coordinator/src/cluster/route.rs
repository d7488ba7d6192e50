//! Finds the way to the leader, and takes the command line there.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::peers::Asked;
use super::protocol::Request;
use super::roster::{Leader, Roster};
use super::{Cluster, Desk, lock};
use crate::api::callers::{self, Incoming, Peer};

/// Beyond the lease, how long an election may take before whoever waits for it is turned away.
const ELECTION: Duration = Duration::from_secs(5);
/// An agent waits 30 s for its answer.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// How long a leader is looked for while etcd is unavailable, when none can be elected.
const WITHOUT_ETCD: Duration = Duration::from_secs(2);

pub(super) enum Way {
    Here(Desk),
    /// The leader has granted the request.
    There(Leader, Asked),
}

impl Cluster {
    /// Waits through an election. The error is for the operator.
    pub(super) async fn way(&self, request: &Request) -> Result<Way, String> {
        let (mut desk, mut roster, mut failure) = (self.desk.subscribe(), self.roster(), None);
        let here = async { desk.wait_for(Option::is_some).await.ok()?.clone().map(Way::Here) };
        let there = async {
            loop {
                let known = roster.borrow_and_update().clone();
                let member = known.leading_member().filter(|member| member.id != self.me.id);
                let Some((member, leader)) = member.zip(known.leader.clone()) else {
                    roster.changed().await.ok()?;
                    continue;
                };
                tokio::select! {
                    asked = self.peers.ask(member, request) => match asked {
                        Ok(asked) => return Some(Way::There(leader, asked)),
                        Err(error) => failure = Some(format!("{error:#}")),
                    },
                    () = self.replaced(&leader) => continue,
                }
                let _ = timeout(Duration::from_millis(250), roster.changed()).await;
            }
        };
        let found = tokio::select! {
            biased;
            found = here => found,
            found = there => found,
            () = self.election_is_hopeless() => None,
            () = sleep(LONGEST_WAIT.min(self.lease_length + ELECTION)) => None,
        };
        found.ok_or_else(|| self.why_leaderless(failure))
    }

    async fn election_is_hopeless(&self) {
        let (mut roster, is_stuck) =
            (self.roster(), |roster: &Roster| roster.trouble.is_some() || roster.keys.is_none());
        while roster.wait_for(is_stuck).await.is_ok() {
            if timeout(WITHOUT_ETCD, roster.wait_for(|roster| !is_stuck(roster))).await.is_err() {
                return;
            }
        }
    }

    /// Returns once that term is over.
    pub(super) async fn replaced(&self, leader: &Leader) {
        let _ = self.roster().wait_for(|roster| roster.leader.as_ref() != Some(leader)).await.map(drop);
    }

    fn why_leaderless(&self, failure: Option<String>) -> String {
        let roster = self.roster.borrow().clone();
        let cause = match (&roster.trouble, lock(&self.standing).as_ref().err(), roster.leading_member()) {
            (Some(trouble), ..) => trouble.to_string(),
            _ if roster.keys.is_none() => "etcd has lost the fleet; `muster restore` puts it back".to_owned(),
            (_, Some(Some(trouble)), _) => trouble.clone(),
            (.., Some(leader)) if leader.id == self.me.id => {
                "this one is still reading the store, or fetching files".to_owned()
            }
            (.., Some(leader)) => {
                format!("the leader cannot be reached ({})", failure.unwrap_or(format!("{}: no answer", leader.name)))
            }
            (.., None) => "none has been elected yet".to_owned(),
        };
        format!("no coordinator leads the fleet: {cause}. Changes are refused, and nodes carry on as they are")
    }

    /// Takes a connection to this coordinator's API to the leader's.
    pub async fn escort(self: Arc<Self>, mut incoming: Incoming) {
        let request = match incoming.peer.clone() {
            Peer::Socket(user) => Request::Commands(user),
            Peer::Http { .. } => Request::Http,
        };
        match self.way(&request).await {
            Ok(Way::Here(desk)) => drop(desk.commands.send(incoming)),
            Ok(Way::There(leader, Asked { send, receive, .. })) => {
                let mut there = tokio::io::join(receive, send);
                tokio::select! {
                    _ = tokio::io::copy_bidirectional_with_sizes(&mut incoming.io, &mut there, 64 << 10, 64 << 10) => {}
                    () = self.replaced(&leader) => {}
                }
            }
            Err(why) => callers::turn_away(incoming, why).await,
        }
    }
}
