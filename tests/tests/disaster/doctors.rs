//! `muster doctor` and `muster-agent doctor`.

use std::fs::{self, Permissions};
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;

use muster_shared::blob::Hash;
use muster_shared::checkup::{Checkup, Verdict};
use muster_tests::cloud::Cloud;
use muster_tests::{Agent, Build, Coordinator, Ran, wait_for};

use crate::{clouds, lose, motd};

/// The findings of `doctor --json`, once its exit status has been checked against them.
struct Found(Checkup);

impl Found {
    #[track_caller]
    fn of(ran: Ran) -> Self {
        let checkup: Checkup = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran}"));
        ran.fails(checkup.has_fault().into());
        assert!(checkup.0.iter().all(|finding| finding.next.is_none() == (finding.verdict == Verdict::Ok)));
        Self(checkup)
    }

    #[track_caller]
    fn has(&self, verdict: Verdict, subject: &str, words: &str) -> &Self {
        let is_there = self.0.0.iter().any(|finding| {
            let text = format!("{} {:?}", finding.message, finding.next);
            finding.verdict == verdict && finding.subject.contains(subject) && text.contains(words)
        });
        assert!(is_there, "no {verdict:?} of {subject} with {words:?} in:\n{}", self.0);
        self
    }

    #[track_caller]
    fn has_no_fault(&self) -> &Self {
        assert!(!self.0.has_fault(), "{}", self.0);
        self
    }
}

const DOCTOR: &[&str] = &["doctor", "--json"];

#[test]
fn a_sound_fleet_has_no_fault_and_its_session_is_not_disturbed() {
    let coordinator = Coordinator::start();
    coordinator.apply(&motd("hello"));
    let mut agent = Agent::join(&coordinator, "edge", "edge-1");
    let session = || (coordinator.show("edge-1")["remote"].clone(), coordinator.run(&["events", "--json"]).json());
    let before = session();
    Found::of(coordinator.run(DOCTOR))
        .has_no_fault()
        .has(Verdict::Ok, "listening", "UDP")
        .has(Verdict::Ok, "listening", "TCP")
        .has(Verdict::Ok, "address 127.0.0.1", "this fleet's CA")
        .has(Verdict::Ok, "releases", std::env::consts::ARCH)
        .has(Verdict::Warning, "another host", "--advertise");
    Found::of(agent.run(DOCTOR))
        .has_no_fault()
        .has(Verdict::Ok, "over QUIC", "")
        .has(Verdict::Ok, "over TCP", "")
        .has(Verdict::Ok, "clock", "")
        .has(Verdict::Ok, "membership", "");
    agent.run(&["doctor"]).fails(0).says("No fault was found");
    assert_eq!(session(), before);

    agent.run(&["pause"]).ok();
    agent.stop();
    coordinator.wait_for_node("edge-1", "be offline", |node| !node.online);
    Found::of(coordinator.run(DOCTOR)).has(Verdict::Warning, "nodes", "offline: edge-1");
    coordinator.run(&["node", "remove", "edge-1"]).ok();
    agent.write("/var/lib/muster-agent/desired.json", "{");
    fs::set_permissions(agent.path("/var/lib/muster-agent"), Permissions::from_mode(0o755)).unwrap();
    let state = crate::files(&agent.root());
    Found::of(agent.run(DOCTOR))
        .has(Verdict::Fault, "agent", "not running")
        .has(Verdict::Fault, "state directory", "open to other users")
        .has(Verdict::Fault, "state files", "desired.json")
        .has(Verdict::Fault, "membership", "new token")
        .has(Verdict::Warning, "pause", "resume");
    assert_eq!(crate::files(&agent.root()), state);
    Found::of(Agent::new(coordinator.build()).run(DOCTOR)).has(Verdict::Fault, "state directory", "--join");
}

