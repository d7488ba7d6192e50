//! The coordinator is killed in the middle of each call that creates or deletes.

use muster_tests::cloud::{Call, Cloud, Hold, Moment};
use muster_tests::wait_for;

use crate::site::Site;

in_every_cloud!(no_crash_doubles_or_leaks_a_server, a_create_that_lands_after_it_was_sent_again_is_deleted);

impl Site {
    /// Kills the coordinator once the call is held, and starts it again.
    pub fn crash_at(&mut self, hold: &Hold) {
        hold.wait_until_reached();
        self.coordinator.kill();
        self.coordinator.restart();
    }
}

fn no_crash_doubles_or_leaks_a_server(cloud: Cloud) {
    use Moment::{AfterEffect, BeforeEffect};
    let mut site = Site::start(cloud);
    // What comes between an accepted order and a ready machine.
    let waiting = [Call::ReadActions, Call::ListServers, Call::Mark][cloud as usize];
    let rounds = [
        ((Call::Create, BeforeEffect), (Call::ShutDown, BeforeEffect)),
        ((Call::Create, AfterEffect), (Call::ShutDown, AfterEffect)),
        ((waiting, BeforeEffect), (Call::Delete, BeforeEffect)),
        ((waiting, AfterEffect), (Call::Delete, AfterEffect)),
    ];
    for (round, (creating, deleting)) in (1..).zip(rounds) {
        let order = (creating.0 != Call::Create).then(|| site.cloud.hold(Call::Create, AfterEffect));
        let hold = order.is_none().then(|| site.cloud.hold(creating.0, creating.1));
        site.submit(&site.fleet(1, ""));
        order.iter().for_each(Hold::wait_until_reached);
        let hold = hold.unwrap_or_else(|| site.cloud.hold(creating.0, creating.1));
        order.into_iter().for_each(Hold::release);
        site.crash_at(&hold);
        drop(hold);
        site.settle(1);

        let hold = site.cloud.hold(deleting.0, deleting.1);
        site.submit(&site.fleet(0, ""));
        site.crash_at(&hold);
        drop(hold);
        site.settle(0);
        assert_eq!(site.cloud.created(), round, "{creating:?}, {deleting:?}");
    }
}

fn a_create_that_lands_after_it_was_sent_again_is_deleted(cloud: Cloud) {
    let mut site = Site::start(cloud);
    let slow = site.cloud.hold(Call::Create, Moment::BeforeEffect);
    site.submit(&site.fleet(1, ""));
    site.crash_at(&slow);
    let kept = site.settle(1)[0].id;

    slow.release();
    wait_for("the first order", || site.cloud.requests().iter().all(|one| one.call != Call::Create || one.status != 0));
    assert_eq!(site.cloud.created(), if cloud == Cloud::Hetzner { 1 } else { 2 });
    assert_eq!(site.settle(1)[0].id, kept);
}

#[test]
fn a_server_that_was_ordered_before_a_rotation_of_the_ca_is_found_again_and_joins() {
    let mut site = Site::start(Cloud::Hetzner);
    let order = site.cloud.hold(Call::Create, Moment::BeforeEffect);
    site.submit(&site.fleet(1, ""));
    order.wait_until_reached();
    site.coordinator.run(&["ca", "rotate"]).ok();
    site.coordinator.run(&["ca", "retire"]).ok();
    order.release();
    let first = site.settle(1)[0].id;

    site.coordinator.restart();
    site.resize(2);
    assert!(site.cloud.servers().iter().any(|server| server.id == first) && site.cloud.created() == 2);
    site.resize(0);
}
