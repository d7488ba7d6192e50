use muster_shared::token::JoinToken;
use muster_tests::{Agent, Coordinator, wait_for};
use serde_json::json;

use crate::{coordinator, deliver, identity};

#[test]
fn tokens_are_listed_without_their_secrets_and_can_be_revoked() {
    let coordinator = coordinator();
    let list = || coordinator.run(&["join-token", "list", "--json"]).json();
    let made = coordinator.run(&["join-token", "create", "--pool", "edge", "--uses", "3", "--json"]).json();
    let (id, token) = (made["id"].as_str().unwrap(), made["token"].as_str().unwrap());
    let _member = Agent::start(coordinator.build(), token);
    coordinator.wait_until_converged(1);
    let listed = list();
    assert_eq!(json!([listed[0]["id"], listed[0]["pool"], listed[0]["uses_left"]]), json!([id, "edge", 2]));
    let table = coordinator.run(&["join-token", "list"]).ok();
    assert!(table.contains(id) && !format!("{table}{listed}").contains("muster1."));

    coordinator.run(&["join-token", "revoke", id]).ok();
    coordinator.run(&["join-token", "revoke", id]).fails(1).says("there is no token");
    assert_eq!(list(), json!([]));
    Agent::new(coordinator.build()).run(&["install", "--join", token]).fails(1).says("revoked");
    coordinator.wait_until_converged(1);
}

#[test]
fn a_reinstalled_machine_takes_its_old_place_and_the_old_key_is_shut_out() {
    let coordinator = Coordinator::start();
    coordinator.write("motd.j2", "{{ node.name }} {{ node.index }} {{ vars.site }}");
    coordinator.apply(
        "name = 'test'\n[pools.edge]\n[pools.other]\n[nodes.shop]\nvars = { site = 'Zürich' }\n\
         [[files]]\nnodes = ['shop']\npath = '/etc/motd'\ntemplate = 'motd.j2'",
    );
    let [_first, mut old] = ["first", "shop"].map(|name| Agent::join(&coordinator, "edge", name));
    let (id, old_key) = (coordinator.node("shop").unwrap().id, identity(&old)["key"].clone());
    old.kill();

    let create = |options: &[&str]| coordinator.run(&[&["join-token", "create"], options].concat());
    create(&["--pool", "edge", "--name", "shop"]).fails(1).says("--replace");
    create(&["--pool", "other", "--name", "shop", "--replace"]).fails(1).says("is in pool edge");
    create(&["--pool", "edge", "--name", "shoe", "--replace"]).fails(1).says("there is no node");
    create(&["--pool", "edge", "--replace"]).fails(2).says("--name");
    let token = create(&["--pool", "edge", "--name", "shop", "--replace"]).ok();
    assert_eq!(coordinator.run(&["join-token", "list", "--json"]).json()[0]["replace"], true);

    let new = Agent::start(coordinator.build(), &token);
    wait_for("its file", || new.read("/etc/motd").as_deref() == Some("shop 2 Zürich"));
    assert_ne!(identity(&new)["key"], old_key);

    old.forget_token();
    old.restart();
    wait_for("the old disk to let go", || old.read("/etc/motd").is_none());
    coordinator.wait_until_converged(2);
    assert_eq!((coordinator.node("shop").unwrap().id, new.log().matches("connected to").count()), (id, 1));
}

#[test]
fn a_running_node_changes_its_key_only_when_it_is_told_to_and_can_reach_the_coordinator() {
    let coordinator = coordinator();
    let mut agent = Agent::join(&coordinator, "edge", "edge-1");
    let before = identity(&agent);
    agent.stop();
    agent.forget_token();
    let token = coordinator.join_token("edge", &["--name", "edge-1", "--replace"]);
    agent.run(&["install", "--join", &token]).fails(1).says("add --new-identity");

    let elsewhere = Coordinator::start();
    let astray = JoinToken { addresses: vec![elsewhere.address().parse().unwrap()], ..token.parse().unwrap() };
    agent.run(&["install", "--new-identity", "--timeout", "0s", "--join", &astray.reveal()]).fails(1);
    agent.restart();
    deliver(&coordinator, "still a member", &[&agent]);
    assert_eq!(identity(&agent)["key"], before["key"]);

    agent.stop();
    agent.run(&["install", "--new-identity", "--join", &token]).ok();
    agent.restart();
    deliver(&coordinator, "with a new key", &[&agent]);
    assert!(identity(&agent)["key"] != before["key"] && identity(&agent)["node"] == before["node"]);
}
