//! Each coordinator serves agents and the command line.

use std::net::{TcpListener, TcpStream};

use muster_shared::token::JoinToken;
use muster_tests::{Agent, Build, Cluster, Depth, Etcd, SimulatedFleet, run, wait_for};

use crate::{FLEET, LONG_LEASE, converged, motd, steady};

#[test]
fn a_follower_serves_agents_and_commands_and_the_leader_sees_their_health() {
    let cluster = Cluster::on(Etcd::with_tls(1), &[LONG_LEASE]).with(3, &Build::current());
    assert_eq!(cluster.leader(2), 0);
    let well = tempfile::NamedTempFile::new().unwrap();
    let check = format!("[[checks]]\nname = 'well'\ninterval = '200ms'\ncommand = ['test', '-e', {:?}]", well.path());
    cluster[1].apply(&format!("{}{check}", motd("one")));
    let (mut far, near) = (cluster.join_at(2, "edge", "far"), cluster.join_at(0, "edge", "near"));
    cluster[2].apply(&format!("{}{check}", motd("two")));
    assert_eq!([&far, &near].map(|agent| agent.read("/etc/motd").unwrap()), ["two", "two"]);

    let listed = cluster.listed(1);
    let entry = |number| &listed.iter().find(|(listed, _)| *listed == number).unwrap().1;
    assert_eq!([0, 1, 2].map(|number| entry(number)["nodes"].as_u64().unwrap()), [1, 0, 1]);
    assert_eq!(cluster[1].show("far")["coordinator"], entry(2)["name"]);
    assert_eq!(cluster[1].show("near")["coordinator"], entry(0)["name"]);
    cluster[1].run(&["status"]).says("leader").says("follower").says(&cluster[2].address());
    cluster[1].run(&["doctor"]).says("state directory");
    let token: JoinToken = cluster[1].join_token("edge", &[]).parse().unwrap();
    assert_eq!(token.addresses.len(), 3);

    let author = |asked: usize| {
        run(cluster[asked].command(&["join-token", "create", "--pool", "edge"]).env("SUDO_USER", "ada")).ok();
        let events = cluster[0].run(&["events", "--json"]).json();
        let mut tokens = events.as_array().unwrap().iter().filter(|event| event["kind"] == "token");
        tokens.next_back().unwrap()["author"].as_str().unwrap().to_owned()
    };
    assert_eq!(author(2), author(0));

    cluster[0].wait_for_node("far", "be healthy", |node| node.healthy);
    drop(well);
    cluster[0].wait_for_node("far", "be unhealthy", |node| node.online && !node.healthy);
    far.stop();
    let offline = cluster[0].wait_for_node("far", "be offline", |node| !node.online);
    assert!(offline.reason.unwrap().contains("its agent was stopped"));

    far.restart();
    cluster[0].wait_for_node("far", "be back", |node| node.online);
    cluster[1].run(&["node", "remove", "far"]).ok();
    wait_for("the removed node to let go", || far.read("/etc/motd").is_none());
}

#[test]
fn agents_spread_and_those_of_a_follower_that_stops_move_without_counting_as_offline() {
    let mut cluster = steady(3);
    cluster[0].apply(FLEET);
    let _nodes = SimulatedFleet::join(&cluster[0], "edge", 40, Depth::Whole);
    converged(&cluster[0], 40);
    let counts =
        |cluster: &Cluster| Vec::from_iter(cluster.listed(0).iter().map(|(_, one)| one["nodes"].as_u64().unwrap()));
    assert!(!counts(&cluster).contains(&0), "{:?}", counts(&cluster));

    cluster[1].stop();
    cluster.wait_for_members(0, 2);
    wait_for("the nodes to move", || counts(&cluster).iter().sum::<u64>() == 40);
    let events = cluster[0].run(&["events", "--limit", "1000"]).ok();
    assert!(events.contains("is gone") && !events.contains("offline"), "{events}");
}

#[test]
fn a_follower_relays_a_link_over_tcp() {
    let cluster = steady(2);
    let text = "a line\n".repeat(100_000);
    cluster[0].write("large", &text);
    cluster[0].apply(&format!("{FLEET}[[files]]\npath = '/etc/large'\nsource = 'large'\n"));
    // Nothing answers UDP on its port.
    let (proxy, follower) = (TcpListener::bind("127.0.0.1:0").unwrap(), cluster[1].address());
    let addresses = vec![proxy.local_addr().unwrap().to_string().parse().unwrap()];
    std::thread::spawn(move || {
        for near in proxy.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&follower) else { return };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    let token = JoinToken { addresses, ..cluster[0].join_token("edge", &[]).parse().unwrap() };
    let agent = Agent::start(&Build::current(), &token.reveal());
    converged(&cluster[0], 1);
    assert!(agent.read("/etc/large").unwrap() == text);
    assert!(agent.log().contains("over TCP"));
}

#[test]
fn a_node_learns_of_coordinators_that_came_after_it() {
    let mut cluster = steady(2);
    cluster[0].apply(&motd("one"));
    let agent = cluster.join_at(0, "edge", "edge-1");
    let newcomer = cluster.add(&Build::current());
    let knows = |address: &str| {
        let mut grep = std::process::Command::new("grep");
        run(grep.args(["-rqF", "--include=*.json", address]).arg(agent.root())).succeeded()
    };
    wait_for("the node to hear of it", || knows(&cluster[newcomer].address()));

    cluster[1].stop();
    cluster[0].stop();
    converged(&cluster[newcomer], 1);
}

#[test]
fn a_node_still_finds_a_coordinator_that_was_down_when_it_last_connected() {
    let mut cluster = steady(2);
    cluster[0].apply(FLEET);
    let mut agent = cluster.join_at(1, "edge", "edge-1");
    agent.forget_token();
    for (stopped, left) in [(0, 1), (1, 0)] {
        agent.stop();
        cluster[stopped].stop();
        cluster[left].restart();
        cluster.wait_for_members(left, 1);
        agent.run(&["doctor"]).says("the coordinator knows this node");
        agent.restart();
        converged(&cluster[left], 1);
    }
}

#[test]
fn a_node_that_is_lost_with_its_coordinator_is_unknown_at_first_and_then_offline() {
    let mut cluster = steady(2);
    cluster[0].apply(FLEET);
    let agent = cluster.join_at(1, "edge", "edge-1");
    agent.suspend();
    cluster[1].stop();
    let is_offline = |node: &muster_tests::Node| node.reason.as_ref().is_some_and(|reason| reason.contains("offline"));
    let unknown = cluster[0].wait_for_node("edge-1", "be lost from sight", |node| !node.online);
    assert!(!unknown.healthy && !is_offline(&unknown), "{unknown:?}");
    let offline = cluster[0].wait_for_node("edge-1", "be offline", is_offline);
    assert!(offline.reason.unwrap().contains("its coordinator"));
}
