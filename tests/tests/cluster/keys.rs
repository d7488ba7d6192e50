//! One key, which the operator copies, opens the fleet's keys in etcd.

use std::fs;
use std::time::Duration;

use muster_shared::token::JoinToken;
use muster_shared::transport;
use muster_tests::{Build, Cluster, Coordinator, Etcd, Ran, run, wait_for};

use crate::{FLEET, LONG_LEASE, converged, steady};

fn serve(coordinator: &Coordinator) -> Ran {
    run(coordinator.command(&["serve", "--listen", "127.0.0.1:0"]).args(&coordinator.options))
}

#[test]
fn a_missing_or_wrong_key_is_named_and_etcd_shows_no_secret() {
    let cluster = steady(1);
    cluster[0].set_secret("password", "correct horse");
    let dump = || cluster.etcd.ctl(&["get", "--prefix", "/muster/records/"]).ok();
    let before = dump();
    // The second is the first in Base64, and the others begin an Ed25519 key in PKCS #8 form.
    for plain in ["correct horse", "Y29ycmVjdCBob3Jz", "PRIVATE KEY", "MC4CAQAwBQYDK2Vw", "MFECAQEwBQYDK2Vw"] {
        assert!(before.contains("ca_key") && !before.contains(plain), "{plain}");
    }

    let newcomer = cluster.newcomer(&Build::current());
    let key = newcomer.state_dir().join("state.key");
    serve(&newcomer).fails(1).says("state.key is missing").says("copy state.key");
    assert!(!key.exists());
    let mut stranger = Coordinator::start();
    fs::copy(stranger.state_dir().join("state.key"), &key).unwrap();
    serve(&newcomer).fails(1).says("is not the key of the fleet");
    assert_eq!(fs::read(key).unwrap(), fs::read(stranger.state_dir().join("state.key")).unwrap());
    assert_eq!(dump(), before);

    stranger.stop();
    stranger.options = vec![format!("--store={}/another", cluster.etcd.url())];
    serve(&stranger).fails(1).says("it is empty").says("muster restore");
}

#[test]
fn two_that_start_at_once_make_one_ca() {
    let cluster = Cluster::on(Etcd::start(1, &[]), &[LONG_LEASE]);
    let (mut pair, donor) = ([(); 2].map(|()| cluster.newcomer(&Build::current())), Coordinator::start());
    std::thread::scope(|scope| {
        for coordinator in &mut pair {
            fs::copy(donor.state_dir().join("state.key"), coordinator.state_dir().join("state.key")).unwrap();
            scope.spawn(|| coordinator.restart());
        }
    });
    let keys = cluster.etcd.ctl(&["get", "/muster/records/keys", "--write-out=json"]).json();
    assert_eq!(keys["kvs"][0]["version"], 1);
    wait_for("both to be listed", || pair[0].status()["coordinators"].as_array().unwrap().len() == 2);
    pair[1].apply(FLEET);
}

#[test]
fn a_follower_takes_up_a_new_ca_also_if_etcd_compacted_while_it_slept() {
    let cluster = steady(2);
    cluster[0].apply(FLEET);
    cluster[1].suspend();
    cluster[0].run(&["ca", "rotate"]).ok();
    cluster[0].run(&["freeze"]).ok();
    cluster[0].run(&["thaw"]).ok();
    cluster.etcd.ctl(&["compact", &cluster.etcd.revision().to_string()]).ok();
    cluster[1].wake();
    // Its token names the new CA only.
    let _agent = cluster.join_at(1, "edge", "edge-1");
    converged(&cluster[0], 1);
}

#[test]
fn a_peer_without_the_state_key_is_not_taken_for_a_coordinator() {
    let cluster = steady(2);
    cluster[0].apply(FLEET);
    let token: JoinToken = cluster[0].join_token("edge", &[]).parse().unwrap();
    let mut tls = transport::client_tls(token.ca, None).unwrap();
    tls.alpn_protocols = vec![b"muster-coordinators/1".to_vec()];
    let frame = |json: &str| [&(json.len() as u32).to_be_bytes()[..], json.as_bytes()].concat();
    let hello = frame(&format!(r#"{{"capability":1,"id":"1","name":"stranger","proof":"{}"}}"#, "0".repeat(64)));

    let closed = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let endpoint = quinn::Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap();
        let (config, leader) = (transport::quic_client(tls).unwrap(), cluster[0].address().parse().unwrap());
        let link = endpoint.connect_with(config, leader, transport::SERVER_NAME).unwrap().await.unwrap();
        let (mut send, mut receive) = link.open_bi().await.unwrap();
        send.write_all(&hello).await.unwrap();
        assert_eq!(receive.read_to_end(1000).await.unwrap_or_default(), b"");
        tokio::time::timeout(Duration::from_secs(60), link.closed()).await.unwrap()
    });
    assert!(closed.to_string().contains("no coordinator of this fleet"), "{closed}");
}
