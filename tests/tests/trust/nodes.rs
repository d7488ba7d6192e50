//! A node is trusted only about itself, and only while it is a member.

use muster_shared::blob::Hash;
use muster_shared::exports::Record;
use muster_shared::report::{Facts, Status};
use muster_shared::task::TaskResult;
use muster_shared::wire::{self, Greeting, Join, Message, Place};
use muster_tests::{Agent, ScriptedAgent, wait_for};

use crate::*;

#[test]
fn a_node_gets_its_own_state_blobs_and_secrets_and_not_those_of_another() {
    for over in BOTH {
        let coordinator = start();
        coordinator.set_secret("db", "their-secret");
        coordinator.write("db.j2", "{{ secret('db') }}");
        let secret = "[[files]]\nnodes = ['edge-2']\npath = '/etc/db'\ntemplate = 'db.j2'\n";
        coordinator.apply(&format!("{FLEET}{}{}{secret}", file("edge-1", "mine"), file("edge-2", "theirs")));
        let (second, _its_session, of_second) = ScriptedAgent::enrol(&coordinator, "edge-2", over);
        let (mut first, _session, desired) = ScriptedAgent::enrol(&coordinator, "edge-1", over);
        let mine = Hash::of(b"mine");

        let holds = |desired, text| String::from_utf8_lossy(&wire::frames(desired).unwrap()).contains(text);
        for text in ["their-secret", "theirs", "/etc/db"] {
            assert!(holds(&of_second, text) && !holds(&desired, text), "{text}");
        }
        for (agent, content) in [(&first, "mine"), (&second, "theirs"), (&second, "their-secret")] {
            let mut transfer = agent.open(&Message::Fetch((Hash::of(content.as_bytes()), 0)));
            assert_eq!(transfer.receive(), Message::Sending(content.len() as u64));
            assert_eq!(transfer.receive(), Message::Chunk(content.into()));
        }
        for theirs in [Hash::of(b"theirs"), Hash::of(b"their-secret")] {
            for request in
                [Message::Fetch((theirs, 0)), Message::FetchPacked((theirs, 0)), Message::FetchDelta((theirs, mine, 0))]
            {
                first.assert_refused(&request, "not part of this node's desired state");
            }
            first.assert_refused(&Message::FetchDelta((mine, theirs, 0)), "does not have the running binary");
        }
        first.reconnect();
        first.assert_refused(&Message::Fetch((mine, 0)), "not part of this node's desired state");
    }
}

#[test]
fn a_node_cannot_greet_report_export_or_answer_as_another() {
    let coordinator = coordinator("");
    let (_victim, mut own_session, _) = ScriptedAgent::enrol(&coordinator, "edge-1", Transport::Quic);
    let victim = coordinator.node("edge-1").unwrap();
    let mut liar = ScriptedAgent::connect(&coordinator.join_token("edge", &["--name", "edge-2"]));
    liar.reconnect_with(&liar.join());
    let place =
        Place { node: victim.id.parse().unwrap(), name: "edge-1".parse().unwrap(), pool: "edge".parse().unwrap() };
    let mut session =
        liar.open(&Message::Greeting(Greeting { known_as: Some(place), ..ScriptedAgent::greeting(&coordinator) }));
    assert!(matches!(session.receive(), Message::Welcome(welcome) if welcome.name.as_str() == "edge-2"));
    session.send(&Message::Facts(Facts { hostname: "edge-1".into(), os: "forged".into(), ..Facts::default() }));
    session.send(&Message::Status(Status { failure: Some("forged".into()), ..Status::default() }));
    session.send(&Message::Exports(vec![Record { kind: "key".into(), name: "edge-1".into(), value: "forged".into() }]));
    session.flush();
    assert!(coordinator.show("edge-2").to_string().contains("forged"));
    assert!(!coordinator.show("edge-1").to_string().contains("forged"));
    assert_eq!(coordinator.run(&["exports", "list", "--json"]).json()[0]["node"], "edge-2");

    std::thread::scope(|scope| {
        let command = scope.spawn(|| coordinator.run(&["exec", "--node", "edge-1", "true"]));
        let number = loop {
            if let Message::Task((number, _)) = own_session.receive() {
                break number;
            }
        };
        let answer = |text: &str| TaskResult { exit_code: Some(0), stdout: text.into(), ..TaskResult::default() };
        session.send(&Message::TaskDone((number, answer("forged"))));
        session.flush();
        own_session.send(&Message::TaskDone((number, answer("genuine"))));
        assert_eq!(command.join().unwrap().ok(), "edge-1: exit status 0\n  genuine");
    });
}

#[test]
fn the_certificate_of_a_removed_node_is_good_for_nothing() {
    for over in BOTH {
        let coordinator = coordinator(&file("edge-1", "hello"));
        let (mut agent, _session, _) = ScriptedAgent::enrol(&coordinator, "edge-1", over);
        coordinator.run(&["node", "remove", "edge-1"]).ok();
        // It does not read its dismissal.
        agent.ending();

        agent.reconnect();
        let renewal = Message::Join(Join { secret: None, ..agent.application() });
        for request in [Message::Greeting(ScriptedAgent::greeting(&coordinator)), renewal] {
            assert!(matches!(agent.open(&request).receive(), Message::Dismissed(_)));
        }
        agent.assert_refused(&Message::Fetch((Hash::of(b"hello"), 0)), "not part of");
        agent.assert_refused(&Message::Confirm(1), "does not know this node");
        assert!(coordinator.nodes().is_empty());
    }
}

#[test]
fn a_secret_in_the_name_of_an_export_is_masked_in_the_files_collected_from_it_too() {
    let coordinator = start();
    coordinator.set_secret("db", "hunter2!hunter2");
    coordinator.apply(FLEET);
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    agent.run(&["export", "set", "dsn", "db:hunter2!hunter2", "value"]).ok();
    wait_for("the export", || coordinator.run(&["exports", "list"]).ok().contains("db:(secret)"));

    let applied = coordinator.apply(&format!("{FLEET}[[collect]]\nfrom = {{ kinds = ['dsn'] }}\ndirectory = '/dsn'\n"));
    assert_eq!(agent.read("/dsn/edge-1_dsn_db%3Ahunter2%21hunter2").unwrap(), "value");
    let shown = coordinator.show("edge-1").to_string();
    assert!(shown.contains("edge-1_dsn_db%3A(secret)"), "{shown}");
    for text in [applied, shown, coordinator.run(&["events"]).ok(), coordinator.log()] {
        assert!(!text.contains("hunter2"), "{text}");
    }
}
