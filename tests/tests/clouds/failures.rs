//! Clouds that refuse, fail, lag and lose things.

use std::time::Duration;

use muster_tests::cloud::{Call, Cloud, Fault, PUBLIC_KEY, SSH_KEY};
use muster_tests::{wait_for, wait_for_some};

use crate::site::Site;

in_every_cloud!(
    what_cannot_work_stops_and_says_why,
    passing_failures_end_in_one_server_each,
    a_server_that_is_not_ready_in_time_is_given_up,
    a_vanished_server_is_replaced_and_a_leftover_is_only_shown,
);

fn wait_for_polls(site: &Site, count: usize) {
    let before = site.cloud.count(Call::ListServers);
    wait_for("more polls", || site.cloud.count(Call::ListServers) >= before + count);
}

fn what_cannot_work_stops_and_says_why(cloud: Cloud) {
    let site = Site::start(cloud);
    let fleet = site.fleet(1, "");
    site.coordinator.set_secret("stale", "old:token");
    let mut mistakes = vec![
        (fleet.replace("secret = 'c'", "secret = 'absent'"), "absent"),
        (fleet.replace("secret = 'c'", "secret = 'stale'"), "credentials were refused"),
        (fleet.replace(cloud.images()[0], "nonesuch"), "nonesuch"),
        (fleet.replace("join_address", "# join_address"), "only loopback"),
    ];
    if !fleet.contains(PUBLIC_KEY) {
        mistakes.push((fleet.replace(&format!("'{SSH_KEY}'"), "'nobody'"), "nobody"));
    }
    for (fleet, cause) in mistakes {
        site.coordinator.try_apply(&fleet, &[]).fails(1).says(cause);
    }
    assert_eq!(site.cloud.count(Call::Create), 0);

    site.resize(0);
    site.plan(&fleet).fails(3);
    site.cloud.set(|quirks| quirks.server_quota = 0);
    site.coordinator.try_apply(&fleet, &[]).fails(1).says("limit reached");
    assert!(site.wait_for_failure("web-1").contains("limit reached"));
    wait_for_polls(&site, 2);
    assert_eq!(site.cloud.count(Call::Create), 1);

    site.cloud.set(|quirks| quirks.server_quota = 10);
    site.coordinator.apply(&fleet);
    site.settle(1);
}

fn passing_failures_end_in_one_server_each(cloud: Cloud) {
    let site = Site::start(cloud);
    site.cloud.set(|quirks| quirks.list_delay = Duration::from_secs(1));
    for fault in [Fault::LostReply, Fault::Refuse(429), Fault::FailAfter(500), Fault::Refuse(503)] {
        site.cloud.inject(Call::Create, fault, 1);
    }
    for fault in [Fault::Refuse(500), Fault::Page(200)] {
        [Call::ListServers, Call::ShutDown, Call::Delete]
            .into_iter()
            .for_each(|call| site.cloud.inject(call, fault, 1));
    }
    site.resize(3);
    site.resize(2);
    assert_eq!((site.cloud.created(), site.cloud.count(Call::Create)), (3, 5));
}

fn a_server_that_is_not_ready_in_time_is_given_up(cloud: Cloud) {
    let mut site = Site::start(cloud);
    site.settings = "ready_timeout = '2s'".to_owned();
    site.cloud.set(|quirks| (quirks.failing_creates, quirks.busy_refuses_delete) = (1, false));
    let cause = if cloud == Cloud::Hetzner { "action_failed" } else { "not ready after 2 s" };
    site.coordinator.try_apply(&site.fleet(1, ""), &[]).fails(1).says(cause);
    assert!(site.wait_for_failure("web-1").contains(cause));

    // The next one runs, but no poll says so.
    site.cloud.on_boot(|_| ());
    let order = site.cloud.hold(Call::Create, muster_tests::cloud::Moment::AfterEffect);
    site.submit(&site.fleet(1, ""));
    order.wait_until_reached();
    site.cloud.inject(Call::ListServers, Fault::Refuse(500), usize::MAX);
    order.release();
    let nodes = || site.coordinator.nodes().into_iter().filter(|node| node.json["lifecycle"] == "failed");
    wait_for_some("the timeout", || nodes().find(|node| node.reason.as_ref().unwrap().contains("cannot be asked")));

    site.cloud.mend();
    site.resize(0);
    assert_eq!(site.cloud.created(), 2);
}

fn a_vanished_server_is_replaced_and_a_leftover_is_only_shown(cloud: Cloud) {
    let site = Site::start(cloud);
    site.resize(1);
    let first =
        wait_for_some("the marker", || site.cloud.servers().pop().filter(|one| one.labels.len() + one.tags.len() > 1));
    let of_tags = first.tags.iter().find_map(|tag| tag.strip_prefix("muster-fleet:"));
    let fleet = of_tags.or(first.labels.get("muster-fleet").map(String::as_str)).unwrap();

    site.delete_behind_our_back(first.id);
    wait_for("another server", || site.cloud.created() == 2);
    site.settle(1);
    site.coordinator.run(&["events"]).says("not by Muster");

    let mut state = site.cloud.state();
    let leftover = state.add_stranger("forgotten");
    leftover.mark(cloud, fleet, "00000000dead");
    let id = cloud.provider_id(leftover.id);
    drop(state);
    wait_for("the leftover to be shown", || site.coordinator.run(&["status", "--json"]).stdout.contains(&id));
    wait_for_polls(&site, 1);
    assert_eq!(site.cloud.count(Call::Delete) + site.cloud.count(Call::ShutDown), 0);
}
