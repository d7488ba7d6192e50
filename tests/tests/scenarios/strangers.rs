//! The real coordinator, and agents from a later build or with no right to what they ask.

use std::time::Duration;

use muster_shared::blob::Hash;
use muster_shared::desired::{Desired, Resource};
use muster_shared::report::{Facts, Received, ResourceState, ResourceStatus, Status, Upgrade};
use muster_shared::wire::{Greeting, Message};
use muster_tests::{Coordinator, ScriptedAgent, Stream, holds_for};

const FLEET: &str = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]\n";
/// A frame of kind 60,000, with a body.
const FROM_A_LATER_BUILD: &[u8] = b"\xea\x60\0\0\0\x05later";

fn file(node: &str, content: &str) -> String {
    format!("[[files]]\nnodes = ['{node}']\npath = '/etc/motd'\ncontent = '{content}'\n")
}

fn greeting(coordinator: &Coordinator) -> Message {
    Message::Greeting(Greeting::new(
        coordinator.build().commit().parse().unwrap(),
        "99.0.0".into(),
        std::env::consts::ARCH.parse().unwrap(),
        Hash::of(&std::fs::read(coordinator.build().agent()).unwrap()),
    ))
}

fn join(coordinator: &Coordinator, name: &str) -> (ScriptedAgent, Stream, Desired) {
    let mut agent = ScriptedAgent::connect(&coordinator.join_token("edge", &["--name", name]));
    agent.reconnect_with(&agent.join());
    let mut session = agent.open(&greeting(coordinator));
    assert!(matches!(session.receive(), Message::Welcome(welcome) if welcome.name.as_str() == name));
    session.send(&Message::Facts(Facts::default()));
    session.send(&Message::Upgrade(Upgrade::default()));
    session.send(&Message::Status(Status::default()));
    let desired = session.desired();
    (agent, session, desired)
}

/// Says that the files are in this state, and all else has converged.
fn report(desired: &Desired, files: ResourceState) -> Message {
    let status = |resource: &Resource| {
        let state = if matches!(resource, Resource::File(_)) { files } else { ResourceState::Converged };
        ResourceStatus { key: resource.key(), state, message: None, diff: None, repairs: 0 }
    };
    let about = Some(Received { generation: desired.header.generation, digest: desired.header.digest });
    Message::Status(Status { about, resources: desired.resources.iter().map(status).collect(), ..Status::default() })
}

#[track_caller]
fn assert_refused(agent: &ScriptedAgent, request: &Message, why: &str) {
    let answer = agent.open(request).receive();
    assert!(matches!(&answer, Message::Refused(refusal) if refusal.reason.contains(why)), "{request:?}: {answer:?}");
}

#[test]
fn an_agent_that_says_unknown_things_stays_managed_and_what_it_does_not_know_is_shown() {
    let coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    let (agent, mut session, desired) = join(&coordinator, "edge-1");

    session.send_bytes(FROM_A_LATER_BUILD);
    assert_refused(&agent, &Message::Unknown(60_001), "does not know that request");
    session.send(&report(&desired, ResourceState::Converged));
    coordinator.wait_until_converged(1);

    coordinator.try_apply(&format!("{FLEET}{}", file("edge-1", "hello")), &["--wait", "none"]).ok();
    let desired = session.desired();
    assert_eq!(desired.inline.values().collect::<Vec<_>>(), [b"hello"]);
    session.send(&report(&desired, ResourceState::Unsupported));
    let unsupported = "file:/etc/motd is unsupported by this agent";
    let node = coordinator.wait_for_node("edge-1", "say what it does not know", |node| {
        node.reason.as_ref().is_some_and(|reason| reason.contains(unsupported))
    });
    assert!(node.online && !node.converged);
    coordinator.run(&["nodes"]).says(unsupported);
}

#[test]
fn a_node_can_fetch_its_own_blobs_and_not_those_of_another() {
    let coordinator = Coordinator::start();
    coordinator.apply(&format!("{FLEET}{}{}", file("edge-1", "mine"), file("edge-2", "theirs")));
    let (first, _session, desired) = join(&coordinator, "edge-1");
    let (second, _its_session, _) = join(&coordinator, "edge-2");
    let (mine, theirs) = (Hash::of(b"mine"), Hash::of(b"theirs"));

    assert_eq!(desired.inline.keys().collect::<Vec<_>>(), [&mine]);
    for (agent, content) in [(&first, "mine"), (&second, "theirs")] {
        let mut transfer = agent.open(&Message::Fetch((Hash::of(content.as_bytes()), 0)));
        assert_eq!(transfer.receive(), Message::Sending(content.len() as u64));
        assert_eq!(transfer.receive(), Message::Chunk(content.into()));
    }
    for request in
        [Message::Fetch((theirs, 0)), Message::FetchPacked((theirs, 0)), Message::FetchDelta((theirs, mine, 0))]
    {
        assert_refused(&first, &request, "not part of this node's desired state");
    }
    assert_refused(&first, &Message::FetchDelta((mine, theirs, 0)), "does not have the running binary");
}

#[test]
fn without_a_certificate_a_peer_can_do_nothing_but_join() {
    let coordinator = Coordinator::start();
    coordinator.apply(&format!("{FLEET}{}", file("edge-1", "hello")));
    let agent = ScriptedAgent::connect(&coordinator.join_token("edge", &["--name", "edge-1"]));
    let blob = Hash::of(b"hello");
    let requests = [
        greeting(&coordinator),
        Message::Fetch((blob, 0)),
        Message::FetchPacked((blob, 0)),
        Message::FetchDelta((blob, blob, 0)),
        Message::Confirm(1),
        Message::Status(Status::default()),
        Message::Unknown(60_000),
    ];
    requests.iter().for_each(|request| assert_refused(&agent, request, "can only join"));
    assert!(coordinator.nodes().is_empty());

    agent.join();
    requests.iter().for_each(|request| assert_refused(&agent, request, "can only join"));
    assert!(!coordinator.node("edge-1").unwrap().online);
}

#[test]
fn sixteen_large_transfers_run_at_once_and_the_next_waits_its_turn() {
    // More than a stream's window, so a transfer that is not read stays open.
    let content = vec![7; 4 << 20];
    let (fetch, sending) = (Message::Fetch((Hash::of(&content), 0)), Message::Sending(content.len() as u64));
    let coordinator = Coordinator::start();
    coordinator.write("large", &content);
    coordinator.apply(&format!("{FLEET}[[files]]\npath = '/large'\nsource = 'large'\n"));
    let nodes: Vec<_> = (1..=9).map(|index| join(&coordinator, &format!("edge-{index}"))).collect();
    // Two each: a third unread stream would fill the window of the whole connection.
    let mut running: Vec<_> = nodes[1..].iter().cycle().take(16).map(|(agent, ..)| agent.open(&fetch)).collect();
    running.iter_mut().for_each(|transfer| assert_eq!(transfer.receive(), sending));

    std::thread::scope(|scope| {
        let next = scope.spawn(|| nodes[0].0.open(&fetch).receive());
        holds_for(Duration::from_secs(1), "the next transfer waits", || !next.is_finished());
        running.pop();
        assert_eq!(next.join().unwrap(), sending);
    });
}
