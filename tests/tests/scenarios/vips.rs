//! VIPs and planned work as the command line shows them. Real failovers are the lab's.

use muster_tests::{Agent, Coordinator};

#[test]
fn a_drain_is_shown_survives_a_restart_and_a_confined_node_is_never_rebooted() {
    let mut coordinator = Coordinator::start();
    coordinator.apply("name = 'test'\n[pools.edge]");
    let _agent = Agent::join(&coordinator, "edge", "edge-1");

    assert_eq!(coordinator.run(&["node", "drain", "edge-1", "--json"]).json()["drained_for"], "operator");
    coordinator.kill();
    coordinator.restart();
    coordinator.wait_until_converged(1);
    assert_eq!(coordinator.show("edge-1")["drained"], true);
    coordinator.run(&["status"]).says("edge-1  drained");
    coordinator.run(&["node", "undrain", "edge-1"]).says("edge-1 is not drained");
    assert_eq!(coordinator.show("edge-1")["drained"], false);

    coordinator.run(&["node", "reboot", "--pool", "edge"]).fails(1).says("its agent is confined");
    coordinator.run(&["node", "reboot", "--pool", "egde"]).fails(1).says("no node is in pool egde");
    coordinator.run(&["node", "reboot"]).fails(2);
    coordinator.run(&["node", "replace", "edge-1"]).fails(1).says("its pool has no provider");
    coordinator.run(&["node", "drain", "nobody"]).fails(1).says("there is no node");
}

#[test]
fn a_vip_is_planned_listed_and_offered_to_templates_before_it_has_a_peer() {
    let coordinator = Coordinator::start();
    coordinator.write("upstream.j2", "{{ vips.front.address }}:{{ vips.front.services.web.port }}");
    let fleet = "name = 'test'\n[pools.lb]\n[pools.web]\n[[files]]\npath = '/upstream'\ntemplate = 'upstream.j2'
        [vips.front]\npool = 'lb'\naddress = '10.77.0.100/24'
        [vips.front.services.web]\nport = 80\nbackends = { pools = ['web'], port = 8080 }";
    let plan = coordinator.apply(fleet);
    assert!(plan.contains("10.77.0.100/24 in pool lb, with web on port 80"), "{plan}");
    let agent = Agent::join(&coordinator, "web", "web-1");
    assert_eq!(agent.read("/upstream").unwrap(), "10.77.0.100:80");

    let vips = coordinator.run(&["vips", "--json"]).json();
    assert_eq!((&vips[0]["name"], &vips[0]["problem"]), (&"front".into(), &"it has no peer".into()));
    coordinator.run(&["vips", "back"]).fails(1).says("there is no VIP");
}
