//! A fleet too large for a process each.

use muster_tests::{Coordinator, Depth, SimulatedFleet};

fn fleet(motd: &str) -> String {
    format!("name = 'test'\n[pools.edge]\n[[files]]\npath = '/etc/motd'\ncontent = '{motd}'")
}

#[test]
fn a_crowd_joins_at_once_takes_a_file_in_waves_and_is_back_after_a_crash() {
    const NODES: usize = 60;
    let mut coordinator = Coordinator::start();
    coordinator.apply(&fleet("first"));
    let mut crowd = SimulatedFleet::join(&coordinator, "edge", NODES, Depth::Whole);
    coordinator.wait_until_converged(NODES);

    coordinator.apply(&fleet("second"));
    assert_eq!(crowd.count_having("/etc/motd", "second"), NODES);
    assert!(crowd.has_taken(2) && !crowd.has_taken(3));

    coordinator.kill();
    coordinator.restart();
    crowd.restart(Depth::Links);
    coordinator.wait_until_converged(NODES);
    coordinator.apply(&fleet("third"));
    assert!(crowd.has_taken(3));
}