#[test]
fn the_state_directory_is_examined_whether_or_not_the_coordinator_runs() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(&motd("hello"));
    let other = Build::of_commit("other");
    let mut command = std::process::Command::new(other.coordinator());
    command.args(DOCTOR).arg("--state-dir").arg(coordinator.state_dir());
    Found::of(muster_tests::run(&mut command)).has(Verdict::Warning, "version", "other");

    let state = coordinator.state_dir();
    fs::write(state.join("blobs").join(Hash::of(b"hello").to_string()), "jello").unwrap();
    fs::set_permissions(state.join("state.key"), Permissions::from_mode(0o644)).unwrap();
    fs::set_permissions(state.join("admin.sock"), Permissions::from_mode(0o666)).unwrap();
    Found::of(coordinator.run(DOCTOR))
        .has(Verdict::Fault, "blobs", "damaged")
        .has(Verdict::Fault, "modes", "state.key")
        .has(Verdict::Fault, "socket", "any user");

    coordinator.stop();
    Found::of(coordinator.run(DOCTOR))
        .has(Verdict::Fault, "socket", "start `muster serve`")
        .has(Verdict::Ok, "store", "")
        .has(Verdict::Ok, "key", "")
        .has(Verdict::Fault, "blobs", "damaged");
    fs::remove_file(state.join("state.key")).unwrap();
    Found::of(coordinator.run(DOCTOR)).has(Verdict::Fault, "key", "muster restore");
    fs::remove_file(state.join("state.redb")).unwrap();
    Found::of(coordinator.run(DOCTOR)).has(Verdict::Fault, "store", "there is no");
    assert!(!state.join("state.redb").exists() && !state.join("state.key").exists());
}

#[test]
fn each_advertised_address_is_tried() {
    let stranger = Coordinator::start();
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let _held = TcpListener::bind(silent.local_addr().unwrap());
    let (dead, foreign) = (silent.local_addr().unwrap().to_string(), stranger.address());
    let coordinator = Coordinator::start_with(&Build::current(), "127.0.0.1", &[&dead, &foreign]);
    coordinator.apply(&motd("hello"));
    let agent = Agent::start(coordinator.build(), &coordinator.join_token("edge", &[]));
    wait_for("the agent to start", || agent.run(&["status", "--json"]).stdout.contains("\"running\": true"));
    let mut on_node = agent.command(DOCTOR);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            Found::of(muster_tests::run(&mut on_node))
                .has(Verdict::Warning, &format!("{dead} over QUIC"), "firewall")
                .has(Verdict::Warning, &format!("{foreign} over TCP"), "another CA")
                .has(Verdict::Fault, "coordinator", "no address");
        });
        Found::of(coordinator.run(DOCTOR)).has(Verdict::Fault, &dead, "no answer").has(
            Verdict::Fault,
            &foreign,
            "another fleet",
        );
    });
}

#[test]
fn a_coordinator_on_an_empty_directory_changes_nothing_and_both_sides_say_why() {
    let (cloud, mut coordinator) = clouds::site(Cloud::Cloudscale);
    let with_cloud = |coordinator: &Coordinator, text: &str| {
        clouds::fleet(&cloud, coordinator, 1) + &motd(text)[motd(text).find("[pools").unwrap()..]
    };
    coordinator.apply(&with_cloud(&coordinator, "hello"));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    Found::of(coordinator.run(DOCTOR)).has(Verdict::Ok, "provider c", "");
    cloud.set(|quirks| quirks.revoked.push(Cloud::Cloudscale.token().into()));
    wait_for("the refusal", || coordinator.run(&["status"]).ok().contains("cannot be asked"));
    Found::of(coordinator.run(DOCTOR)).has(Verdict::Fault, "provider c", "secret set");
    cloud.set(|quirks| quirks.revoked.clear());
    coordinator.run(&["backup", "saved"]).ok();

    lose(&mut coordinator);
    coordinator.restart();
    wait_for("the coordinator to notice", || coordinator.run(&["status"]).ok().contains("wrong state directory"));
    wait_for("the agent to notice", || agent.run(&["status"]).ok().contains("another CA"));
    coordinator.apply(&motd("wrong"));
    coordinator.set_secret("c", Cloud::Cloudscale.token());
    coordinator.try_apply(&with_cloud(&coordinator, "wrong"), &[]).fails(1).says("second fleet");
    Found::of(coordinator.run(DOCTOR)).has(Verdict::Fault, "fleet", "trust another CA");
    Found::of(agent.run(DOCTOR)).has(Verdict::Warning, "over QUIC", "empty one").has(Verdict::Fault, "session", "");
    assert_eq!((agent.read("/etc/motd").as_deref(), cloud.created(), cloud.servers().len()), (Some("hello"), 1, 1));

    crate::restore(&mut coordinator, "saved");
    coordinator.wait_until_converged(2);
}
