//! `muster backup` and `muster restore`.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use muster_shared::blob::Hash;
use muster_shared::wire::{Greeting, Message, Place};
use muster_tests::{Agent, Coordinator, ScriptedAgent, run_with_input, wait_for};

use crate::{files, lose, motd, restore};

#[test]
fn a_fleet_reconnects_to_a_restored_coordinator_that_has_its_files_and_secrets() {
    let mut coordinator = Coordinator::start();
    let large = "0123456789".repeat(100_000);
    coordinator.write("large", &large);
    coordinator.write("secret.j2", "{{ secret('word') }}");
    coordinator.set_secret("word", "sesame");
    let more = "[[files]]\npath = '/large'\nsource = 'large'\n[[files]]\npath = '/secret'\ntemplate = 'secret.j2'";
    coordinator.apply(&(motd("hello") + more));
    let _first = Agent::join(&coordinator, "edge", "edge-1");

    let backup = coordinator.run(&["backup", "fleet.backup"]);
    backup.fails(0).says("fleet test at revision 1, with 1 node").says("holds the fleet's keys").says("--advertise");
    assert_eq!(fs::metadata(coordinator.fleet_dir().join("fleet.backup")).unwrap().mode() & 0o777, 0o600);
    coordinator.run(&["events"]).says("a backup is taken");
    coordinator.run(&["restore", "fleet.backup"]).fails(1).says("another coordinator is running");
    let piped = coordinator.command(&["backup", "-"]).output().unwrap();
    assert!(piped.status.success());

    lose(&mut coordinator);
    run_with_input(&mut coordinator.command(&["restore", "-"]), piped.stdout).fails(0).says("Restored fleet test");
    coordinator.restart();
    coordinator.wait_until_converged(1);
    coordinator.run(&["status"]).says("restored from a backup");
    let second = Agent::join(&coordinator, "edge", "edge-2");
    assert_eq!((second.read("/large"), second.read("/secret").as_deref()), (Some(large), Some("sesame")));
    coordinator.apply(&motd("again"));
    assert_eq!(second.read("/etc/motd").as_deref(), Some("again"));
    assert_eq!(coordinator.status()["problems"], serde_json::json!([]));
}

#[test]
fn nodes_that_are_ahead_of_a_backup_or_joined_since_wait_for_the_operator_however_often_it_is_restored() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(&motd("old"));
    let first = Agent::join(&coordinator, "edge", "edge-1");
    let spent = coordinator.join_token("edge", &["--name", "edge-2"]);
    coordinator.run(&["backup", "old.backup"]).ok();
    let second = Agent::start(coordinator.build(), &spent);
    let id = coordinator.wait_for_node("edge-2", "join", |node| node.converged).id;
    coordinator.apply(&motd("new"));

    for (has, next) in [("new", "newer"), ("newer", "old")] {
        restore(&mut coordinator, "old.backup");
        coordinator.wait_for_node("edge-1", "be ahead", |node| node.json["state"] == "ahead");
        let listed = coordinator.wait_for_node("edge-2", "be listed", |node| node.online);
        assert_eq!((&listed.id, listed.pool.as_str(), &listed.json["state"]), (&id, "edge", &"unapproved".into()));
        assert_eq!(coordinator.run(&["join-token", "list", "--json"]).json(), serde_json::json!([]));
        coordinator.run(&["node", "approve", "edge-2"]).ok();
        coordinator.wait_for_node("edge-2", "be ahead", |node| node.json["state"] == "ahead");
        coordinator.write("fleet.toml", motd(next));
        coordinator.run(&["plan", "--exit-code"]).fails(3).says("~ ahead  on edge-1").says("is replaced");
        assert_eq!([&first, &second].map(|agent| agent.read("/etc/motd").unwrap()), [has; 2]);

        coordinator.apply(&motd(next));
        assert_eq!([&first, &second].map(|agent| agent.read("/etc/motd").unwrap()), [next; 2]);
    }
}

#[test]
fn a_node_that_joined_since_is_taken_only_for_the_one_that_its_certificate_names() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(&motd("hello"));
    let mut away = Agent::join(&coordinator, "edge", "edge-1");
    away.stop();
    coordinator.run(&["backup", "old.backup"]).ok();
    let mut later = ScriptedAgent::connect(&coordinator.join_token("edge", &["--name", "edge-2"]));
    let certificate = later.join();
    let [other, own] = ["edge-1", "edge-2"].map(|name| {
        let node = coordinator.node(name).unwrap().id.parse().unwrap();
        let known_as = Some(Place { node, name: name.parse().unwrap(), pool: "edge".parse().unwrap() });
        Message::Greeting(Greeting { known_as, ..ScriptedAgent::greeting(&coordinator) })
    });
    restore(&mut coordinator, "old.backup");

    later.reconnect_with(&certificate);
    assert!(matches!(later.open(&other).receive(), Message::Refused(_)));
    later.reconnect();
    assert!(matches!(later.open(&own).receive(), Message::Welcome(welcome) if welcome.name.as_str() == "edge-2"));
}

