//! A node cannot exhaust the coordinator, by sending or by not reading.

use std::time::{Duration, Instant};

use muster_shared::blob::Hash;
use muster_shared::report::{CheckState, CheckStatus, Facts, Sample, Status};
use muster_shared::transport::{Ending, MAX_STREAMS};
use muster_shared::wire::{MAX_FRAME, Message};
use muster_tests::{Agent, ScriptedAgent, holds_for};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::*;

const A_WHILE: Duration = Duration::from_millis(500);

#[test]
fn a_node_has_only_so_many_connections_streams_and_unread_bytes() {
    for over in BOTH {
        let coordinator = coordinator("");
        let (mut agent, mut session, _) = ScriptedAgent::enrol(&coordinator, "edge-1", over);
        agent.finish(async {
            let mut streams = Vec::new();
            for _ in 1..MAX_STREAMS {
                streams.push(agent.connection.open().await.unwrap());
            }
            assert!(timeout(A_WHILE, agent.connection.open()).await.is_err());
            let flood = vec![0; 4 << 20];
            assert!(!matches!(timeout(A_WHILE, streams[0].0.write_all(&flood)).await, Ok(Ok(()))));
        });

        let mut kept = Vec::new();
        for _ in 1..16 {
            kept.push(agent.reconnect());
            assert_eq!(agent.open(&Message::Confirm(1)).receive(), Message::Confirmed(1));
        }
        kept.push(agent.reconnect());
        // Over QUIC, a close that overtakes the end of the handshake has no reason.
        assert!(matches!(agent.ending(), Ending::Closed(_) | Ending::Failed(_)));
        session.flush();

        session.send_bytes(&[&[0, 32][..], &(MAX_FRAME as u32 + 1).to_be_bytes()].concat());
        coordinator.wait_for_node("edge-1", "be cut off", |node| !node.online);
        coordinator.run(&["events"]).says("past the limit");
    }
}

/// A busy machine only makes this take longer, so the bound cannot fail by chance.
#[test]
fn a_node_that_floods_is_read_at_its_allowance_and_loses_nothing() {
    let coordinator = coordinator("");
    let facts = |index| Message::Facts(Facts { kernel: format!("kernel-{index}"), ..Facts::default() });
    // Each costs 1,150, where the burst is 1,000 and a second gives 50.
    let floods: [(&str, Vec<u8>); 3] = [
        ("frames", Message::Sample(Sample::default()).encode().unwrap().repeat(1150)),
        ("writes", (0..58).flat_map(|index| facts(index).encode().unwrap()).collect()),
        ("bytes", Message::Chunk(vec![0; 1840 << 10]).encode().unwrap().repeat(10)),
    ];
    std::thread::scope(|scope| {
        for (name, flood) in &floods {
            scope.spawn(|| {
                let (_agent, mut session, _) = ScriptedAgent::enrol(&coordinator, name, Transport::Tcp);
                let began = Instant::now();
                session.send_bytes(flood);
                session.flush();
                assert!(began.elapsed() >= Duration::from_millis(2900), "{}", *name);
            });
        }
        Agent::join(&coordinator, "edge", "bystander");
    });
    assert!(coordinator.show("writes").to_string().contains("kernel-57"));
}

#[test]
fn a_node_that_asks_for_transfers_without_end_is_served_at_its_allowance() {
    let coordinator = coordinator(&file("edge-1", "hello"));
    let (agent, _session, _) = ScriptedAgent::enrol(&coordinator, "edge-1", Transport::Tcp);
    let (blob, began) = (Hash::of(b"hello"), Instant::now());
    // They cost 2,600, where the burst is 2,000 and a second gives 200.
    for _ in 0..130 {
        agent.assert_refused(&Message::FetchDelta((blob, blob, 0)), "does not have the running binary");
    }
    assert!(began.elapsed() >= Duration::from_millis(2900));
}

#[test]
fn a_node_that_causes_events_pays_for_each() {
    let coordinator = coordinator("");
    let (_agent, mut session, _) = ScriptedAgent::enrol(&coordinator, "edge-1", Transport::Quic);
    let began = Instant::now();
    for state in [CheckState::Failing, CheckState::Passing].repeat(5) {
        let check = |index| CheckStatus { name: format!("check-{index}").parse().unwrap(), state, message: None };
        session.send(&Message::Status(Status { checks: (0..500).map(check).collect(), ..Status::default() }));
    }
    session.flush();
    assert!(began.elapsed() >= Duration::from_secs(3));
    assert_eq!(coordinator.run(&["events", "--limit", "1000"]).ok().matches("check check-").count(), 10 * 20);
}

#[test]
fn nodes_that_do_not_read_hold_two_transfers_each_and_no_turn() {
    // More than a stream's window, so a transfer that is not read stays open.
    let content = vec![7; 4 << 20];
    let (fetch, sending) = (Message::Fetch((Hash::of(&content), 0)), Message::Sending(content.len() as u64));
    let coordinator = start();
    coordinator.write("large", &content);
    coordinator.apply(&format!("{FLEET}[[files]]\npath = '/large'\nsource = 'large'\n"));
    let enrol = |index: usize| ScriptedAgent::enrol(&coordinator, &format!("deaf-{index}"), BOTH[index % 2]);
    let nodes = Vec::from_iter((0..10).map(enrol));
    // There are 16 turns.
    let mut running = Vec::from_iter(nodes.iter().cycle().take(20).map(|(agent, ..)| agent.open(&fetch)));
    running.iter_mut().for_each(|transfer| assert_eq!(transfer.receive(), sending));

    let reader = Agent::join(&coordinator, "edge", "reader");
    assert!(std::fs::read(reader.path("/large")).unwrap() == content);

    // None of them had to be given up for that.
    std::thread::scope(|scope| {
        let agent = &nodes[0].0;
        let third = scope.spawn(|| agent.open(&fetch).receive());
        holds_for(A_WHILE, "a third transfer waits", || !third.is_finished());
        for _ in 0..16 {
            assert!(matches!(running[0].receive(), Message::Chunk(_)));
        }
        running.remove(0);
        assert_eq!(third.join().unwrap(), sending);
    });
}
