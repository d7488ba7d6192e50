//! What a receiver gets from real binaries. The engine's tests say when, on fake time.

use std::net::TcpListener;
use std::process::Command;

use muster_shared::report::VrrpState::{Backup, Fault, Master};
use muster_tests::{Agent, Build, Cluster, Coordinator, Etcd, run, wait_for};
use serde_json::json;

use crate::Peer;
use crate::receiver::Receiver;

const KEY: &str = "whsec_bm90IGEgcmVhbCBzaWduaW5nIGtleSE=";
const REFUSED: &str = "[[files]]\npools = ['web']\npath = '/etc/app'\ncontent = 'x'\nvalidate = ['false', '{path}']";
const VERIFY: &str = "import json, sys, standardwebhooks
standardwebhooks.Webhook(sys.argv[1]).verify(sys.argv[2], json.loads(sys.argv[3]))";

#[test]
fn a_halt_a_failover_and_a_lost_node_arrive_signed_through_an_outage_and_a_crash_and_the_url_shows_nowhere() {
    let (mut coordinator, receiver) = (Coordinator::start(), Receiver::start());
    coordinator.set_secret("key", KEY);
    coordinator.set_secret("token", "let-me-in");
    let fleet = format!(
        "name = 'shop'\nrollout.soak = '0s'\n[pools.web]\n[pools.edge]\n[webhooks.ops]\nlost_after = '1s'\n\
         url = 'http://127.0.0.1:{}/hook/hush'\ntoken.secret = 'token'\nsigning_key.secret = 'key'\n",
        receiver.port
    );
    coordinator.write("fleet.toml", &fleet);
    let mut shown = coordinator.run(&["plan", "fleet.toml", "--out", "plan"]).ok();
    shown += &String::from_utf8_lossy(&std::fs::read(coordinator.fleet_dir().join("plan")).unwrap());
    shown += &coordinator.apply(&fleet);
    let mut agent = Agent::join(&coordinator, "web", "web-1");

    coordinator.run(&["webhook", "test", "ops"]).ok();
    coordinator.run(&["webhook", "test", "other"]).fails(1).says("no [webhooks.other]");
    receiver.answer_with(307);
    coordinator.run(&["webhook", "test", "ops"]).fails(1).says("redirects are not followed");

    receiver.answer_with(503);
    coordinator.try_apply(&format!("{fleet}{REFUSED}"), &[]).fails(1);
    let first = receiver.wait_for("rollout_halted", 503);
    let problems = || coordinator.status()["problems"].to_string();
    wait_for("status to show it", || {
        problems().contains("webhook ops fails, with 1 queued: the receiver answered 503")
    });
    shown += &problems();
    coordinator.kill();
    receiver.answer_with(204);
    coordinator.restart();
    let halt = receiver.wait_for("rollout_halted", 204);
    assert_eq!((&halt.body, &halt.headers["webhook-id"]), (&first.body, &first.headers["webhook-id"]));
    assert_eq!((&*halt.line, &*halt.headers["authorization"]), ("POST /hook/hush", "Bearer let-me-in"));
    let body = halt.json();
    assert_eq!((&body["fleet"], &body["revision"], &body["node"]), (&json!("shop"), &json!(2), &json!("web-1")));
    assert!(body["text"].as_str().unwrap().starts_with("Fleet shop: the rollout of revision 2 halted at `web-1`"));
    run(Command::new("python3").args(["-c", VERIFY, KEY, &halt.body, &json!(halt.headers).to_string()])).ok();

    let [mut one, mut two] = ["lb-1", "lb-2"].map(|name| Peer::join(&coordinator, name, ""));
    one.report_vrrp("front", Master);
    two.report_vrrp("front", Backup);
    one.report_vrrp("front", Fault);
    two.report_vrrp("front", Master);
    let failover = receiver.wait_for("vip_failover", 204).json();
    assert_eq!(failover["text"], "Fleet shop: a VIP failed over: `front` from `lb-1` to `lb-2`");

    coordinator.wait_for_node("web-1", "be online", |node| node.online);
    agent.stop();
    assert_eq!(receiver.wait_for("node_lost", 204).json()["nodes"][0]["name"], "web-1");
    agent.restart();
    assert_eq!(receiver.wait_for("node_back", 204).json()["text"], "Fleet shop: node `web-1` is back");

    assert!(!coordinator.status()["problems"].to_string().contains("webhook"));
    shown += &(coordinator.log() + &coordinator.run(&["events"]).ok());
    assert!(shown.contains("webhook ops fails") && !shown.contains("hush") && !shown.contains("let-me-in"), "{shown}");
}

#[test]
fn the_next_leader_delivers_what_the_last_could_not_though_another_receiver_never_answers() {
    let mut cluster = Cluster::on(Etcd::start(1, &[]), &["--etcd-lease=120s"]).with(2, &Build::current());
    let (receiver, silent) = (Receiver::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let fleet = format!(
        "name = 'shop'\nwebhooks.mute.url = 'http://{}/'\nwebhooks.ops.url = 'http://127.0.0.1:{}/'\n[pools.web]\n",
        silent.local_addr().unwrap(),
        receiver.port
    );
    let leader = cluster.leader(0);
    cluster[leader].apply(&fleet);
    let _agent = cluster.join_at(1 - leader, "web", "web-1");
    receiver.answer_with(503);
    cluster[leader].try_apply(&format!("{fleet}{REFUSED}"), &[]).fails(1);
    let first = receiver.wait_for("rollout_halted", 503);

    cluster[leader].stop();
    receiver.answer_with(200);
    assert_eq!(receiver.wait_for("rollout_halted", 200).body, first.body);
    let problems = || cluster[1 - leader].status()["problems"].to_string();
    wait_for("the silence to show", || {
        problems().contains("webhook mute fails, with 1 queued: the receiver did not answer in time")
    });
    assert!(!problems().contains("webhook ops"));
    // A notice may come twice, but no second one is made.
    let requests = receiver.requests();
    assert!(requests.iter().all(|request| request.body == first.body), "{requests:?}");
}
