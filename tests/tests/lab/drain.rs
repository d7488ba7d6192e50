//! Planned work, on the fleet of `examples/ha-web` and on a hand-written pair.

use std::fs;

use muster_shared::desired::DRAIN_FILE;
use muster_tests::lab::{Lab, Pace};
use muster_tests::{Build, repository, wait_for};

use crate::site::{FRONT, HEAD, LongRequest, VIP, vip, wait_for_backends, wait_for_states, wait_until_fit};

#[test]
fn the_example_serves_through_drains_a_restart_rollout_and_reboots() {
    let lab = Lab::start(4);
    let coordinator = lab.coordinator(&Build::current());
    let example = |name: &str| fs::read_to_string(repository().join("examples/ha-web").join(name)).unwrap();
    ["shop.service", "index.html.j2"].into_iter().for_each(|name| _ = coordinator.write(name, example(name)));
    let fleet = example("fleet.toml").replace("192.0.2.", "10.77.0.") + "[rollout]\nsoak = '0s'\n";
    coordinator.apply(&fleet);
    wait_for_backends(&coordinator, "http", &["web-1", "web-2"]);
    lab.hosts()[..2].iter().for_each(wait_until_fit);
    let (client, masters) = (lab.client(FRONT, Pace::PATIENT), lab.masters(VIP));
    assert_eq!(client.unharmed(), ["Served by web-1", "Served by web-2"]);
    let node = |verb: &str, name: &str| coordinator.run(&["node", verb, name, "--timeout", "100s"]);

    // With web-2 out, the long request is web-1's, and its drain waits for it.
    node("drain", "web-2").ok();
    let long = LongRequest::begin(&lab, FRONT);
    node("undrain", "web-2").ok();
    wait_for("the drain to name the connection", || {
        coordinator.run(&["node", "drain", "web-1", "--timeout", "2s"]).fails(1).stderr.contains("1 connection(s)")
    });
    client.unharmed();
    assert_eq!((client.unharmed(), long.finish()), (vec!["Served by web-2".into()], "Served by web-1".into()));
    assert!(!node("drain", "web-1").says("is drained").stderr.contains("outlasted"));
    node("undrain", "web-1").ok();

    let pids = || lab.hosts()[2..].iter().map(|host| host.property("shop", "MainPID")).collect::<Vec<_>>();
    let before = pids();
    coordinator.write("shop.service", example("shop.service").replace("The shop", "The new shop"));
    coordinator.apply(&fleet);
    assert!(pids().iter().zip(before).all(|(new, old)| *new != old));
    node("reboot", "web-1").ok();
    client.unharmed();

    let [first] = masters.holders()[..] else { panic!("the VIP has moved") };
    let (second, names) = (3 - first, [first, 3 - first].map(|number| lab.host(number).hostname()));
    node("drain", &names[0]).ok();
    client.handed_over(1);
    assert_eq!(masters.holders(), [first, second]);
    // The drain holds through a reboot, before any agent runs.
    lab.host(first).sh("systemctl disable muster-agent");
    lab.host(first).reboot();
    assert_eq!(lab.host(first).read(DRAIN_FILE).unwrap(), "1\n");
    lab.host(first).sh("systemctl enable --now muster-agent");
    coordinator.wait_until_converged(4);
    node("undrain", &names[0]).ok();
    wait_until_fit(lab.host(first));
    client.unharmed();

    node("reboot", &names[1]).ok();
    client.handed_over(1);
    assert_eq!(
        (masters.holders(), &vip(&coordinator, "front")["holder"]),
        (vec![second, first], &names[0].as_str().into())
    );
    let events = coordinator.run(&["events", "--limit", "1000"]).ok();
    assert!(!events.contains("put back"), "a unit that a boot was starting counted as changed:\n{events}");
}

#[test]
fn a_hand_written_vip_moves_in_a_drain_only_if_it_tracks_the_file() {
    let lab = Lab::start(2);
    let coordinator = lab.coordinator(&Build::current());
    let instance = |name: &str, id: u8, more: &str| {
        format!(
            "vrrp_instance {name} {{\n state BACKUP\n nopreempt\n version 3\n interface eth0\n virtual_router_id {id}\n\
             advert_int 0.1\n virtual_ipaddress {{\n 10.77.0.{id}/24\n }}\n{more}}}\n"
        )
    };
    let config = format!("track_file muster_drain {{\n file {DRAIN_FILE}\n}}\n")
        + &instance("willing", 100, " track_file {\n muster_drain weight 0\n }\n")
        + &instance("deaf", 101, "");
    coordinator.apply(&format!("{HEAD}[[keepalived]]\ncontent = '''{config}'''"));
    lab.host(1).join(&coordinator, "lb", "lb-1");
    ["willing", "deaf"].into_iter().for_each(|name| wait_for_states(&coordinator, name, &["master"]));
    lab.host(2).join(&coordinator, "lb", "lb-2");
    wait_for_states(&coordinator, "willing", &["master", "backup"]);

    let drained = coordinator.run(&["node", "drain", "lb-1"]);
    drained.fails(1).says("cannot move VIP deaf: its hand-written config does not track");
    let mut verdict = drained.stderr.lines().filter(|line| !line.starts_with("waiting:"));
    assert!(!verdict.any(|line| line.contains("willing")), "{drained}");
    wait_for_states(&coordinator, "willing", &["fault", "master"]);
    coordinator.run(&["node", "undrain", "lb-1"]).ok();
    wait_for_states(&coordinator, "willing", &["backup", "master"]);
    assert!(lab.host(1).holds("10.77.0.101") && lab.host(2).holds(VIP));
}
