//! A fault of the machine never marks a release as failed.

use std::fs;

use muster_shared::desired::Release;
use muster_tests::{Agent, Build, Candidate, Disk, StandIn, wait_for};

use crate::STATE;
use crate::damage::{Damage, file_with};
use crate::full_node::on_own_disk;

struct Scene {
    disk: Disk,
    agent: Agent,
    stand_in: StandIn,
}

impl Scene {
    fn new() -> Self {
        let stand_in = StandIn::start();
        let (agent, disk) = on_own_disk(&stand_in.token.reveal());
        stand_in.want(vec![stand_in.file("/etc/motd", "hello")], None);
        stand_in.wait_for("a verdict", |heard| heard.verdict().is_some());
        Self { disk, agent, stand_in }
    }

    fn roll_out(&self, candidate: &Candidate, trial_seconds: u64) -> Release {
        let release = self.stand_in.release(&candidate.commit, &candidate.path(), trial_seconds);
        self.stand_in.want(vec![self.stand_in.file("/etc/motd", "hello")], Some(release.clone()));
        release
    }

    /// Until it is kept, or else until an obstacle has these words.
    #[track_caller]
    fn wait_unbranded(&self, commit: &str, words: Option<&str>) {
        self.stand_in.wait_for(&format!("agent {commit} or {words:?}"), |heard| {
            let Some(upgrade) = &heard.upgrade else { return false };
            assert_eq!(upgrade.failed, None);
            let is_held_up = upgrade.obstacle.as_ref().zip(words).is_some_and(|(why, words)| why.contains(words));
            is_held_up || heard.settled_commit() == Some(commit)
        });
    }
}

#[test]
fn a_candidate_that_exits_beside_a_damaged_ledger_is_judged_only_once_that_is_mended() {
    let mut scene = Scene::new();
    scene.agent.stop();
    let entry = file_with(&scene.agent.path(format!("{STATE}/ledger")), "/etc/motd");
    let whole = fs::read(&entry).unwrap();
    Damage::Truncated.inflict(&entry);
    scene.agent.restart();
    // A good one exits too, unless it is confirmed before it has read the ledger.
    scene.roll_out(&Candidate::faulty("exits"), 600);
    scene.wait_unbranded("exits", Some("/ledger/"));

    fs::write(entry, whole).unwrap();
    scene.stand_in.wait_for("a verdict on it", |heard| heard.upgrade.iter().any(|upgrade| upgrade.failed.is_some()));
}

#[test]
fn a_disk_that_is_full_before_or_during_the_trial_only_delays_an_upgrade() {
    let mut scene = Scene::new();
    scene.disk.leave(1 << 20);
    let release = scene.roll_out(&Candidate::faulty("waits"), 600);
    scene.wait_unbranded("waits", Some("no space left"));
    scene.disk.make_room();
    scene.agent.wait_for_trial(&release);
    scene.disk.fill();
    scene.agent.write("/go", "");
    scene.wait_unbranded("waits", None);

    // The launcher could not record that it has kept it.
    scene.agent.kill();
    scene.stand_in.script().upgrade = None;
    scene.agent.restart_with("");
    scene.wait_unbranded("waits", None);
}

#[test]
fn an_outage_whose_verdict_was_never_stored_is_not_held_against_the_release_at_the_next_start() {
    let mut scene = Scene::new();
    let release = scene.roll_out(&Candidate::faulty("waits"), 5);
    scene.agent.wait_for_trial(&release);
    scene.stand_in.script().deaf = true;
    wait_for("the old agent", || {
        scene.agent.log().contains("giving up")
            && scene.agent.run(&["status", "--json"]).json()["commit"] == Build::current().commit()
    });
    scene.disk.fill();
    scene.agent.kill();
    scene.disk.make_room();
    scene.agent.write("/go", "");
    scene.stand_in.script().deaf = false;
    scene.agent.restart_with("");
    scene.wait_unbranded("waits", None);
}
