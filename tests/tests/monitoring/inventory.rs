//! `muster inventory`, as real Ansible reads it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use muster_tests::{Coordinator, run, wait_for};
use serde_json::{Value, json};

use crate::Peer;

const FLEET: &str = "name = 'test'\nvars.password = 'hunter2'\npools.edge.tags = ['load-balancer']\n\
    pools.'db.main' = {}\nnodes.lb-1.tags = ['1st']\n";
const KERNEL: &str = "{{ 6 * 7 }}";

#[test]
fn ansible_takes_the_inventory_with_no_warning_and_runs_nothing_that_a_node_says() {
    let mut coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    let _peers = ["lb-1", "all"].map(|name| Peer::join(&coordinator, name, KERNEL));
    let script = format!("#!/bin/sh\nexec '{}' inventory \"$@\"\n", coordinator.build().coordinator().display());
    let script = coordinator.write("inventory", script);
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    let ansible = |program: &str, arguments: &[&str]| {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("LC_ALL", "C.UTF-8");
        command.env("HOME", coordinator.fleet_dir()).env("MUSTER_STATE_DIR", coordinator.state_dir());
        let ran = run(command.current_dir(coordinator.fleet_dir()).arg("-i").arg(&script).args(arguments));
        assert_eq!(ran.stderr, "", "{ran}");
        ran.ok()
    };

    let listed = ansible("ansible-inventory", &["--list"]);
    assert!(!listed.contains("hunter2"));
    let listed: Value = serde_json::from_str(&listed).unwrap();
    let all = format!("all_{}", coordinator.node("all").unwrap().id);
    for group in ["pool_edge", "tag_load_balancer", "muster_online"] {
        assert_eq!(listed[group]["hosts"], json!(["lb-1", all]), "{listed}");
    }
    assert_eq!(listed["tag_1st"]["hosts"], json!(["lb-1"]));
    assert!(listed["all"]["children"].as_array().unwrap().contains(&json!("pool_db_main")));
    let host = coordinator.run(&["inventory", "--host", "lb-1"]).json();
    assert_eq!((&host, &host["ansible_host"]), (&listed["_meta"]["hostvars"]["lb-1"], &json!("127.0.0.1")));
    let said = ansible("ansible", &["tag_1st", "-c", "local", "-m", "debug", "-a", "msg='is {{ muster_kernel }}'"]);
    assert!(said.contains(&format!("is {KERNEL}")), "{said}");

    let tagged = coordinator.run(&["inventory", "--tag", "1st"]).json();
    assert_eq!((&tagged["pool_edge"]["hosts"], &tagged["pool_db_main"]), (&json!(["lb-1"]), &Value::Null));
    coordinator.run(&["inventory", "--pool", "egde"]).fails(1).says("there is no pool egde");
    coordinator.run(&["inventory", "--host", "lb-9"]).fails(1).says("no host \"lb-9\"");

    // The scripted nodes do not call again.
    coordinator.restart();
    let hosts = |group: &str| coordinator.run(&["inventory"]).json()[group]["hosts"].clone();
    assert_eq!([hosts("muster_offline"), hosts("muster_unknown")], [json!([]), json!(["lb-1", all])]);
    wait_for("the nodes to be offline", || hosts("muster_offline") == json!(["lb-1", all]));

    coordinator.try_apply(&format!("{FLEET}pools.db-main = {{}}"), &["--wait", "none"]).ok();
    coordinator.run(&["inventory"]).fails(1).says("the pools db-main and db.main would both be");
}
