//! Blobs stay out of etcd, and are on two coordinators before anything relies on them.

use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;

use muster::bootstrap::Sha256;
use muster_shared::blob::Hash;
use muster_shared::wire::{Greeting, Message};
use muster_tests::{Build, Candidate, Coordinator, ScriptedAgent, run, wait_for};

use crate::conformance::noise;
use crate::{FLEET, converged, motd, steady};

fn copy_of(coordinator: &Coordinator, content: impl AsRef<[u8]>) -> PathBuf {
    coordinator.state_dir().join("blobs").join(Hash::of(content.as_ref()).to_string())
}

#[test]
fn a_revision_needs_two_copies_and_outlives_the_coordinators_that_had_them() {
    let mut cluster = steady(1);
    let text = "a line that is in no record\n".repeat(40_000);
    let fleet = format!("{FLEET}[[files]]\npath = '/etc/large'\nsource = 'large'\n");
    cluster[0].write("large", &text);
    cluster[0].try_apply(&fleet, &[]).fails(1).says("two coordinators hold").says("no other coordinator is up");
    let candidate = Candidate::good("candidate");
    run(cluster[0].command(&["release", "add"]).arg(candidate.path())).fails(1).says("two coordinators hold");
    cluster[0].run(&["status"]).says("only one coordinator is up").says("none yet");

    // One that cannot write does not count.
    let second = cluster.add(&Build::current());
    let drafts = cluster[second].state_dir().join("blobs/drafts");
    fs::remove_dir(&drafts).unwrap();
    cluster[0].try_apply(&fleet, &[]).fails(1).says("two coordinators hold");
    fs::create_dir(drafts).unwrap();
    cluster[0].apply(&fleet);
    assert!(fs::read_to_string(copy_of(&cluster[second], &text)).unwrap() == text);
    let in_etcd = cluster.etcd.ctl(&["get", "--prefix", ""]).ok();
    assert!(in_etcd.contains("/etc/large") && !in_etcd.contains("in no record") && in_etcd.len() < text.len() / 10);

    cluster[0].stop();
    assert_eq!(cluster.leader(second), second);
    let third = cluster.add(&Build::current());
    wait_for("the newcomer to fetch it", || copy_of(&cluster[third], &text).exists());
    cluster[second].stop();
    let agent = cluster.join_at(third, "edge", "edge-1");
    assert!(agent.read("/etc/large").unwrap() == text);
    // It needs no blob that is new.
    cluster[third].write("large", &text);
    cluster[third].apply(&fleet.replace("/etc/large", "/etc/moved"));
}

#[test]
fn a_follower_sends_its_own_copy_and_only_to_a_node_that_may_have_it() {
    let cluster = steady(2);
    let content = noise(1, 1 << 20);
    cluster[0].write("large", &content);
    cluster[0]
        .apply(&format!("{FLEET}[pools.other]\n[[files]]\npools = ['edge']\npath = '/etc/large'\nsource = 'large'\n"));
    fs::remove_file(copy_of(&cluster[0], &content)).unwrap();
    let agent = cluster.join_at(1, "edge", "edge-1");
    assert!(fs::read(agent.path("/etc/large")).unwrap() == content);

    let mut other = ScriptedAgent::connect(&cluster.token_for(1, "other", "other-1"));
    other.reconnect_with(&other.join());
    let binary = fs::read(Build::current().agent()).unwrap();
    let muster_shared::stamp::Stamp { commit, version, arch, .. } =
        muster_shared::stamp::Stamp::of_agent(&binary).unwrap();
    let mut session = other.open(&Message::Greeting(Greeting::new(commit, version, arch, Hash::of(&binary))));
    assert!(matches!(session.receive(), Message::Welcome(_)));
    session.send(&Message::Facts(Default::default()));
    session.desired();
    let answer = other.open(&Message::Fetch((Hash::of(&content), 0))).receive();
    assert!(matches!(&answer, Message::Refused(refusal) if refusal.reason.contains("not part of")), "{answer:?}");

    let get = |content: &[u8]| {
        let (mut stream, mut answer) = (std::net::TcpStream::connect(cluster[1].address()).unwrap(), Vec::new());
        stream.write_all(format!("GET /agent/{} HTTP/1.0\r\n\r\n", Sha256::of(content)).as_bytes()).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        answer
    };
    assert!(get(&binary).ends_with(&binary));
    assert!(get(&content).starts_with(b"HTTP/1.1 404"));
}

#[test]
fn old_blobs_and_etcds_history_are_let_go_and_an_idle_fleet_writes_nothing() {
    let mut cluster =
        muster_tests::Cluster::on(muster_tests::Etcd::start(1, &[]), &[crate::LONG_LEASE, "--etcd-history=1s"]);
    cluster = cluster.with(2, &Build::current());
    cluster[0].apply(&motd("first"));
    assert!(copy_of(&cluster[1], "first").exists());
    let _agent = cluster.join_at(1, "edge", "edge-1");
    let early = cluster.etcd.revision().to_string();
    for number in 0..22 {
        cluster[0].apply(&motd(&number.to_string()));
    }
    wait_for("both to remove it", || [0, 1].iter().all(|&number| !copy_of(&cluster[number], "first").exists()));
    assert!(copy_of(&cluster[1], "21").exists());
    converged(&cluster[0], 1);
    wait_for("a compaction", || cluster.etcd.ctl(&["get", "a", "--rev", &early]).stderr.contains("compacted"));

    // Each look at the list of coordinators is a transaction, but none that writes.
    wait_for("three seconds without a write", || {
        let before = cluster.etcd.revision();
        std::thread::sleep(std::time::Duration::from_secs(3));
        cluster.etcd.revision() == before
    });
}

#[test]
fn a_damaged_copy_is_mended_and_a_new_leader_fetches_what_it_lacks() {
    let mut cluster = steady(3);
    let content = noise(2, 1 << 20);
    cluster[0].write("large", &content);
    cluster[0].apply(&format!("{FLEET}[[files]]\npath = '/etc/large'\nsource = 'large'\n"));
    let copies = [1, 2].map(|number| copy_of(&cluster[number], &content));
    let is_whole = |path: &PathBuf| fs::read(path).is_ok_and(|copy| copy == content);
    wait_for("both followers to have it", || copies.iter().all(is_whole));

    fs::write(&copies[1], vec![0; content.len()]).unwrap();
    let first = cluster.join_at(2, "edge", "edge-1");
    assert!(is_whole(&first.path("/etc/large")));
    wait_for("the copy to be mended", || is_whole(&copies[1]));

    fs::remove_file(&copies[0]).unwrap();
    cluster[2].suspend();
    cluster[0].stop();
    wait_for("the election", || cluster[1].log().contains("this coordinator leads"));
    cluster[2].wake();
    wait_for("the leader to fetch it", || is_whole(&copies[0]));
    assert_eq!(cluster.leader(1), 1);
    let second = cluster.join_at(1, "edge", "edge-2");
    assert!(is_whole(&second.path("/etc/large")));
}
