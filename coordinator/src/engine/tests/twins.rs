use muster_shared::blob::Hash;
use muster_shared::identity::PublicKey;
use muster_shared::names::NodeId;
use muster_shared::report::Status;
use muster_shared::wire::{Greeting, Message};

use super::sim::{Sim, binary};
use crate::engine::{Admission, Effect, Report};
use crate::world::Twin;

/// An agent's process, on a machine that has the node's key.
#[derive(Clone)]
struct Caller {
    host: u8,
    seat: u8,
    ticket: Option<u64>,
    was_refused: bool,
    session: u64,
}

struct Story {
    sim: Sim,
    key: PublicKey,
    id: NodeId,
}

impl Caller {
    fn new(host: u8, seat: u8) -> Self {
        Self { host, seat, ticket: None, was_refused: false, session: 0 }
    }
}

impl Story {
    /// With the machine that has the session.
    fn begin() -> (Self, Caller) {
        let mut sim = Sim::converged("[pools.web]", &[]);
        sim.join("web", "x86_64");
        let puppet = sim.puppets.remove(0);
        let (mut story, mut first) = (Self { sim, key: puppet.key, id: puppet.id }, Caller::new(1, 1));
        assert_eq!(story.call(&mut first, None), (true, 0));
        (story, first)
    }

    /// Says whether the caller is welcomed, and after how many seconds. Only `alive` answers a roll call.
    fn call(&mut self, caller: &mut Caller, alive: Option<&Caller>) -> (bool, u64) {
        let (sim, id) = (&mut self.sim, &self.id);
        let ((stamp, blob), arrived, began) = (binary("one", "x86_64"), sim.now().up, sim.clock);
        let Caller { ticket, was_refused, .. } = *caller;
        let greeting = Greeting::new(stamp.commit, stamp.version, stamp.arch, blob.hash);
        let greeting = Greeting { seat: Hash([caller.seat; 32]), ticket, was_refused, ..greeting };
        sim.counter += 1;
        let link = (sim.counter, ([10, 0, 0, caller.host], sim.counter as u16).into());
        loop {
            let answer = sim.act(|engine, now| {
                let answer = engine.greet(self.key, link, greeting.clone(), arrived, now);
                for effect in engine.take_effects() {
                    if let Effect::Tell { session, message } = effect
                        && let Message::RollCall(number) = *message
                        && alive.is_some_and(|alive| alive.session == session)
                    {
                        engine.report(id, session, Report::Here(number), now);
                    }
                }
                answer
            });
            let waited = sim.clock - began;
            match answer {
                Some(Admission::Admitted(welcome)) => {
                    (caller.ticket, caller.was_refused, caller.session) = (Some(welcome.ticket), false, link.0);
                    sim.act(|engine, now| engine.report(id, link.0, Report::Status(Status::default()), now));
                    sim.advance(1);
                    return (true, waited);
                }
                Some(Admission::Duplicate(_)) => {
                    caller.was_refused = true;
                    sim.advance(1);
                    return (false, waited);
                }
                None if waited < 20 => sim.advance(1),
                other => panic!("{other:?}"),
            }
        }
    }

    fn hang_up(&mut self, caller: &Caller) {
        self.sim.act(|engine, now| engine.disconnect(&self.id, caller.session, "stopped", false, now));
    }

    fn session(&self) -> Option<u64> {
        self.sim.engine.world.seen.presence.get(&self.id).map(|presence| presence.session)
    }

    fn twin(&self) -> Option<Twin> {
        self.sim.engine.world.nodes[&self.id].twin.clone()
    }
}

fn twin(incumbent: u8, refused: u8) -> Option<Twin> {
    Some(Twin { incumbent: [10, 0, 0, incumbent].into(), refused: [10, 0, 0, refused].into() })
}

