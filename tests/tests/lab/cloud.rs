//! A simulated cloud whose servers are real hosts.

use std::net::IpAddr;

use muster_tests::cloud::{Call, Cloud, Simulator};
use muster_tests::lab::{Host, Lab};
use muster_tests::{Build, wait_for, wait_for_some};

const FLOATING: &str = "10.77.0.100";

/// The API of a cloud whose next servers are the lab's hosts.
fn cloud_of(lab: &Lab, cloud: Cloud) -> Simulator {
    let simulator = Simulator::start_in(cloud, lab);
    simulator.set(|quirks| {
        quirks.harden();
        quirks.next_floating_ip = FLOATING.parse().unwrap();
        let addresses = lab.hosts().iter().map(|host| host.address().parse::<IpAddr>().unwrap());
        quirks.next_addresses = addresses.map(|address| (address, address)).collect();
    });
    simulator
}

#[test]
fn servers_join_by_their_user_data_and_move_the_floating_ip_with_no_coordinator() {
    let lab = Lab::start(2);
    let mut coordinator = lab.coordinator(&Build::current());
    let (cloud, hosts) = (cloud_of(&lab, Cloud::Hetzner), lab.hosts().to_vec());
    cloud.on_boot(move |server| {
        let host = hosts.iter().find(|host| host.address() == server.public.to_string()).unwrap();
        host.write("/root/user-data", server.user_data.as_ref().unwrap());
        host.sh("chmod 700 /root/user-data && systemd-run --unit muster-user-data /root/user-data");
    });
    coordinator.set_secret("c", Cloud::Hetzner.token());
    coordinator.set_secret("peers", Cloud::Hetzner.vip_token());
    coordinator.apply(&format!(
        "name = 'lab'
         rollout.soak = '0s'
         {}vip_token = {{ secret = 'peers' }}
         {}network = 'backend'
         [vips.front]
         pool = 'lb'
         kind = 'floating'",
        cloud.provider("c"),
        cloud.pool("lb", "c", 2),
    ));
    let host_of = |id: i64| -> &Host {
        let server = cloud.servers().into_iter().find(|server| server.id == id).unwrap();
        lab.hosts().iter().find(|host| host.address() == server.public.to_string()).unwrap()
    };
    cloud.servers().iter().for_each(|server| assert_eq!(host_of(server.id).hostname(), server.name));

    // The address had no holder, and goes to the master.
    let routed = || cloud.holder(FLOATING.parse().unwrap()).filter(|id| host_of(*id).holds(FLOATING));
    wait_for("a master and a backup", || {
        let vips = coordinator.run(&["vips", "--json"]).json();
        vips[0]["holder"].is_string() && vips[0]["peers"].to_string().contains("\"backup\"")
    });
    let first = wait_for_some("the address to reach the master", routed);

    coordinator.stop();
    host_of(first).cut();
    wait_for("the address to reach the other", || routed().is_some_and(|id| id != first));

    host_of(first).mend();
    wait_for("one master, which has the address", || {
        lab.hosts().iter().filter(|host| host.holds(FLOATING)).count() == 1 && routed().is_some()
    });
    let mut moves = cloud.requests().into_iter().filter(|request| request.call == Call::MoveAddress);
    assert!(moves.all(|request| request.credentials == Cloud::Hetzner.vip_token()));
}

#[test]
fn a_server_whose_image_runs_no_user_data_is_joined_over_ssh() {
    let lab = Lab::start(1);
    let coordinator = lab.coordinator(&Build::current());
    let cloud = cloud_of(&lab, Cloud::Ibm);
    coordinator.set_secret("c", Cloud::Ibm.token());
    let fleet = |size| {
        format!("name = 'lab'\n{}{}ssh.bootstrap_key = 'bootstrap'", cloud.provider("c"), cloud.pool("web", "c", size))
    };
    coordinator.apply(&fleet(1));
    assert_eq!((lab.host(1).hostname().as_str(), &cloud.servers()[0].user_data), ("web-1", &None));

    coordinator.try_apply(&fleet(0), &["--allow-destroy"]).ok();
    wait_for("the server to be deleted", || cloud.servers().is_empty());
}
