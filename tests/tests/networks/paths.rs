//! Paths that change, are narrow, lose packets or lead nowhere. Mostly `edge-1` is on QUIC, and `edge-2` on TCP.

use muster_tests::network::{CONTROL, Network};
use muster_tests::{Build, wait_for};

use crate::*;

const NO_UDP_AT_2: &str = "iifname site2 meta l4proto udp drop";

#[test]
fn a_nat_that_forgets_its_flows_takes_no_node_offline() {
    let network = Network::new(2);
    network.filter(&[NO_UDP_AT_2]);
    network.router.sh("ip address add 10.88.0.101/24 dev site0; ip address add 10.88.0.102/24 dev site0");
    // In a new zone, no flow is known.
    let translate = |zone: u8| {
        let chains = format!(
            "chain early {{\ntype filter hook prerouting priority raw\nct zone set {zone}\n}}
             chain out {{\ntype nat hook postrouting priority srcnat\noifname site0 snat to 10.88.0.10{zone} random\n}}"
        );
        network.load("nat", &chains);
    };
    translate(1);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 2);
    wait_for_transports(&coordinator, &["quic", "tcp"]);
    coordinator.run(&["node", "show", "edge-1"]).says("from 10.88.0.101:");
    let before = sessions(&agents[0]);

    translate(2);
    deliver(&coordinator, &agents, 600);
    coordinator.run(&["node", "show", "edge-2"]).says("TCP from 10.88.0.102:");
    assert_eq!(sessions(&agents[0]), before, "QUIC keeps its connection");
    assert_never_offline(&coordinator);
}

#[test]
fn a_node_whose_address_changes_stays_online_and_reports_the_new_one() {
    let network = Network::new(2);
    network.filter(&[NO_UDP_AT_2]);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 2);
    wait_for_transports(&coordinator, &["quic", "tcp"]);
    for site in [1, 2] {
        network.site(site).sh(&format!(
            "ip address flush dev eth0; ip address add 10.88.{site}.77/24 dev eth0
             ip route add default via 10.88.{site}.1"
        ));
    }
    for site in [1, 2] {
        let address = format!("10.88.{site}.77");
        coordinator.wait_for_node(&format!("edge-{site}"), "move", |node| node.json["address"] == *address);
    }
    deliver(&coordinator, &agents, 600);
    assert_never_offline(&coordinator);
}

#[test]
fn an_mtu_of_1280_carries_quic_and_one_below_its_minimum_carries_tcp() {
    let network = Network::new(3);
    let narrow = |site, mtu: u32| {
        network.router.sh(&format!("ip link set site{site} mtu {mtu}"));
        network.site(site).sh(&format!("ip link set eth0 mtu {mtu}"));
    };
    narrow(1, 1280);
    narrow(2, 1000);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 3);
    wait_for_transports(&coordinator, &["quic", "tcp", "quic"]);
    deliver(&coordinator, &agents, 2000);

    // By now QUIC has found that this path takes more.
    narrow(3, 1280);
    deliver(&coordinator, &agents, 2000);
    wait_for_transports(&coordinator, &["quic", "tcp", "quic"]);
    assert_never_offline(&coordinator);
}

#[test]
fn with_a_tenth_of_the_packets_lost_and_300_ms_of_delay_nodes_join_and_converge() {
    let mut network = Network::new(2);
    network.delay(1, 150);
    network.delay(2, 150);
    network.filter(&["iifname near2 meta l4proto udp drop", "numgen random mod 10 0 counter drop"]);
    let coordinator = coordinator(&network);
    let agents = agents(&network, &coordinator, 2);
    deliver(&coordinator, &agents, 40);
    wait_for_transports(&coordinator, &["quic", "tcp"]);

    assert!(!network.router.sh("nft list table ip filter").contains("packets 0 "));
    let sockets = network.site(2).sh("ss --tcp --info --numeric");
    let round_trip = sockets.split("minrtt:").nth(1).and_then(|rest| rest.split(['.', ' ', '\n']).next()?.parse().ok());
    assert!(round_trip >= Some(250), "the delay is not in force: {sockets}");
}

#[test]
fn dead_addresses_are_passed_over_and_a_node_moves_on_when_its_own_dies() {
    let network = Network::new(2);
    let (silent, rejecting, unrouted, spare) = ("10.88.0.50", "10.88.0.51", "10.88.99.1", "10.88.0.3");
    network.control().sh(&format!("ip address add {spare}/24 dev eth0"));
    let with_dead = |address: &str| {
        let dead = format!("ip daddr {{ {silent}, {address} }} drop");
        network.filter(&[NO_UDP_AT_2, &dead, &format!("ip daddr {rejecting} reject")]);
    };
    with_dead(spare);
    let coordinator = network.coordinator(&Build::current(), &[silent, rejecting, unrouted, spare, CONTROL]);
    coordinator.apply(FLEET);
    let agents = agents(&network, &coordinator, 2);
    wait_for_transports(&coordinator, &["quic", "tcp"]);

    with_dead(CONTROL);
    for agent in &agents {
        wait_for("the other address", || agent.run(&["status"]).ok().contains(&format!("connected to {spare}")));
    }
    deliver(&coordinator, &agents, 600);
    assert_never_offline(&coordinator);
}
