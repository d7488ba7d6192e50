//! `--http` where several coordinators share the fleet.

use muster_tests::{Build, Cluster, Etcd, run, wait_for};

use crate::{Open, motd};

#[test]
fn a_followers_port_leads_to_the_leader_with_the_rights_of_the_token_and_no_more() {
    let mut cluster =
        Cluster::on(Etcd::start(1, &[]), &["--etcd-lease=120s", "--http=127.0.0.1:0"]).with(2, &Build::current());
    let (reader, admin) = (cluster[0].api_token("reader", "read"), cluster[0].api_token("admin", "admin"));
    let follower = &cluster[1];
    follower.http(None).get("/v1/status").fails(401, "needs an API token");
    let as_root = follower.http(Some(&reader)).with("muster-sudo-user", "root");
    as_root.send("POST", "/v1/freeze", "").fails(403, "token:reader has the role read");
    follower.write("fleet.toml", motd("hello"));
    run(&mut follower.remote(&admin, &["apply", "--yes"])).ok();
    assert_eq!(cluster[0].http(Some(&reader)).get("/v1/rollout").json()["author"], "token:admin");

    let poll = Open::get(follower, &reader, "/v1/events?after=1000000");
    assert_eq!(as_root.get("/v1/caller").json()["role"], "read");
    cluster[0].run(&["api-token", "revoke", "reader"]).ok();
    assert!(poll.rest().starts_with("HTTP/1.1 401"));

    let http = follower.http(Some(&admin));
    cluster[0].stop();
    wait_for("the follower to lead", || http.get("/v1/status").status == 200);
    as_root.get("/v1/status").fails(401, "revoked");
}