#[test]
fn a_state_directory_from_a_snapshot_rolls_no_node_back() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(&motd("old"));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    coordinator.stop();
    let (store, snapshot) = (coordinator.state_dir().join("state.redb"), coordinator.fleet_dir().join("snapshot"));
    fs::copy(&store, &snapshot).unwrap();
    coordinator.restart();
    coordinator.wait_until_converged(1);
    coordinator.apply(&motd("new"));
    coordinator.stop();
    fs::copy(&snapshot, &store).unwrap();
    coordinator.restart();

    coordinator.wait_for_node("edge-1", "be ahead", |node| node.json["state"] == "ahead");
    coordinator.run(&["status"]).says("old copy of its state");
    assert_eq!(agent.read("/etc/motd").as_deref(), Some("new"));
    coordinator.apply(&motd("old"));
    assert_eq!(agent.read("/etc/motd").as_deref(), Some("old"));
}

#[test]
fn a_restore_refuses_a_bad_file_or_a_fleet_in_its_way_and_one_that_was_interrupted_can_be_repeated() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(&motd("hello"));
    coordinator.run(&["backup", "good"]).ok();
    coordinator.stop();
    let (state, good) = (coordinator.state_dir(), fs::read(coordinator.fleet_dir().join("good")).unwrap());
    let but_the_store = || {
        let mut all = files(&state);
        all.remove(&state.join("state.redb"));
        all
    };
    let before = but_the_store();
    coordinator.run(&["restore", "good"]).fails(1).says("holds fleet test already");
    assert_eq!(but_the_store(), before);

    fs::remove_dir_all(&state).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    // Sound as a file, with a record that only a later build can read.
    let mut later = good[..good.len() - 32].to_vec();
    let record = later.windows(8).position(|bytes| bytes == b"controlV").unwrap();
    later[record + 16 + br#"{"format":"#.len()] = b'9';
    later.extend(Hash::of(&later).0);
    for (bytes, cause) in [
        (good[..good.len() - 1].to_vec(), "cut short"),
        (flipped, "damaged"),
        ([b"muster-backup 2", &good[15..]].concat(), "format 2"),
        (later, "format 9"),
        (motd("hello").into_bytes(), "not a backup"),
    ] {
        coordinator.write("bad", bytes);
        coordinator.run(&["restore", "bad"]).fails(1).says(cause).says("nothing was changed");
        assert!(!state.exists());
    }

    // The service has started by itself, on nothing. Then the restore is stopped between its blobs and its key.
    coordinator.restart();
    coordinator.stop();
    fs::create_dir(state.join("state.key.new")).unwrap();
    coordinator.run(&["restore", "good"]).fails(1).says("unfinished");
    coordinator.run(&["serve", "--listen", "127.0.0.1:0"]).fails(1).says("run `muster restore` again");
    fs::remove_dir(state.join("state.key.new")).unwrap();
    coordinator.run(&["restore", "good"]).ok();
    // As if the power had failed just after its last write.
    fs::write(state.join("restore.unfinished"), "").unwrap();
    coordinator.run(&["restore", "good"]).ok();
    coordinator.restart();
    assert_eq!(coordinator.status()["fleet"], "test");
    assert_eq!(fs::metadata(state.join("state.key")).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_backup_that_fails_or_has_gaps_leaves_the_last_good_one_alone() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(&motd("hello"));
    coordinator.run(&["backup", "nightly"]).ok();
    let before = files(&coordinator.fleet_dir());

    let key = coordinator.state_dir().join("state.key");
    fs::rename(&key, key.with_extension("aside")).unwrap();
    coordinator.run(&["backup", "nightly"]).fails(1).says("state.key");
    fs::rename(key.with_extension("aside"), &key).unwrap();
    assert_eq!(files(&coordinator.fleet_dir()), before);

    fs::write(coordinator.state_dir().join("blobs").join(Hash::of(b"hello").to_string()), "jello").unwrap();
    coordinator.run(&["backup", "nightly"]).fails(1).says("is damaged").says("nightly.incomplete");
    assert!(before.iter().all(|(path, hash)| files(&coordinator.fleet_dir())[path] == *hash));
    restore(&mut coordinator, "nightly.incomplete");
    coordinator.apply(&motd("hello"));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    wait_for("the file", || agent.read("/etc/motd").as_deref() == Some("hello"));
}
