//! TLS over TCP, where UDP does not get through.

use muster_tests::network::Network;
use muster_tests::{Candidate, wait_for};

use crate::*;

#[test]
fn where_udp_is_rejected_a_node_joins_renews_confirms_and_upgrades_over_tcp() {
    let network = Network::new(1);
    network.filter(&["meta l4proto udp reject"]);
    let coordinator = coordinator(&network);
    let mut agents = agents(&network, &coordinator, 1);
    wait_for_transports(&coordinator, &["tcp"]);
    coordinator.run(&["nodes"]).says("TCP");
    coordinator.run(&["node", "show", "edge-1"]).says("TCP from 10.88.1.2");
    agents[0].run(&["status"]).says("over TCP");
    assert_eq!(agents[0].run(&["status", "--json"]).json()["transport"], "tcp");

    // A node converges on a new revision only after a fresh handshake.
    deliver(&coordinator, &agents, 3000);

    let wanted = Candidate::good("next").add_to(&coordinator, "100s");
    coordinator.apply(&format!("{FLEET}{wanted}"));
    coordinator.wait_for_node("edge-1", "upgrade", |node| node.commit == "next" && node.converged);
    assert_never_offline(&coordinator);

    agents[0].stop();
    wait_for("the reason", || coordinator.run(&["events"]).ok().contains("offline: its agent was stopped"));
    wait_for_transports(&coordinator, &["none"]);

    network.site(1).enter(|| agents[0].restart());
    wait_for_transports(&coordinator, &["tcp"]);
    coordinator.run(&["ca", "rotate"]).ok();
    wait_for("a new certificate", || agents[0].log().contains("renewed this node's certificate"));
}

#[test]
fn where_udp_is_dropped_a_node_uses_tcp_and_returns_to_quic_unnoticed() {
    let network = Network::new(1);
    network.filter(&[NO_UDP]);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 1);
    wait_for_transports(&coordinator, &["tcp"]);

    // A command that is running would lose its answer, so the node waits for it.
    std::thread::scope(|scope| {
        let script = "touch began; while test -e began; do sleep 0.1; done";
        let command = scope.spawn(|| coordinator.run(&["exec", "--all", "--timeout", "5m", "sh", "-c", script]));
        wait_for("the command", || agents[0].path("/began").exists());
        network.filter(&["iifname site1 meta l4proto udp counter"]);
        wait_for("a look for QUIC", || !network.router.sh("nft list table ip filter").contains("packets 0 "));
        muster_tests::holds_for(std::time::Duration::from_secs(5), "it stays", || sessions(&agents[0]) == 1);
        std::fs::remove_file(agents[0].path("/began")).unwrap();
        command.join().unwrap().ok();
    });
    wait_for_transports(&coordinator, &["quic"]);
    deliver(&coordinator, &agents, 600);
    assert_eq!(sessions(&agents[0]), 2);
    assert_never_offline(&coordinator);
}

#[test]
fn udp_that_stops_in_mid_session_is_left_before_the_node_counts_as_offline() {
    let network = Network::new(3);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 3);
    wait_for_transports(&coordinator, &["quic"; 3]);
    let ways = ["iifname site1", "oifname site1", "iifname site2", "oifname site3"];
    network.filter(&ways.map(|way| format!("{way} {NO_UDP}")).each_ref().map(String::as_str));
    wait_for_transports(&coordinator, &["tcp"; 3]);
    deliver(&coordinator, &agents, 600);
    assert_never_offline(&coordinator);
}

#[test]
fn udp_that_loses_only_its_large_packets_is_left_though_keep_alives_pass() {
    let network = Network::new(2);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 2);
    wait_for_transports(&coordinator, &["quic"; 2]);
    network.filter(&["oifname site1 udp length > 400 drop", "iifname site2 udp length > 400 drop"]);

    let value = "x".repeat(20_000);
    agents[1].run(&["export", "set", "large", "one", &value]).ok();
    deliver(&coordinator, &agents, 600);
    wait_for("the export", || coordinator.run(&["exports", "list", "--json"]).ok().contains(&value));
    wait_for_transports(&coordinator, &["tcp"; 2]);
    // The other node may have had nothing but large packets to send, and so have fallen silent.
    assert!(!coordinator.run(&["events", "--node", "edge-1"]).ok().contains("offline"));
}

#[test]
fn udp_whose_flows_die_after_their_handshake_is_not_returned_to() {
    let network = Network::new(1);
    network.filter(&[NO_UDP]);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 1);
    // Each flow passes for two seconds.
    let chains = "set seen { type inet_service; flags dynamic; }
        set young { type inet_service; flags dynamic, timeout; timeout 2s; }
        chain forward {
            type filter hook forward priority 0
            iifname site1 udp sport != @seen add @seen { udp sport } add @young { udp sport }
            iifname site1 udp sport != @young drop
        }";
    network.load("filter", chains);
    wait_for("a second look for QUIC", || network.router.sh("nft list set ip filter seen").contains(','));
    assert_eq!(sessions(&agents[0]), 1);
    wait_for_transports(&coordinator, &["tcp"]);
}

#[test]
fn udp_that_passes_handshakes_and_then_nothing_or_only_small_packets_is_given_up() {
    let network = Network::new(2);
    // A packet of a QUIC handshake begins with a set bit.
    network
        .filter(&["iifname site1 meta l4proto udp @th,64,1 0 drop", "oifname site2 udp length > 1000 @th,64,1 0 drop"]);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 2);
    deliver(&coordinator, &agents, 600);
    coordinator.wait_for_node("edge-1", "be on TCP", |node| node.json["transport"] == "tcp");
    assert!(agents[1].log().contains("over TCP"));
}

#[test]
fn a_node_on_tcp_that_vanishes_is_shown_offline_and_a_coordinator_that_stops_says_so() {
    let network = Network::new(2);
    network.filter(&[NO_UDP]);
    let mut coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 2);
    network.filter(&[NO_UDP, "iifname site1 drop"]);
    wait_for_transports(&coordinator, &["none", "tcp"]);
    coordinator.run(&["events"]).says("offline: its link timed out");
    assert_eq!(sessions(&agents[1]), 1);

    network.filter(&[NO_UDP]);
    network.control().enter(|| coordinator.restart());
    wait_for_transports(&coordinator, &["tcp"; 2]);
    assert!(agents[1].log().contains("the coordinator is stopping"));
}

#[test]
fn over_tcp_a_large_file_on_a_narrow_link_holds_up_neither_reports_nor_orders() {
    let network = Network::new(1);
    network.filter(&[NO_UDP, "oifname site1 limit rate over 100 kbytes/second drop"]);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 1);
    // At that rate it would take longer than any wait lasts.
    let (fleet, content) = with_noise(&coordinator, 16_000);
    coordinator.try_apply(&fleet, &["--wait", "none"]).ok();
    let partial = format!("/var/lib/muster-agent/blobs/{}.part", muster_shared::blob::Hash::of(&content));
    wait_for("the transfer", || agents[0].path(&partial).metadata().is_ok_and(|file| file.len() > 0));

    agents[0].run(&["export", "set", "note", "one", "meanwhile"]).ok();
    wait_for("the export", || coordinator.run(&["exports", "list"]).ok().contains("meanwhile"));
    coordinator.run(&["exec", "--all", "echo", "heard"]).says("heard");
    assert!(!agents[0].path("/noise").exists());

    network.filter(&[NO_UDP]);
    wait_for("the file", || std::fs::read(agents[0].path("/noise")).is_ok_and(|found| found == content));
}
