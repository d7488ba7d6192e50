//! The agent before a coordinator that is later than itself, or says what the real one never would.

use muster_shared::blob::CHUNK;
use muster_shared::desired::{Command, Resource};
use muster_shared::report::ResourceState;
use muster_shared::wire::{self, Dismissal, Message, Refusal};
use muster_tests::{Agent, Build, StandIn, wait_for};

fn joined(stand_in: &StandIn) -> Agent {
    let agent = Agent::start(&Build::current(), &stand_in.token.reveal());
    stand_in.wait_for("the first status", |heard| !heard.statuses.is_empty());
    agent
}

#[track_caller]
fn converge(stand_in: &StandIn, resources: Vec<Resource>) {
    stand_in.want(resources, None);
    stand_in.wait_for("a verdict", |heard| {
        heard.verdict().is_some_and(|status| status.resources.iter().all(|r| r.state != ResourceState::Pending))
    });
}

#[test]
fn a_late_state_is_refused_and_a_retry_is_always_answered() {
    let stand_in = StandIn::start();
    let agent = joined(&stand_in);
    let old = stand_in.want(vec![stand_in.file("/etc/motd", "old")], None);
    converge(&stand_in, vec![stand_in.file("/etc/motd", "new")]);

    let heard_before = stand_in.script().statuses.len();
    stand_in.send([wire::frames(&old).unwrap(), Message::Retry.encode().unwrap()].concat());
    stand_in.wait_for("the answer", |heard| heard.statuses.len() > heard_before && heard.verdict().is_some());
    assert_eq!(agent.read("/etc/motd").unwrap(), "new");
    assert!(agent.log().contains("older than the stored one"));
}

#[test]
fn a_frame_and_a_resource_from_a_later_build_spoil_nothing() {
    let stand_in = StandIn::start();
    let mut agent = joined(&stand_in);
    converge(&stand_in, vec![stand_in.file("/etc/kept", "as it was")]);

    stand_in.send([&[0xee, 0xee, 0, 0, 0, 3][..], b"new"].concat());
    let later = Resource::Unknown { key: "file:/etc/kept".into(), kind: "file-v2".into() };
    converge(&stand_in, vec![later, stand_in.file("/etc/motd", "hello")]);
    let status = stand_in.script().verdict().cloned().unwrap();
    assert_eq!(status.resources.iter().find(|r| r.key == "file:/etc/kept").unwrap().state, ResourceState::Unsupported);
    assert_eq!(
        (agent.read("/etc/kept").unwrap().as_str(), agent.read("/etc/motd").unwrap().as_str()),
        ("as it was", "hello")
    );

    agent.restart();
    stand_in.wait_for("a second session", |heard| {
        heard.greetings.len() == 2 && heard.farewells.contains(&"stopping".into())
    });
    assert_eq!(stand_in.script().greetings[1].holds, None, "a state that was not understood must be sent again");
}

#[test]
fn a_certificate_is_renewed_without_a_token_when_it_has_expired_and_when_the_coordinator_asks() {
    let stand_in = StandIn::start();
    stand_in.script().issue_expired = true;
    stand_in.script().renew = true;
    let _agent = joined(&stand_in);
    stand_in.wait_for("two renewals", |heard| heard.joins.len() == 3);
    let joins = stand_in.script().joins.clone();
    assert_eq!(joins.iter().map(|join| join.secret.is_some()).collect::<Vec<_>>(), [true, false, false]);
    assert!(joins.iter().all(|join| join.key == joins[0].key));
}

#[test]
fn a_transfer_cut_by_a_power_failure_goes_on_where_it_was_and_damage_is_caught() {
    let stand_in = StandIn::start();
    let mut agent = joined(&stand_in);
    let content = "0123456789".repeat(CHUNK);
    let file = stand_in.file("/srv/large", &content);
    let partial = agent.path(format!("/var/lib/muster-agent/blobs/{}.part", file.content().unwrap().hash));
    stand_in.script().stall_after = Some(4);
    stand_in.want(vec![file], None);
    wait_for("four chunks", || partial.metadata().is_ok_and(|file| file.len() == 4 * CHUNK as u64));

    agent.kill();
    std::fs::write(&partial, vec![0; 4 * CHUNK]).unwrap();
    agent.restart();
    wait_for("the whole file", || agent.read("/srv/large").is_some());
    assert!(agent.read("/srv/large").unwrap() == content);
    assert_eq!(
        stand_in.script().fetches.iter().map(|(_, offset)| *offset).collect::<Vec<_>>(),
        [0, 4 * CHUNK as u64, 0]
    );

    converge(&stand_in, Vec::new());
    wait_for("the blob to be collected", || partial.parent().unwrap().read_dir().unwrap().next().is_none());
}

