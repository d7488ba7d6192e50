//! A plan that was saved before the coordinator was lost.

use muster_tests::Coordinator;

use crate::{motd, restore};

#[test]
fn it_is_stale_on_another_revision_of_the_same_number() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(&motd("one"));

    // After the restore, revision 2 is another than the one that this plan was made on.
    coordinator.run(&["backup", "old.backup"]).ok();
    coordinator.apply(&motd("two"));
    coordinator.write("fleet.toml", motd("three"));
    coordinator.run(&["plan", "--out", "three.plan"]).ok();
    restore(&mut coordinator, "old.backup");
    coordinator.apply(&motd("another two"));
    coordinator.run(&["apply", "--plan", "three.plan", "--yes"]).fails(1).says("stale");
}
