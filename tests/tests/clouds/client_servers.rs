//! Muster's clients, and servers.

use std::time::Duration;

use muster::providers::cloud::{CloudError, Order, ServerState};
use muster_tests::cloud::{Call, Cloud, Fault, Moment, Phase, Quirks};
use muster_tests::{wait_for, wait_for_some};

use crate::account::{Account, FLEET, assert_passing, assert_permanent, assert_unknown};

const FOREVER: Duration = Duration::from_secs(3600);

in_every_cloud!(
    servers_live_and_die_under_both_readings,
    a_stranger_is_never_stopped,
    what_is_wrong_with_a_pool_is_named_before_anything_is_made,
    a_create_is_sent_once_and_its_failure_says_what_may_have_happened,
    a_listing_is_whole_or_an_error,
    peers_fill_one_group_after_another,
);

fn servers_live_and_die_under_both_readings(cloud: Cloud) {
    for quirks in [|_: &mut Quirks| {}, Quirks::harden] {
        let mut account = Account::open(cloud);
        account.cloud.set(|all| {
            quirks(all);
            all.boot_time = FOREVER;
        });
        let strangers = account.cloud.add_strangers(&["bystander"]);
        account.verify(account.order(1)).unwrap();
        (1..=5).for_each(|number| drop(account.create(number).unwrap()));
        assert!(account.servers().unwrap().iter().all(|server| matches!(server.state, ServerState::Busy(_))));

        account.cloud.set(|quirks| quirks.boot_time = Duration::ZERO);
        account.forget();
        let servers = account.wait_for(5, &ServerState::Running);
        let (seen, real) = (&servers[0], &account.cloud.servers()[0]);
        assert_eq!((seen.id.to_string(), &seen.node), (cloud.provider_id(real.id), &account.order(1).node));
        assert_eq!((seen.name.as_str(), seen.zone.as_deref()), ("web-1", Some(cloud.zones()[1])));
        assert_eq!(seen.region.as_deref(), Some(["eu-central", "rma", "fra"][cloud as usize]));
        assert_eq!((seen.public, seen.private.unwrap()), (Some(real.public), real.private.unwrap()));
        assert_eq!(seen.host_key.as_ref(), (cloud == Cloud::Cloudscale).then_some(&real.host_key));
        assert_eq!((real.user_data.as_deref(), real.ssh_keys), (Some("#!/bin/sh\n"), 1));
        assert_eq!(real.volume_size_gb, (cloud == Cloud::Cloudscale).then_some(20));

        for server in &servers {
            account.run(account.client.shut_down(&server.id, &server.node)).unwrap();
        }
        account.wait_for(5, &ServerState::Off);
        for server in servers.iter().chain(&servers) {
            wait_for("the delete", || account.run(account.client.delete(&server.id, &server.node)).is_ok());
        }
        account.wait_for(0, &ServerState::Off);
        strangers.assert_untouched(&account.cloud);
    }
}

fn a_stranger_is_never_stopped(cloud: Cloud) {
    let account = Account::open(cloud);
    let strangers = account.cloud.add_strangers(&["bystander"]);
    account.create(1).unwrap();
    account.wait_for(1, &ServerState::Running);
    let ids: Vec<_> = account.cloud.state().servers.iter().map(|server| cloud.provider_id(server.id)).collect();
    // The last of them is this fleet's, but another node's.
    for id in ids {
        let (id, node) = (id.try_into().unwrap(), "ba9876543210".parse().unwrap());
        assert_permanent(account.run(account.client.shut_down(&id, &node)), "left alone");
        assert_permanent(account.run(account.client.power_off(&id, &node)), "left alone");
        assert_permanent(account.run(account.client.delete(&id, &node)), "left alone");
    }
    assert_eq!(account.cloud.servers()[0].phase, Phase::Running);
    strangers.assert_untouched(&account.cloud);
}

fn what_is_wrong_with_a_pool_is_named_before_anything_is_made(cloud: Cloud) {
    let mut account = Account::open(cloud);
    account.cloud.set(Quirks::harden);
    type Spoil = fn(&mut Order);
    let spoilers: [(bool, Spoil); 6] = [
        (true, |order| order.shape.image = "nonesuch".to_owned()),
        (true, |order| order.zone = "nonesuch".parse().unwrap()),
        (true, |order| order.shape.group = Some("nonesuch".to_owned())),
        (cloud != Cloud::Cloudscale, |order| order.shape.ssh_keys.push("nonesuch".to_owned())),
        (cloud != Cloud::Ibm, |order| order.shape.machine_type = Some("nonesuch".to_owned())),
        (cloud != Cloud::Ibm, |order| order.shape.network = Some("nonesuch".to_owned())),
    ];
    for (_, spoil) in spoilers.iter().filter(|(applies, _)| *applies) {
        let mut order = account.order(1);
        spoil(&mut order);
        assert_permanent(account.verify(order.clone()), "nonesuch");
        assert_permanent(account.run(account.client.create(&order)), "nonesuch");
    }
    account.cloud.set(|quirks| quirks.server_quota = 0);
    assert_permanent(account.create(1), "limit reached");
    account.cloud.set(|quirks| quirks.revoked.push(cloud.token().to_owned()));
    account.forget();
    assert_permanent(account.verify(account.order(1)), "credentials were refused");
    assert_eq!(account.cloud.created(), 0);
}