#[test]
fn a_refusal_changes_nothing_and_a_dismissal_is_carried_out_across_a_crash() {
    let stand_in = StandIn::start();
    let mut agent = joined(&stand_in);
    converge(&stand_in, vec![stand_in.file("/etc/motd", "hello")]);
    let link = |agent: &Agent| agent.run(&["status", "--json"]).json()["link"].to_string();

    stand_in.script().turn_away = Some(Message::Refused(Refusal { reason: "who\x1b[2J?".into(), permanent: true }));
    agent.restart_with("");
    wait_for("the refusal", || link(&agent).contains("refused this node: who"));
    assert!(!agent.run(&["status"]).ok().contains('\x1b'));
    agent.write("/etc/motd", "changed by hand");
    wait_for("the file to be put back", || agent.read("/etc/motd").as_deref() == Some("hello"));

    // A pause holds the agent between storing the dismissal and acting on it.
    agent.run(&["pause"]).ok();
    stand_in.script().turn_away = Some(Message::Dismissed(Dismissal { keep_files: false }));
    wait_for("the dismissal", || link(&agent).contains("letting go"));
    agent.kill();
    stand_in.script().deaf = true;
    assert!(agent.read("/etc/motd").is_some());
    agent.run(&["resume"]).ok();
    agent.restart();
    wait_for("the agent to be idle", || link(&agent).contains("removed from its fleet; it needs a token"));
    assert_eq!((agent.read("/etc/motd"), agent.read("/var/lib/muster-agent/identity.json")), (None, None));
}

#[test]
fn a_node_of_a_large_fleet_is_slow_to_add_tcp_when_all_come_back_at_once() {
    let stand_in = StandIn::start();
    let agent = joined(&stand_in);
    converge(&stand_in, vec![]);
    stand_in.send(Message::Spread(100).encode().unwrap());
    converge(&stand_in, vec![stand_in.file("/etc/motd", "hello")]);
    stand_in.script().deaf = true;
    stand_in.hang_up();

    wait_for("it to try TCP in the end", || agent.log().contains("TCP port"));
    let log = agent.log();
    let first_failure = log.lines().find(|line| line.contains("no answer on UDP")).unwrap();
    assert!(!first_failure.contains("TCP"), "{log}");
}

#[test]
fn a_damaged_stored_state_is_reported_and_never_overwritten() {
    let stand_in = StandIn::start();
    let mut agent = joined(&stand_in);
    converge(&stand_in, vec![stand_in.file("/etc/motd", "hello")]);
    agent.stop();
    let stored = "/var/lib/muster-agent/desired.json";
    agent.write(stored, "{");
    agent.restart();
    stand_in.want(vec![stand_in.file("/etc/motd", "again")], None);
    stand_in.wait_for("the failure", |heard| {
        heard
            .verdict()
            .and_then(|status| status.failure.as_ref())
            .is_some_and(|why| why.contains("desired.json: it is damaged"))
    });
    assert_eq!((agent.read(stored).unwrap().as_str(), agent.read("/etc/motd").unwrap().as_str()), ("{", "hello"));

    std::fs::remove_file(agent.path(stored)).unwrap();
    wait_for("the agent to go on", || agent.read("/etc/motd").as_deref() == Some("again"));
}

#[test]
fn dead_addresses_and_other_fleets_coordinators_do_not_keep_an_agent_from_its_own() {
    let (stand_in, stranger) = (StandIn::start(), StandIn::start());
    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut token = stand_in.token.clone();
    token.addresses =
        vec![silent.local_addr().unwrap().to_string().parse().unwrap(), stranger.token.addresses[0].clone()];

    let mut agent = Agent::new(&Build::current());
    let refused = agent.run(&["install", "--join", &token.reveal(), "--timeout", "1s"]);
    refused.fails(1).says("not this fleet's coordinator").says("no answer");

    token.addresses.push(stand_in.token.addresses[0].as_str().replace("127.0.0.1", "localhost").parse().unwrap());
    agent.restart_with(&token.reveal());
    stand_in.wait_for("a session", |heard| !heard.statuses.is_empty());
    assert!(stranger.script().joins.is_empty());
}

#[test]
fn the_contents_of_a_state_that_is_taken_back_before_its_verdict_do_not_stay() {
    let stand_in = StandIn::start();
    stand_in.want(Vec::new(), None);
    let agent = Agent::start(&Build::current(), &stand_in.token.reveal());
    stand_in.wait_for("a verdict", |heard| heard.verdict().is_some());
    let Resource::File(mut file) = stand_in.file("/key", "a secret") else { panic!() };
    let copy = agent.path(format!("/var/lib/muster-agent/blobs/{}", file.content.hash));
    let arguments = ["-c", "touch began; while test -e began; do sleep 0.02; done"].map(String::from).into();
    file.validate = Some(Command { program: "sh".into(), arguments });
    stand_in.want(vec![Resource::File(file)], None);
    wait_for("the validator", || agent.path("/began").exists());
    assert!(copy.exists());
    stand_in.want(Vec::new(), None);
    wait_for("the next state", || !agent.read("/var/lib/muster-agent/desired.json").unwrap().contains("/key"));
    std::fs::remove_file(agent.path("/began")).unwrap();
    wait_for("the copy to go", || !copy.exists());
}
