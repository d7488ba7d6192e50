//! Checks, from the fleet file to the node's health.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use muster_tests::{Agent, Coordinator};

const FLEET: &str = "name = 'test'\n[rollout]\nsoak = '100ms'\n[pools.edge]\n";

#[test]
fn health_follows_the_service_and_says_what_the_probe_saw() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let status = Arc::new(AtomicU16::new(200));
    let answer = status.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let _ = write!(stream, "HTTP/1.1 {} Status\r\n\r\n", answer.load(Ordering::Relaxed));
        }
    });
    let coordinator = Coordinator::start();
    coordinator.apply(&format!(
        "{FLEET}[[checks]]\nname = 'web'\nhttp = 'http://{address}/healthz'\ninterval = '200ms'\ntimeout = '30s'
         [[checks]]\nname = 'port'\ntcp = '{address}'\ninterval = '200ms'\ntimeout = '30s'"
    ));
    let _agent = Agent::join(&coordinator, "edge", "edge-1");
    coordinator.wait_for_node("edge-1", "be healthy", |node| node.healthy);

    status.store(503, Ordering::Relaxed);
    coordinator.wait_for_node("edge-1", "be unhealthy", |node| node.online && !node.healthy);
    coordinator.run(&["node", "show", "edge-1"]).says("GET /healthz answered 503");
    status.store(200, Ordering::Relaxed);
    coordinator.wait_for_node("edge-1", "recover", |node| node.healthy);
}

#[test]
fn a_change_that_breaks_a_slow_check_is_caught_before_its_next_turn() {
    let fleet = |config: &str| {
        format!(
            "{FLEET}[[files]]\npath = '/config'\ncontent = '{config}'
             [[checks]]\nname = 'app'\ncommand = ['sh', '-c', '! grep bad config']\ninterval = '1h'\ntimeout = '30s'\nfall = 1\nrise = 1"
        )
    };
    let coordinator = Coordinator::start();
    coordinator.apply(&fleet("good"));
    let agent = Agent::join(&coordinator, "edge", "edge-1");

    coordinator.try_apply(&fleet("bad-value"), &[]).fails(1).says("app").says("exited with status 1: bad-value");
    coordinator.wait_for_node("edge-1", "recover", |node| node.healthy);
    assert_eq!(fs::read_to_string(agent.path("/config")).unwrap(), "good");
}
