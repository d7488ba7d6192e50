//! Coordinators are upgraded one by one, and no election moves the agents.

use muster_tests::{Build, Cluster, Etcd, wait_for};

use crate::{LONG_LEASE, converged, motd};

#[test]
fn the_wanted_commit_changes_only_with_an_apply_after_all_coordinators_have() {
    let (old, new) = (Build::of_commit("old"), Build::of_commit("new"));
    let mut cluster = Cluster::on(Etcd::start(1, &[]), &[LONG_LEASE]).with(2, &old);
    cluster[0].apply(&motd("one"));
    let _agent = cluster.join_at(1, "edge", "edge-1");
    let stays = |cluster: &Cluster, revision: u64| {
        assert_eq!(converged(&cluster[0], 1)[0].commit, "old");
        let status = cluster[0].status();
        assert_eq!((&status["agent_commit"], &status["rollout"]["revision"]), (&"old".into(), &revision.into()));
    };

    // The new build leads alone, and then beside the old one.
    cluster[0].replace_with(&new);
    cluster[1].stop();
    assert_eq!(cluster.leader(0), 0);
    stays(&cluster, 1);
    cluster[0].apply(&motd("one"));
    cluster[1].restart();
    cluster.wait_for_members(0, 2);
    cluster[1].apply(&motd("two"));
    stays(&cluster, 2);

    // While they differ, a file that names no commit keeps the wanted one, however that came to be wanted.
    for commit in ["new", "old"] {
        wait_for("its agent", || cluster[0].run(&["release", "list"]).ok().contains(commit));
        cluster[0].apply(&format!("{}[agent]\ncommit = '{commit}'", motd("two")));
        cluster[0].apply(&motd("two"));
        assert_eq!(cluster[0].status()["agent_commit"], commit);
    }
    let revision = cluster[0].status()["rollout"]["revision"].as_u64().unwrap();

    cluster[1].replace_with(&new);
    cluster.wait_for_members(0, 2);
    cluster[0].restart();
    cluster.wait_for_members(0, 2);
    assert_eq!(cluster.leader(0), 1);
    stays(&cluster, revision);

    cluster[0].write("fleet.toml", motd("two"));
    wait_for("the plan to have the new agent", || cluster[0].run(&["plan", "--exit-code"]).code == Some(3));
    cluster[0].apply(&motd("two"));
    assert_eq!(converged(&cluster[0], 1)[0].commit, "new");
}

#[test]
fn a_newer_command_line_is_refused_by_an_older_leader() {
    use std::io::{Read, Write};

    let cluster = crate::steady(2);
    let freeze = |schema: u32| {
        let mut socket = std::os::unix::net::UnixStream::connect(cluster[1].state_dir().join("admin.sock")).unwrap();
        let head = format!("host: muster\r\nmuster-schema: {schema}\r\ncontent-length: 0\r\nconnection: close");
        let mut answer = String::new();
        socket.write_all(format!("POST /v1/freeze HTTP/1.1\r\n{head}\r\n\r\n").as_bytes()).unwrap();
        socket.read_to_string(&mut answer).unwrap();
        (answer, cluster[0].status()["frozen_by"].is_string())
    };
    assert!(matches!(freeze(u32::MAX), (answer, false) if answer.contains("upgrade every coordinator")));
    assert!(matches!(freeze(1), (answer, true) if answer.starts_with("HTTP/1.1 204")));
}
