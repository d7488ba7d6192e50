//! A coordinator whose disk is full.

use std::fs;

use muster_shared::blob::Blob;
use muster_tests::{Agent, Build, Candidate, Coordinator, Disk, Relay, wait_for};

use crate::{FLEET, NO_SPACE, with_motd};

/// The disk comes last, so that it is unmounted before its directory is removed.
fn on_own_disk() -> (Coordinator, Disk) {
    let mut coordinator = Coordinator::start();
    coordinator.stop();
    let disk = Disk::at(&coordinator.state_dir());
    coordinator.restart();
    (coordinator, disk)
}

#[test]
fn an_upload_that_does_not_fit_names_the_cause_and_leaves_nothing_behind() {
    let (coordinator, disk) = on_own_disk();
    coordinator.write("large", vec![7; 4 << 20]);
    let fleet = format!("{FLEET}[[files]]\npath = '/large'\nsource = 'large'");
    disk.leave(1 << 20);
    coordinator.try_apply(&fleet, &[]).fails(1).says("cannot store the file").says(NO_SPACE);
    assert_eq!(fs::read_dir(coordinator.state_dir().join("blobs/drafts")).unwrap().count(), 0);
    coordinator.apply(FLEET);
    disk.make_room();
    coordinator.apply(&fleet);
}

#[test]
fn it_answers_and_even_starts_on_a_full_disk_loses_nothing_and_goes_on_when_there_is_room() {
    let (mut coordinator, disk) = on_own_disk();
    coordinator.apply(&with_motd("before"));
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    let tokens = |coordinator: &Coordinator| coordinator.run(&["join-token", "list"]).ok();
    let mut acknowledged = Vec::new();

    for (round, restarts) in [false, true].into_iter().enumerate() {
        disk.fill();
        // The store has some free pages of its own.
        let refused = (0..2000).find_map(|number| {
            let name = format!("token-{round}-{number}-{}", "x".repeat(40));
            let ran = coordinator.run(&["join-token", "create", "--pool", "edge", "--name", &name]);
            acknowledged.extend(ran.succeeded().then_some(name));
            (!ran.succeeded()).then_some(ran)
        });
        refused.expect("the store never filled up").fails(1).says("state.redb").says(NO_SPACE);
        if restarts {
            coordinator.kill();
            coordinator.restart();
        }
        assert_eq!(coordinator.nodes().len(), 1);
        assert!(agent.read("/etc/motd").is_some());

        disk.make_room();
        let content = format!("round {round}");
        wait_for("an apply to be taken", || {
            coordinator.try_apply(&with_motd(&content), &["--wait", "none"]).succeeded()
        });
        wait_for("the node to have it", || agent.read("/etc/motd").unwrap() == content);
    }
    coordinator.kill();
    coordinator.restart();
    let listed = tokens(&coordinator);
    assert!(acknowledged.iter().all(|name| listed.contains(name)), "{listed}");
    coordinator.wait_until_converged(1);
}

#[test]
fn a_delta_that_does_not_fit_is_made_once_and_sent_from_memory() {
    let (relay, coordinator) = Relay::with_coordinator(&Build::current());
    coordinator.apply(FLEET);
    let _agents = ["edge-1", "edge-2"].map(|name| Agent::join(&coordinator, "edge", name));
    let candidate = Candidate::good("next");
    let wanted = candidate.add_to(&coordinator, "120s");
    let [target, base] = [candidate.path(), coordinator.build().agent()]
        .map(|path| Blob::of_reader(fs::File::open(path).unwrap()).unwrap());
    // This delta is too small to fill a disk that still takes a revision. Only the first attempt to store it fails.
    let delta = coordinator.state_dir().join(format!("blobs/{}.from-{}", target.hash, base.hash));
    std::os::unix::fs::symlink("/dev/full", delta.with_added_extension("new")).unwrap();

    coordinator.apply(&format!("{FLEET}{wanted}"));
    assert!(coordinator.nodes().iter().all(|node| node.commit == "next"));
    assert!(coordinator.log().contains(NO_SPACE));
    assert!(!delta.exists(), "it was made again");
    assert!(relay.delivered() < target.size / 10, "{} bytes were sent", relay.delivered());
}
