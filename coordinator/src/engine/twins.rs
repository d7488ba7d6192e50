//! Two machines with one key. The one that has the session keeps it, and the other is refused.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use muster_shared::identity::PublicKey;
use muster_shared::names::NodeId;
use muster_shared::wire::{Greeting, Message, Welcome};

use super::{Admission, Effect, Engine};
use crate::world::{EventKind, Node, Now, Twin, World};

/// How long an open session has to answer a roll call. Only a machine that has booted since it opened waits this out.
const ROLL_CALL: Duration = Duration::from_secs(1);
/// The same, once the node is known to have a twin.
const WARY_ROLL_CALL: Duration = Duration::from_secs(5);
/// How long a known twin is kept out while the node is away: time for a slow reboot.
const PLACE_KEPT: Duration = Duration::from_secs(600);
/// A refused agent calls every 15 s at least. One that has not for this long is gone.
const TWIN_GONE: Duration = Duration::from_secs(60);

/// The calls of each node's twin.
pub struct Calls(BTreeMap<NodeId, Streak>);

/// Calls with no long silence between them.
#[derive(Clone, Copy, Default)]
struct Streak {
    first: Duration,
    last: Duration,
}

impl Calls {
    pub fn of(world: &World) -> Self {
        let doubled = world.nodes.values().filter(|node| node.twin.is_some());
        Self(doubled.map(|node| (node.id.clone(), Streak::default())).collect())
    }

    /// Since when the twin that calls now has been calling.
    fn since(&self, id: &NodeId, now: Now) -> Duration {
        self.0.get(id).filter(|streak| now.up < streak.last + TWIN_GONE).map_or(now.up, |streak| streak.first)
    }
}

/// A twin's silence counts only while the node itself gets through.
fn gone_at(world: &World, id: &NodeId, streak: &Streak) -> Option<Duration> {
    Some(streak.last.max(world.seen.presence.get(id)?.connected_at) + TWIN_GONE)
}

enum Verdict {
    Admit,
    /// The open session, which has this ticket, has missed its roll call.
    Displace(u64),
    /// This is the machine that missed a roll call, and the one from this address has taken its session.
    Reinstate(IpAddr),
    /// The node has been away for so long that its twin takes over.
    Succeed,
    Refuse(Twin),
    CallRoll,
}

fn judge(engine: &Engine, node: &Node, greeting: &Greeting, from: IpAddr, arrived: Duration, now: Now) -> Verdict {
    let world = &engine.world;
    let known_twin = node.twin.clone().filter(|_| greeting.was_refused);
    let Some(presence) = world.seen.presence.get(&node.id) else {
        // Time in which neither could call does not count against the node.
        let lost_at = world.seen.lost_at.get(&node.id).copied().unwrap_or_default();
        let away = now.up.saturating_sub(lost_at.max(engine.twins.since(&node.id, now)));
        return match known_twin {
            Some(twin) if away < PLACE_KEPT => Verdict::Refuse(twin),
            Some(_) => Verdict::Succeed,
            None => Verdict::Admit,
        };
    };
    let (open, incumbent) = (&presence.attendance, presence.remote.ip().to_canonical());
    let is_successor = match greeting.ticket {
        Some(ticket) if ticket == open.ticket => true,
        // Its last welcome was lost on the way, or else another process has had one since.
        Some(_) => presence.status.is_none() && node.twin.is_none(),
        // A new process. The copy of a running machine has the same seat, but mostly another address.
        None => node.twin.is_none() || from == incumbent,
    };
    let patience = if node.twin.is_some() { WARY_ROLL_CALL } else { ROLL_CALL };
    let call = open.called.map(|(_, at)| at).filter(|at| *at >= arrived);
    if known_twin.is_some() || open.answered.is_some_and(|at| at >= arrived) {
        Verdict::Refuse(Twin { incumbent, refused: from })
    } else if greeting.seat == open.seat && is_successor {
        Verdict::Admit
    } else if greeting.ticket.is_some() && greeting.ticket == open.displaced {
        Verdict::Reinstate(incumbent)
    } else if call.is_some_and(|at| now.up >= at + patience) {
        Verdict::Displace(open.ticket)
    } else {
        Verdict::CallRoll
    }
}

