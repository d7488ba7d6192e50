//! A peer without a certificate can only try to join, at a bounded rate and cost.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use muster_shared::blob::Hash;
use muster_shared::identity::NodeKey;
use muster_shared::report::Status;
use muster_shared::token::Secret;
use muster_shared::transport::{self, Connection, Ending, HANDSHAKE_TIMEOUT};
use muster_shared::wire::{Join, Message};
use muster_tests::{PATIENCE, ScriptedAgent, holds_for, wait_for};

use crate::*;

#[test]
fn without_a_certificate_a_peer_can_do_nothing_but_join() {
    let coordinator = coordinator(&file("edge-1", "hello"));
    let blob = Hash::of(b"hello");
    let requests = [
        Message::Greeting(ScriptedAgent::greeting(&coordinator)),
        Message::Fetch((blob, 0)),
        Message::FetchPacked((blob, 0)),
        Message::FetchDelta((blob, blob, 0)),
        Message::Confirm(1),
        Message::Status(Status::default()),
        Message::Unknown(60_000),
    ];
    for (over, name) in BOTH.into_iter().zip(["edge-1", "edge-2"]) {
        let mut agent = ScriptedAgent::connect_over(&coordinator.join_token("edge", &["--name", name]), over);
        for request in &requests {
            agent.reconnect();
            agent.assert_refused(request, "can only join");
            agent.join();
            agent.assert_refused(request, "can only join");
        }
        assert!(!coordinator.node(name).unwrap().online);

        agent.assert_refused(&requests[1], "can only join");
        assert!(agent.try_open(&requests[1]).is_err());
        assert_eq!(agent.ending(), Ending::Closed("no session was begun".into()));
    }
}

#[test]
fn a_join_needs_the_key_itself_on_this_very_connection_and_a_small_frame() {
    let coordinator = coordinator("");
    for over in BOTH {
        let mut agent = ScriptedAgent::connect_over(&coordinator.join_token("edge", &[]), over);
        let earlier = agent.application();
        agent.reconnect();
        let of_another = Join { key: NodeKey::generate().unwrap().public(), ..agent.application() };
        let large = Join { hostname: "x".repeat(5000), ..agent.application() };
        for join in [earlier, of_another, large] {
            assert!(agent.try_open(&Message::Join(join)).is_err());
        }
    }
    assert!(coordinator.nodes().is_empty());
}

#[test]
fn refused_joins_write_nothing_and_use_up_a_budget_that_members_and_good_tokens_do_not_need() {
    let coordinator = coordinator("");
    let member = ScriptedAgent::connect(&coordinator.join_token("edge", &[]));
    member.join();
    let mut stranger = ScriptedAgent::connect(&coordinator.join_token("edge", &[]));
    let stored = || std::fs::read(coordinator.state_dir().join("state.redb")).unwrap();
    let (before, logged) = (stored(), coordinator.log());
    let mut use_up_the_budget = || {
        wait_for("the budget to run out", || {
            stranger.reconnect();
            let guess = Message::Join(Join { secret: Some(Secret([0; 16])), ..stranger.application() });
            let answers = [(); 4].map(|()| stranger.open(&guess).receive());
            assert!(answers.iter().all(|answer| matches!(answer, Message::Refused(_))));
            matches!(&answers[3], Message::Refused(refusal) if refusal.reason.contains("too many") && !refusal.permanent)
        })
    };
    use_up_the_budget();
    assert!(stored() == before && coordinator.log() == logged);

    let mut member = member;
    member.reconnect();
    let renewal = Message::Join(Join { secret: None, ..member.application() });
    assert!(matches!(member.open(&renewal).receive(), Message::Joined(_)));
    use_up_the_budget();
    stranger.reconnect();
    stranger.join();
}

#[test]
fn handshakes_that_are_never_finished_soon_get_only_a_retry_and_keep_nobody_out() {
    let coordinator = coordinator("");
    let token = coordinator.join_token("edge", &[]);
    let (agent, tap) = (ScriptedAgent::connect(&token), UdpSocket::bind("127.0.0.1:0").unwrap());
    // First packets, as a client makes them. Their answers will go to nobody who can use them.
    let firsts = [(); 100].map(|()| {
        let (config, tap) = (transport::client(agent.token.ca, None).unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let _connecting = agent.finish(async {
            let endpoint = quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
            Some(endpoint.connect_with(config, tap.local_addr().unwrap(), transport::SERVER_NAME).unwrap())
        });
        let mut packet = vec![0; 2000];
        let length = tap.recv(&mut packet).unwrap();
        packet[..length].to_vec()
    });
    nix::sys::socket::setsockopt(&tap, nix::sys::socket::sockopt::RcvBuf, &(4 << 20)).unwrap();
    tap.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    for packet in &firsts {
        tap.send_to(packet, coordinator.address()).unwrap();
    }
    wait_for("a retry", || {
        let mut packet = [0; 2000];
        let mut answers = std::iter::from_fn(|| tap.recv(&mut packet).ok().map(|length| (packet[0], length)));
        answers.any(|(first, length)| first & 0xb0 == 0xb0 && length < 200)
    });
    ScriptedAgent::connect(&token).join();
}

#[test]
fn one_address_that_stalls_handshakes_uses_up_only_its_own_places_and_not_for_long() {
    let coordinator = coordinator("");
    let token = coordinator.join_token("edge", &[]);
    let (agent, target) = (ScriptedAgent::connect(&token), coordinator.address().parse::<SocketAddr>().unwrap());
    let from_elsewhere = || async {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 2], 0).into()).unwrap();
        socket.connect(target).await.unwrap()
    };
    let began = Instant::now();
    let stall = |_| {
        let mut stream = agent.finish(from_elsewhere()).into_std().unwrap();
        stream.write_all(&[0x16]).unwrap();
        stream
    };
    let stalled: Vec<TcpStream> = (0..300).map(stall).collect();

    ScriptedAgent::connect_over(&token, Transport::Tcp).join();
    std::thread::scope(|scope| {
        let tls = transport::client_tls(agent.token.ca, None).unwrap();
        let next =
            scope.spawn(|| agent.finish(async { Connection::dial_tcp(from_elsewhere().await, tls.into()).await }));
        let may_be_over = || began.elapsed() > HANDSHAKE_TIMEOUT / 2;
        holds_for(Duration::from_millis(500), "its next handshake waits", || !next.is_finished() || may_be_over());
    });
    for mut stream in stalled {
        stream.set_nonblocking(false).and_then(|()| stream.set_read_timeout(Some(PATIENCE))).unwrap();
        assert!(!stream.read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock));
    }
}

#[test]
fn many_machines_behind_one_address_join_at_once_over_tcp() {
    let coordinator = coordinator("");
    let token = coordinator.join_token("edge", &["--uses", "40"]);
    let agents = [(); 40].map(|()| ScriptedAgent::connect_over(&token, Transport::Tcp));
    std::thread::scope(|scope| agents.iter().for_each(|agent| drop(scope.spawn(|| agent.join()))));
    assert_eq!(coordinator.nodes().len(), 40);

    let limits = std::fs::read_to_string(format!("/proc/{}/limits", coordinator.pid())).unwrap();
    let files = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    let files: Vec<u64> = files.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    assert!(files[0] >= files[1].min(1 << 20), "{files:?}");
}
