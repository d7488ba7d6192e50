//! A plan that was saved before the coordinator was upgraded or lost.

use muster_tests::Coordinator;
use serde_json::Value;

use crate::{motd, restore};

#[test]
fn one_of_the_first_release_is_read_and_reaches_the_coordinator() {
    let coordinator = Coordinator::start();
    coordinator.apply(&motd("one"));
    let samples = include_str!("../../../coordinator/src/engine/tests/stored/plan.json");
    let mut sample = serde_json::from_str::<Value>(samples).unwrap()["plan"].take();
    (sample["base_revision"], sample["proposal"]["rollback"]) = (1.into(), 1.into());
    coordinator.write("first.plan", sample.to_string());
    coordinator.run(&["apply", "--plan", "first.plan", "--yes"]).fails(1).says("stale");
}

#[test]
fn it_is_stale_on_another_revision_of_the_same_number() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(&motd("one"));

    // After the restore, revision 2 is another than the one that this plan was made on.
    coordinator.run(&["backup", "old.backup"]).ok();
    coordinator.apply(&motd("two"));
    coordinator.write("fleet.toml", motd("one"));
    coordinator.run(&["plan", "--out", "back.plan"]).ok();
    restore(&mut coordinator, "old.backup");
    coordinator.apply(&motd("another two"));
    coordinator.run(&["apply", "--plan", "back.plan", "--yes"]).fails(1).says("stale");
}