impl Engine {
    /// Answers a greeting that first came at `arrived`. `None`: the node has a session that may be another machine's,
    /// so ask again shortly.
    pub fn greet(
        &mut self,
        key: PublicKey,
        link: (u64, SocketAddr),
        greeting: Greeting,
        arrived: Duration,
        now: Now,
    ) -> Option<Admission<Welcome>> {
        let Some(node) = self.world.seen.by_key.get(&key).and_then(|id| self.world.nodes.get(id)) else {
            return Some(self.connect(key, link, greeting, now));
        };
        let (id, name, from) = (node.id.clone(), node.name.clone(), link.1.ip().to_canonical());
        let mut displaced = None;
        match judge(self, node, &greeting, from, arrived, now) {
            Verdict::Admit => {}
            Verdict::Displace(ticket) => displaced = Some(ticket),
            Verdict::Reinstate(refused) => self.note_twin(&id, Twin { incumbent: from, refused }, now),
            Verdict::Succeed => {
                let message = format!("has stayed away, so the machine at {from}, which has its key, takes its place");
                self.world.record(now, EventKind::Membership, None, Some(&name), &message);
                self.update_node(&id, |node| node.twin = None);
            }
            Verdict::Refuse(twin) => {
                let reason = format!(
                    "this machine has the same identity as node {name} at {}, so one is a copy of the other; to make \
                     this one a node of its own, run `muster-agent install --new-identity --join TOKEN` here",
                    twin.incumbent
                );
                self.note_twin(&id, twin, now);
                return Some(Admission::Duplicate(reason));
            }
            Verdict::CallRoll => {
                self.call_roll(&id, arrived, now);
                return None;
            }
        }
        let admission = self.connect(key, link, greeting, now);
        if let Some(presence) = self.world.seen.presence.get_mut(&id).filter(|presence| presence.session == link.0) {
            presence.attendance.displaced = displaced;
        }
        Some(admission)
    }

    /// Only an answer to a call made after the greeting came shows that both are alive at once.
    fn call_roll(&mut self, id: &NodeId, arrived: Duration, now: Now) {
        let Some(presence) = self.world.seen.presence.get_mut(id) else { return };
        let open = &mut presence.attendance;
        // An unanswered call is given its time, so that a crowd of copies cannot keep outdating the answer.
        let is_pending = |at| open.answered != Some(at) && now.up < at + ROLL_CALL;
        if open.called.is_none_or(|(_, at)| at < arrived && !is_pending(at)) {
            let number = open.called.map_or(1, |(number, _)| number + 1);
            open.called = Some((number, now.up));
            self.effects.push(Effect::Tell { session: presence.session, message: Message::RollCall(number).into() });
        }
    }

    fn note_twin(&mut self, id: &NodeId, twin: Twin, now: Now) {
        let streak = Streak { first: self.twins.since(id, now), last: now.up };
        self.twins.0.insert(id.clone(), streak);
        let Some(name) = self.world.nodes.get(id).filter(|node| node.twin.is_none()).map(|node| node.name.clone())
        else {
            return;
        };
        let Twin { incumbent, refused } = twin;
        let message =
            format!("two machines have its identity: the one at {incumbent} stays, the one at {refused} is refused");
        self.world.record(now, EventKind::Link, None, Some(&name), &message);
        self.update_node(id, |node| node.twin = Some(twin));
    }

    /// Forgets the twins that have stopped calling, and says when to look again.
    pub(super) fn watch_twins(&mut self, now: Now) -> Option<Duration> {
        self.twins.0.retain(|id, _| self.world.nodes.contains_key(id));
        let gone: Vec<_> = self
            .twins
            .0
            .extract_if(.., |id, streak| gone_at(&self.world, id, streak).is_some_and(|at| at <= now.up))
            .collect();
        for (id, _) in gone {
            if let Some(name) =
                self.world.nodes.get(&id).filter(|node| node.twin.is_some()).map(|node| node.name.clone())
            {
                let message = "the other machine with its identity has stopped calling";
                self.world.record(now, EventKind::Link, None, Some(&name), message);
                self.update_node(&id, |node| node.twin = None);
            }
        }
        self.twins.0.iter().filter_map(|(id, streak)| gone_at(&self.world, id, streak)).min()
    }
}
