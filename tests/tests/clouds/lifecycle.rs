//! Pools grow, shrink and change.

use std::collections::BTreeSet;

use muster_tests::cloud::{Call, Cloud, Moment, Server, Simulator};
use muster_tests::{Coordinator, wait_for};

use crate::site::{self, Site};

in_every_cloud!(
    a_pool_grows_to_six_and_shrinks_to_four,
    a_machine_is_replaced_only_after_its_successor_is_ready,
    a_control_plane_loses_a_machine_only_by_name,
);

fn in_zones(cloud: Cloud, servers: &[Server]) -> [usize; 2] {
    cloud.zones().map(|zone| servers.iter().filter(|server| server.zone == zone).count())
}

fn a_pool_grows_to_six_and_shrinks_to_four(cloud: Cloud) {
    let site = Site::start(cloud);
    site.coordinator.write("own.sh", "#!/bin/sh\necho mine\n");
    let fleet = |size| site.fleet(size, "user_data = 'own.sh'");
    site.plan(&fleet(6)).fails(3).says("web-1").says("web-6").says("create it");
    assert_eq!(site.cloud.created(), 0);

    site.coordinator.apply(&fleet(6));
    assert!(site.coordinator.nodes().iter().all(|node| node.online), "apply did not wait for the machines");
    let six = site.settle(6);
    let names: BTreeSet<_> = six.iter().map(|server| server.name.clone()).collect();
    assert_eq!(names, (1..=6).map(|index| format!("web-{index}")).collect());
    assert_eq!(in_zones(cloud, &six), [3, 3]);
    assert!(six.iter().all(|server| server.user_data.as_ref().unwrap().contains("multipart")));
    let shown = site.coordinator.show("web-1");
    let conditions = shown["conditions"].as_array().unwrap();
    assert!(shown["region"].is_string() && conditions.len() == 3, "{shown}");
    assert!(conditions.iter().all(|one| one["status"] == true && one["changed_at"].is_string()), "{shown}");
    site.plan(&fleet(6)).ok();

    site.coordinator.try_apply(&fleet(4), &[]).fails(1).says("--allow-destroy");
    site.coordinator.try_apply(&fleet(4), &["--allow-destroy"]).ok();
    let four = site.settle(4);
    assert_eq!((in_zones(cloud, &four), site.cloud.created()), ([2, 2], 6));
    assert!(site.cloud.count(Call::ShutDown) >= 2 && site.cloud.count(Call::PowerOff) == 0);
    let told = site.coordinator.log() + &site.coordinator.run(&["events", "--json"]).ok();
    assert!(!told.contains("dummy-main"));
}

fn a_machine_is_replaced_only_after_its_successor_is_ready(cloud: Cloud) {
    let site = Site::start(cloud);
    site.resize(2);
    let ready = || site.coordinator.nodes().iter().filter(|node| node.json["lifecycle"] == "ready").count();

    site.coordinator.run(&["node", "replace", "web-1"]).fails(1).says("--allow-destroy");
    let shutdown = site.cloud.hold(Call::ShutDown, Moment::BeforeEffect);
    std::thread::scope(|scope| {
        scope.spawn(|| site.coordinator.run(&["node", "replace", "web-1", "--allow-destroy"]).ok());
        shutdown.wait_until_reached();
        assert_eq!((ready(), site.cloud.servers().len()), (2, 3));
        shutdown.release();
    });
    assert!(site.settle(2).iter().all(|server| server.name != "web-1"));

    let [old, new] = cloud.images();
    let fleet = site.fleet(2, "").replace(old, new);
    site.plan(&fleet).fails(3).says("rolling replacement");
    site.coordinator.try_apply(&fleet, &[]).fails(1).says("--allow-destroy");
    site.submit(&fleet);
    wait_for("the new image everywhere", || {
        let servers = site.cloud.servers();
        assert!((2..=3).contains(&servers.len()), "{servers:?}");
        servers.iter().all(|server| server.image == new)
    });
    assert_eq!((in_zones(cloud, &site.settle(2)), site.cloud.created()), ([1, 1], 5));
    site.plan(&fleet).ok();
}

fn a_control_plane_loses_a_machine_only_by_name(cloud: Cloud) {
    let mut site = Site::start(cloud);
    site.settings = format!("shutdown_timeout = '1s'\nzones.{}.control_plane = false", cloud.zones()[0]);
    let fleet = |size| site.fleet(size, "control_plane = true");
    site.coordinator.apply(&fleet(2));
    assert_eq!(in_zones(cloud, &site.settle(2)), [0, 2]);
    site.coordinator.try_apply(&fleet(1), &["--allow-destroy"]).fails(1).says("protected");

    // This guest does not listen, so it is forced off.
    site.cloud.set(|quirks| quirks.ignore_shutdown = true);
    site.coordinator.run(&["node", "remove", "web-1", "--allow-destroy"]).ok();
    assert_eq!(site.settle(1)[0].name, "web-2");
    assert_eq!(site.cloud.count(Call::PowerOff), usize::from(cloud != Cloud::Cloudscale));
    assert_eq!(site.cloud.created(), 2);
}

#[test]
fn a_cloud_that_hangs_holds_up_no_other() {
    let coordinator = Coordinator::start();
    let clouds = Cloud::ALL.map(Simulator::start);
    let fleet = |size| {
        let each = clouds.iter().map(|cloud| {
            let name = cloud.cloud.kind();
            site::provider(cloud, &coordinator, name) + &cloud.pool(name, name, size)
        });
        format!("name = 'test'\n{}", each.collect::<String>())
    };
    clouds.iter().for_each(|cloud| site::connect(cloud, &coordinator, cloud.cloud.kind()));
    let stuck = [Call::Create, Call::ListServers].map(|call| clouds[0].hold(call, Moment::BeforeEffect));
    coordinator.try_apply(&fleet(1), &["--wait", "none"]).ok();
    stuck.iter().for_each(|hold| hold.wait_until_reached());
    for name in ["cloudscale-1", "ibm-1"] {
        coordinator.wait_for_node(name, "be ready", |node| node.converged && node.json["lifecycle"] == "ready");
    }
    assert_eq!(clouds[0].created(), 0);
    stuck.into_iter().for_each(|hold| hold.release());
    coordinator.wait_until_converged(3);
}

#[test]
fn a_hundred_servers_take_a_small_part_of_hetzners_hourly_quota() {
    let site = Site::start(Cloud::Hetzner);
    site.cloud.on_boot(|_| ());
    // Six polls for a server to start: half a minute, at the usual interval.
    site.cloud.set(|quirks| (quirks.page_size, quirks.boot_time) = (50, std::time::Duration::from_millis(1200)));
    site.submit(&site.fleet(100, "network = 'backend'"));
    wait_for("all to run", || {
        site.cloud.created() == 100 && site.coordinator.nodes().iter().all(|node| node.json["lifecycle"] == "joining")
    });
    let requests = site.cloud.count(Call::Any);
    println!("{requests} requests");
    assert!(site.cloud.count(Call::Create) == 100 && requests < 400, "{requests} requests");
}
