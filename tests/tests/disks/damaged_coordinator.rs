//! A coordinator whose state is damaged, or from a newer build.

use std::fs;
use std::path::Path;

use muster_tests::{Agent, Coordinator, wait_for};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use crate::damage::{Damage, file_with};
use crate::{FLEET, with_motd};

const RECORDS: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("records");

fn put(store: &Path, table: TableDefinition<'_, &str, &[u8]>, key: &str, value: &str) {
    let database = Database::open(store).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(table).unwrap().insert(key, value.as_bytes()).unwrap();
    transaction.commit().unwrap();
}

#[test]
fn it_refuses_to_start_names_the_file_and_the_next_step_and_changes_nothing() {
    type Case = (&'static str, fn(&Path), &'static [&'static str]);
    const DAMAGED_STORE: &[&str] = &["state.redb", "damaged", "restore a backup"];
    const DAMAGED_KEY: &[&str] = &["state.key", "restore the key from a backup"];
    let cases: [Case; 13] = [
        ("state.redb", |path| drop(Damage::Garbage.inflict(path)), DAMAGED_STORE),
        ("state.redb", |path| drop(Damage::Emptied.inflict(path)), DAMAGED_STORE),
        ("state.redb", |path| fs::write(path, &fs::read(path).unwrap()[..10_000]).unwrap(), DAMAGED_STORE),
        // The JSON stays valid, so only a checksum can tell.
        ("state.redb", |path| drop(Damage::Flipped("/etc/motd").inflict(path)), DAMAGED_STORE),
        // In the last commit, which redb would drop after a crash.
        ("state.redb", |path| drop(Damage::Flipped("the-last").inflict(path)), DAMAGED_STORE),
        ("state.redb", |path| put(path, TableDefinition::new("later"), "a", "b"), &["state.redb", "newer Muster"]),
        (
            "state.redb",
            |path| put(path, RECORDS, "control", r#"{"format":9}"#),
            &["\"control\"", "format 9, from a newer Muster", "run the Muster that wrote it"],
        ),
        (
            "state.redb",
            |path| put(path, RECORDS, "events/1", "{"),
            &["\"events/1\"", "state.redb", "damaged", "restore a backup"],
        ),
        ("state.key", |path| drop(Damage::Garbage.inflict(path)), DAMAGED_KEY),
        ("state.key", |path| drop(Damage::Truncated.inflict(path)), DAMAGED_KEY),
        ("state.key", |path| drop(Damage::Newer.inflict(path)), &["state.key", "format 9, from a newer Muster"]),
        (
            "state.key",
            |path| fs::write(path, format!(r#"{{"format":1,"key":"{}="}}"#, "A".repeat(43))).unwrap(),
            DAMAGED_KEY,
        ),
        ("state.key", |path| fs::remove_file(path).unwrap(), &["state.key", "put it back"]),
    ];

    let mut coordinator = Coordinator::start();
    coordinator.apply(&with_motd("hello"));
    let state = coordinator.state_dir();
    let files = || ["state.redb", "state.key"].map(|name| fs::read(state.join(name)).ok());
    for (round, end) in [Coordinator::kill, |coordinator: &mut Coordinator| _ = coordinator.stop()].iter().enumerate() {
        coordinator.join_token("edge", &["--name", "the-last"]);
        end(&mut coordinator);
        for (number, (name, damage, words)) in cases.iter().enumerate() {
            let (path, whole) = (state.join(name), fs::read(state.join(name)).unwrap());
            damage(&path);
            let damaged = files();
            let ran = coordinator.run(&["serve", "--listen", "127.0.0.1:0"]);
            words.iter().for_each(|word| _ = ran.fails(1).says(word));
            assert!(!ran.stderr.contains("panicked"), "{ran}");
            assert!(files() == damaged, "case {number} has changed the state");
            fs::write(path, whole).unwrap();
        }
        coordinator.restart();
        assert_eq!(coordinator.run(&["join-token", "list", "--json"]).json().as_array().unwrap().len(), round + 1);
    }
}

#[test]
fn records_of_a_kind_that_it_does_not_know_are_kept() {
    let mut coordinator = Coordinator::start();
    coordinator.stop();
    let store = coordinator.state_dir().join("state.redb");
    put(&store, RECORDS, "later/1", "anything");
    coordinator.restart();
    coordinator.apply(FLEET);
    coordinator.stop();
    let database = Database::open(store).unwrap();
    let table = database.begin_read().unwrap().open_table(RECORDS).unwrap();
    assert_eq!(table.get("later/1").unwrap().unwrap().value(), b"anything");
}

#[test]
fn a_damaged_blob_reaches_no_node_and_the_next_apply_mends_it() {
    let coordinator = Coordinator::start();
    let contents = ["small".to_owned(), "large".repeat(50_000)];
    let mut fleet = FLEET.to_owned();
    for content in &contents {
        coordinator.write(&content[..5], content);
        fleet += &format!("[[files]]\npath = '/{0}'\nsource = '{0}'\n", &content[..5]);
    }
    coordinator.apply(&fleet);
    for text in ["small", "large"] {
        Damage::Flipped(text).inflict(&file_with(&coordinator.state_dir().join("blobs"), text));
    }
    let agent = Agent::start(coordinator.build(), &coordinator.join_token("edge", &[]));
    wait_for("both files to say why", || agent.run(&["status"]).stdout.matches("uploads it again").count() == 2);
    assert_eq!((agent.read("/small"), agent.read("/large")), (None, None));

    coordinator.try_apply(&fleet, &["--wait", "none"]).ok();
    coordinator.wait_until_converged(1);
    assert!([agent.read("/small").unwrap(), agent.read("/large").unwrap()] == contents);
}
