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

    cluster[1].replace_with(&new);
    cluster.wait_for_members(0, 2);
    cluster[0].restart();
    cluster.wait_for_members(0, 2);
    assert_eq!(cluster.leader(0), 1);
    stays(&cluster, 2);

    cluster[0].write("fleet.toml", motd("two"));
    wait_for("the plan to have the new agent", || cluster[0].run(&["plan", "--exit-code"]).code == Some(3));
    cluster[0].apply(&motd("two"));
    assert_eq!(converged(&cluster[0], 1)[0].commit, "new");
}
