//! The coordinator's part in floating IPs. The lab has the nodes' part.

use muster_tests::cloud::{Call, Cloud, Moment};
use muster_tests::{wait_for, wait_for_some};

use crate::site::Site;

in_every_cloud!(an_address_is_created_adopted_and_released_through_crashes);

fn an_address_is_created_adopted_and_released_through_crashes(cloud: Cloud) {
    let mut site = Site::start(cloud);
    // A confined agent runs no keepalived, so the addresses stay where they are.
    let vips =
        "[vips.made]\npool = 'web'\nkind = 'floating'\n[vips.found]\npool = 'web'\nkind = 'floating'\nadopt = 'theirs'";
    let fleet = site.fleet(3, vips);
    site.plan(&fleet).fails(3).says("create one").says("adopt theirs");

    // At IBM Cloud the address is known to be ours only from its note on.
    let hold = site.cloud.hold(if cloud == Cloud::Ibm { Call::Mark } else { Call::CreateAddress }, Moment::AfterEffect);
    site.submit(&site.fleet(0, vips));
    site.crash_at(&hold);
    drop(hold);
    site.coordinator.apply(&fleet);
    let servers = site.settle(3);
    let (made, theirs) = (site.cloud.addresses(), site.cloud.state().addresses[0].ip);
    let shown = wait_for_some("both addresses", || {
        let vips = site.coordinator.run(&["vips", "--json"]).json();
        let shown = vips.as_array()?.iter().map(|vip| vip["addresses"][0].as_str()?.parse().ok());
        shown.collect::<Option<Vec<std::net::IpAddr>>>()
    });
    assert_eq!((made.len(), shown), (1, vec![theirs, made[0].ip]));
    let apart = |a: usize, b: usize| {
        servers[a].zone != servers[b].zone || (servers[a].group.is_some() && servers[a].group == servers[b].group)
    };
    assert!(apart(0, 1) && apart(0, 2) && apart(1, 2), "{servers:?}");

    site.coordinator.try_apply(&site.fleet(3, ""), &[]).fails(1).says("--allow-destroy");
    let hold = site.cloud.hold(Call::ReleaseAddress, Moment::BeforeEffect);
    site.submit(&site.fleet(3, ""));
    site.crash_at(&hold);
    drop(hold);
    wait_for("the address to be released", || site.cloud.addresses().is_empty());
    site.resize(0);
    wait_for("Muster's groups to go", || site.cloud.state().groups.iter().all(|group| group.is_stranger));
    assert_eq!(site.cloud.count(Call::CreateAddress), 1);
}