#[test]
fn one_machine_is_never_taken_for_two() {
    let (mut story, mut machine) = Story::begin();
    // Another address or transport, while its old session still answers.
    let before = machine.clone();
    machine.host = 2;
    assert_eq!(story.call(&mut machine, Some(&before)), (true, 0));
    // A new process: an upgrade, or a restart after `kill -9`.
    assert_eq!(story.call(&mut Caller::new(3, 1), None), (true, 0));
    // A new boot, before the old session has timed out.
    let mut rebooted = Caller::new(3, 2);
    assert_eq!(story.call(&mut rebooted, None), (true, 1));
    story.hang_up(&rebooted);
    assert_eq!(story.call(&mut Caller::new(3, 3), None), (true, 0));
    assert!(!story.sim.trail().contains("two machines"));
}

#[test]
fn a_copy_is_refused_changes_nothing_and_is_one_event() {
    let (mut story, first) = Story::begin();
    let (mut copy, record) = (Caller::new(2, 2), story.sim.node("web-1").clone());
    assert!(!story.call(&mut copy, Some(&first)).0);
    let commits = story.sim.store.commits;
    for host in 2..40 {
        assert!(!story.call(&mut copy, Some(&first)).0 && !story.call(&mut Caller::new(host, host), Some(&first)).0);
    }
    assert_eq!((story.session(), story.sim.store.commits), (Some(first.session), commits));
    assert_eq!(*story.sim.node("web-1"), crate::world::Node { twin: twin(1, 2), ..record });
    assert_eq!(story.sim.trail().matches("the one at 10.0.0.1 stays, the one at 10.0.0.2 is refused").count(), 1);

    story.sim.advance(60);
    assert_eq!(story.twin(), None);
}

#[test]
fn a_copy_does_not_slip_in_while_the_node_or_the_coordinator_restarts_but_takes_over_in_the_end() {
    let (mut story, first) = Story::begin();
    let mut copy = Caller::new(2, 2);
    assert!(!story.call(&mut copy, Some(&first)).0);

    story.hang_up(&first);
    assert!(!story.call(&mut copy, None).0);
    let mut rebooted = Caller::new(1, 3);
    assert_eq!(story.call(&mut rebooted, None), (true, 0));

    story.sim.restart();
    assert!(!story.call(&mut copy, None).0);
    assert_eq!(story.call(&mut rebooted, None), (true, 0));

    // Both are cut off for an hour, and the copy is the first to get through.
    story.hang_up(&rebooted);
    story.sim.advance(3600);
    assert!(!story.call(&mut copy, None).0);
    assert_eq!(story.call(&mut rebooted, None), (true, 0));

    story.hang_up(&rebooted);
    let gone_at = story.sim.clock;
    while !story.call(&mut copy, None).0 {
        assert!(story.sim.clock < gone_at + 3600);
        story.sim.advance(14);
    }
    assert!((600..620).contains(&(story.sim.clock - gone_at)));
    assert_eq!(story.twin(), None);
}

#[test]
fn a_node_that_misses_the_roll_call_gets_its_session_back_and_keeps_it() {
    let (mut story, mut first) = Story::begin();
    let mut copy = Caller::new(2, 2);
    assert!(story.call(&mut copy, None).0);
    assert_eq!(story.call(&mut first, Some(&copy)), (true, 0));
    assert!(!story.call(&mut copy, Some(&first)).0);
    assert_eq!((story.session(), story.twin()), (Some(first.session), twin(1, 2)));
}

#[test]
fn copies_of_a_running_machine_swap_once_at_most() {
    let (mut story, mut first) = Story::begin();
    let mut copy = Caller { host: 2, ..first.clone() };
    // Nothing tells this from a change of address.
    assert!(story.call(&mut copy, Some(&first)).0);
    for _ in 0..3 {
        assert!(!story.call(&mut first, Some(&copy)).0);
        assert!(!story.call(&mut Caller::new(1, 1), Some(&copy)).0, "its agent was restarted");
    }
    assert_eq!((story.session(), story.twin()), (Some(copy.session), twin(2, 1)));
    assert_eq!(story.call(&mut Caller::new(2, 1), None), (true, 0));
}
