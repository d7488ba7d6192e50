//! What each of several coordinators says of itself.

use muster_tests::{Build, Cluster, Etcd, wait_for};
use serde_json::{Value, json};

#[test]
fn only_the_leader_gives_the_fleets_series_and_each_coordinator_its_own_health() {
    let mut cluster = Cluster::on(Etcd::start(1, &[]), &["--etcd-lease=120s"]).with(2, &Build::current());
    (0..2_usize).for_each(|number| cluster[number].serve_http("127.0.0.1"));
    cluster.wait_for_members(0, 2);
    cluster[0].apply("name = 'test'\n[pools.edge]");
    let (leader, token) = (cluster.leader(0), cluster[0].api_token("prometheus", "read"));
    let health = |cluster: &Cluster, number: usize| {
        let reply = cluster[number].http(None).get("/healthz");
        (reply.status, serde_json::from_str::<Value>(&reply.body).unwrap())
    };
    for (number, leads) in [(leader, true), (1 - leader, false)] {
        let sheet = cluster[number].http(Some(&token)).get("/metrics").body;
        assert!(sheet.contains(&format!("\nmuster_leader {}\n", u8::from(leads))), "{sheet}");
        assert!(sheet.contains("\nmuster_build_info{"), "{sheet}");
        assert_eq!([sheet.contains("\nmuster_nodes{"), sheet.contains("\nmuster_coordinators 2\n")], [leads; 2]);
        assert_eq!(health(&cluster, number), (200, json!({ "status": "ok", "leader": leads })));
    }

    cluster.etcd.kill(0);
    for number in 0..2 {
        let is_failing = || matches!(health(&cluster, number), (503, body) if body["status"] == "store_failing");
        wait_for("the loss of etcd to show", is_failing);
    }
}