fn a_create_is_sent_once_and_its_failure_says_what_may_have_happened(cloud: Cloud) {
    let account = Account::open(cloud);
    let faults = [Fault::LostReply, Fault::FailAfter(500), Fault::Refuse(503), Fault::Page(200), Fault::Page(502)];
    for (number, fault) in (1..).zip(faults) {
        account.cloud.inject(Call::Create, fault, 1);
        assert_unknown(account.create(number));
    }
    account.cloud.inject(Call::Create, Fault::Page(307), 1);
    assert_permanent(account.create(6), "redirects");
    account.cloud.inject(Call::Create, Fault::Refuse(429), 1);
    assert!(matches!(account.create(7), Err(CloudError::Passing { retry_after: Some(_), .. })));
    assert_eq!(account.cloud.count(Call::Create), 7);

    let found = account.wait_for(2, &ServerState::Running);
    assert_eq!([&found[0].node, &found[1].node], [&account.order(1).node, &account.order(2).node]);
}

fn a_listing_is_whole_or_an_error(cloud: Cloud) {
    let mut account = Account::open(cloud);
    account.cloud.set(|quirks| (quirks.page_size, quirks.list_delay) = (2, FOREVER));
    (1..=5).for_each(|number| drop(account.create(number).unwrap()));
    let servers = account.wait_for(5, &ServerState::Running);
    account.cloud.inject(Call::ReadServer, Fault::Page(404), 2);
    account.servers().unwrap_err();
    account.run(account.client.delete(&servers[0].id, &servers[0].node)).unwrap_err();
    account.cloud.inject(Call::Delete, Fault::Page(200), 1);
    assert_unknown(account.run(account.client.delete(&servers[0].id, &servers[0].node)));

    account.cloud.set(|quirks| quirks.list_delay = Duration::ZERO);
    account.forget();
    for fault in [Fault::Refuse(500), Fault::LostReply, Fault::Page(200)] {
        account.cloud.inject(Call::ListServers, fault, 1);
        assert_passing(account.servers());
    }
    if cloud != Cloud::Cloudscale {
        // A server of the first page goes before the second is read, so that another slips between the two.
        let first_page = account.cloud.hold(Call::ListServers, Moment::AfterEffect);
        std::thread::scope(|scope| {
            let listing = scope.spawn(|| account.servers());
            first_page.wait_until_reached();
            account.cloud.state().servers[0].phase = Phase::Gone;
            first_page.release();
            assert_passing(listing.join().unwrap());
        });
        assert_eq!(account.servers().unwrap().len(), 4);
    }
}

fn peers_fill_one_group_after_another(cloud: Cloud) {
    let account = Account::open(cloud);
    account.cloud.set(Quirks::harden);
    let strangers = account.cloud.add_strangers(&[]);
    let room = [10, 4, 5][cloud as usize];
    for number in 0..=room {
        account.run(account.client.create(&Order { apart: true, ..account.order(number) })).unwrap();
    }
    let sizes = || {
        let state = account.cloud.state();
        state
            .groups
            .iter()
            .filter(|group| !group.is_stranger)
            .map(|group| state.members(group.id).len())
            .collect::<Vec<_>>()
    };
    assert_eq!(sizes(), [room.into(), 1]);
    assert!(account.cloud.servers().iter().all(|server| server.user_data.is_some()));

    account.cloud.state().servers.last_mut().unwrap().phase = Phase::Gone;
    account.run(account.client.tidy()).unwrap();
    assert_eq!(sizes(), [usize::from(room)]);
    strangers.assert_untouched(&account.cloud);
}

#[test]
fn at_hetzner_a_taken_name_is_adopted_only_by_its_labels() {
    let account = Account::open(Cloud::Hetzner);
    account.cloud.set(Quirks::harden);
    account.cloud.add_strangers(&["web-2"]);
    let first = account.create(1).unwrap();
    assert_eq!(account.create(1).unwrap().id, first.id);
    assert_permanent(account.create(2), "not this fleet's");
    assert_passing(account.run(account.client.create(&Order { node: account.order(3).node, ..account.order(1) })));
    assert_eq!(account.cloud.created(), 1);
}

#[test]
fn at_hetzner_a_failed_action_shows_until_the_server_is_deleted() {
    for vanishes in [false, true] {
        let account = Account::open(Cloud::Hetzner);
        account.cloud.set(|quirks| (quirks.failing_creates, quirks.failed_servers_vanish) = (1, vanishes));
        let server = account.create(1).unwrap();
        let failed = ServerState::Failed("start_server failed: action_failed: Action failed".to_owned());
        account.wait_for(1, &failed);
        assert_eq!(account.servers().unwrap()[0].state, failed);
        account.run(account.client.delete(&server.id, &server.node)).unwrap();
        account.wait_for(0, &failed);
    }
}

#[test]
fn at_ibm_the_marker_leaves_the_name_only_when_the_tags_are_set() {
    let mut account = Account::open(Cloud::Ibm);
    account.cloud.inject(Call::Mark, Fault::Refuse(500), usize::MAX);
    let node = account.create(1).unwrap().node;
    account.cloud.state().servers[0].tags.push("cost:web".to_owned());
    account.wait_for(1, &ServerState::Running);
    assert_eq!(account.cloud.servers()[0].domain, format!("muster-{FLEET}-{node}.fleet.test"));

    account.cloud.mend();
    let real = wait_for_some("the plain domain", || {
        account.servers().unwrap();
        account.cloud.servers().pop().filter(|server| server.domain == "fleet.test")
    });
    assert_eq!(real.tags, ["cost:web".to_owned(), format!("muster-fleet:{FLEET}"), format!("muster-node:{node}")]);
    account.forget();
    assert_eq!(account.servers().unwrap()[0].node, node);
}
