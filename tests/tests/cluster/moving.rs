//! `backup` and `restore` move a fleet between the stores.

use std::fs;

use muster_tests::{Agent, Build, Cluster, Coordinator, Etcd, Ran, run, wait_for};

use crate::{LONG_LEASE, converged, motd};

fn restore(coordinator: &Coordinator, backup: &std::path::Path) -> Ran {
    let store = coordinator.options.iter().filter(|option| option.starts_with("--store"));
    run(coordinator.command(&["restore"]).arg(backup).args(store))
}

#[test]
fn a_fleet_moves_to_etcd_and_back() {
    let mut first = Coordinator::start();
    first.set_secret("word", "hush");
    first.write("secret.j2", "{{ secret('word') }}");
    let secret = "[[files]]\npath = '/etc/secret'\ntemplate = 'secret.j2'\n";
    first.apply(&format!("{}{secret}", motd("one")));
    let agent = Agent::join(&first, "edge", "edge-1");
    let id = first.nodes()[0].id.clone();
    let backups = tempfile::tempdir().unwrap();
    let (there, back) = (backups.path().join("there"), backups.path().join("back"));
    run(first.command(&["backup"]).arg(&there)).ok();
    first.stop();

    let mut cluster = Cluster::on(Etcd::start(1, &[]), &[LONG_LEASE]);
    first.options = cluster.newcomer(&Build::current()).options.clone();
    restore(&first, &there).ok();
    cluster.adopt(first);
    cluster.add(&Build::current());
    assert_eq!(converged(&cluster[1], 1)[0].id, id);
    cluster[0].apply(&format!("{}{secret}", motd("two")));
    assert_eq!(agent.read("/etc/motd").unwrap(), "two");
    restore(&cluster.newcomer(&Build::current()), &there).fails(1).says("a coordinator is running on it");

    run(cluster[1].command(&["backup"]).arg(&back)).ok();
    cluster[1].stop();
    cluster[0].stop();
    fs::remove_dir_all(cluster[0].state_dir()).unwrap();
    cluster[0].options.clear();
    restore(&cluster[0], &back).ok();
    cluster[0].restart();
    assert_eq!(converged(&cluster[0], 1)[0].id, id);
    cluster[0].apply(&format!("{}{}", motd("three"), secret.replace("/etc/secret", "/etc/again")));
    assert_eq!([agent.read("/etc/motd").unwrap(), agent.read("/etc/again").unwrap()], ["three", "hush"]);
    assert_eq!(cluster[0].status()["coordinators"], serde_json::json!([]));
}

#[test]
fn coordinators_whose_etcd_is_emptied_make_no_new_fleet_and_go_on_after_a_restore() {
    let cluster = crate::steady(2);
    cluster[0].apply(&motd("one"));
    let agent = cluster.join_at(1, "edge", "edge-1");
    cluster[0].run(&["backup", "backup"]).ok();
    cluster.etcd.ctl(&["del", "--prefix", "/muster/"]).ok();
    wait_for("the cause", || cluster[1].run(&["status"]).stderr.contains("etcd has lost the fleet"));
    assert_eq!(cluster.etcd.ctl(&["get", "--prefix", "/muster/records/"]).ok(), "");

    restore(&cluster.newcomer(&Build::current()), &cluster[0].fleet_dir().join("backup")).ok();
    cluster.wait_for_members(1, 2);
    converged(&cluster[1], 1);
    cluster[1].apply(&motd("two"));
    assert_eq!(agent.read("/etc/motd").unwrap(), "two");
}
