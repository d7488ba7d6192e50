use muster_tests::{Agent, wait_for};

use crate::clock::{Clock, DAY, YEAR};
use crate::{coordinator, count_events, deliver, identity};

/// In how many days from the real today the stored certificate expires.
pub fn days_left(agent: &Agent) -> i64 {
    (identity(agent)["expires_at"].as_i64().unwrap() - muster_shared::clock::now() + DAY / 2).div_euclid(DAY)
}

#[test]
fn one_session_outlasts_several_certificates() {
    let clock = Clock::ahead_by(0);
    let mut coordinator = coordinator();
    coordinator.environment = clock.environment();
    coordinator.restart();
    let agent = Agent::join(&coordinator, "edge", "edge-1");
    let (key, mut shown) = (identity(&agent)["key"].clone(), coordinator.show("edge-1"));
    assert_eq!(days_left(&agent), 365);
    coordinator.run(&["node", "show", "edge-1"]).says("Certificate").says("valid until 2");

    for days in [200, 400, 1500] {
        clock.set(days * DAY);
        let before = shown["certificate_expires_at"].as_str().unwrap().to_owned();
        wait_for("a later expiry to be shown", || {
            shown = coordinator.show("edge-1");
            *shown["certificate_expires_at"].as_str().unwrap() > *before
        });
        assert_eq!(days_left(&agent), days + 365);
    }
    assert_eq!((identity(&agent)["key"].clone(), agent.log().matches("connected to").count()), (key, 1));
    assert_eq!(count_events(&coordinator, "offline"), 0);
}

#[test]
fn a_node_that_was_off_for_years_comes_back_unless_it_was_removed() {
    let clock = Clock::ahead_by(5 * YEAR);
    let mut coordinator = coordinator();
    let [mut kept, mut removed] = ["kept", "removed"].map(|name| Agent::join(&coordinator, "edge", name));
    let id = coordinator.node("kept").unwrap().id;
    kept.stop();
    removed.stop();
    coordinator.run(&["node", "remove", "removed"]).ok();

    coordinator.environment = clock.environment();
    coordinator.restart();
    for agent in [&mut kept, &mut removed] {
        agent.environment = clock.environment();
        agent.forget_token();
        agent.restart();
    }
    wait_for("the removed node to let go", || removed.read("/etc/motd").is_none());
    let nodes = coordinator.wait_until_converged(1);
    assert_eq!((&nodes[0].id, &nodes[0].json["warnings"]), (&id, &serde_json::json!([])));
    assert!(kept.log().contains("does not accept this node's certificate") && days_left(&kept) > 6 * 364);
    deliver(&coordinator, "years later", &[&kept]);
}
