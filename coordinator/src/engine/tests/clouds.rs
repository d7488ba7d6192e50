//! Cloud pools, on fake time.

use muster_shared::desired::{Resource, Route};

use super::sim::{Sim, author};
use crate::plan::standing::Stage;
use crate::providers::cloud::CloudError;
use crate::world::Lifecycle;

pub(super) fn fleet(size: usize, image: &str, more: &str) -> String {
    format!(
        "[providers.sky]\nkind = 'hetzner'\ntoken = {{ secret = 'sky' }}\n
        [pools.web]\nprovider = 'sky'\nsize = {size}\ntype = 'cx22'\nimage = '{image}'\nzones = ['nbg1', 'fsn1', 'hel1']\n{more}"
    )
}

pub(super) fn sim() -> Sim {
    let mut sim = Sim::new();
    sim.act(|engine, now| engine.set_secret(&"sky".parse().unwrap(), b"cloud-token", &author(), now)).unwrap();
    sim
}

pub(super) fn destroy(sim: &mut Sim, fleet: &str) {
    let proposal = sim.proposal(fleet);
    assert!(sim.submit(proposal.clone(), None, false, false).unwrap_err().to_string().contains("--allow-destroy"));
    sim.submit(proposal, None, false, true).unwrap();
}

pub(super) fn ready(sim: &Sim) -> usize {
    sim.engine.world.servers.values().filter(|server| server.lifecycle == Lifecycle::Ready).count()
}

pub(super) fn grown(size: usize, more: &str) -> Sim {
    let mut sim = sim();
    sim.apply(&fleet(size, "old", more));
    sim.until("the pool", |sim| ready(sim) == size);
    sim.advance(30);
    sim
}

fn zones(sim: &Sim) -> Vec<(String, String)> {
    let mut all: Vec<_> =
        sim.cloud.servers.iter().map(|guest| (guest.server.name.clone(), guest.server.zone.clone().unwrap())).collect();
    all.sort();
    all
}

#[test]
fn a_pool_grows_as_planned_spreads_evenly_shrinks_evenly_and_then_costs_next_to_nothing() {
    let mut sim = sim();
    let plan = sim.plan(&fleet(6, "old", ""));
    sim.apply(&fleet(6, "old", ""));
    sim.until("six", |sim| ready(sim) == 6);
    let placed = zones(&sim);
    for (name, zone) in &placed {
        let planned = plan.changes.iter().find(|change| change.subject == format!("node:{name}")).unwrap();
        assert!(planned.details[0].contains(zone), "{planned:?}");
        assert_eq!(placed.iter().filter(|(_, other)| other == zone).count(), 2);
    }
    assert_eq!(placed[0].1, ["fsn1", "hel1", "nbg1"][crc32fast::hash(b"web-1") as usize % 3]);
    sim.advance(30);
    assert!(sim.plan(&fleet(6, "old", "")).changes.is_empty());

    destroy(&mut sim, &fleet(3, "old", ""));
    sim.until("three", |sim| sim.cloud.servers.len() == 3);
    assert_eq!((zones(&sim), sim.cloud.forced), (placed[..3].to_vec(), 0));
    sim.advance(30);
    let (commits, requests) = (sim.store.commits, sim.cloud.requests);
    sim.advance(600);
    assert!(sim.store.commits == commits && sim.cloud.requests <= requests + 10);
}

#[test]
fn a_crash_at_any_second_leaves_one_machine_for_each_intent_and_none_in_the_end() {
    for second in 0..30 {
        let mut sim = sim();
        sim.cloud.lag = 40;
        sim.apply(&fleet(2, "old", ""));
        sim.advance(second);
        sim.restart();
        sim.until("two", |sim| ready(sim) == 2);
        assert_eq!(sim.cloud.created, 2, "{}", sim.trail());
        destroy(&mut sim, &fleet(0, "old", ""));
        sim.advance(second / 2);
        sim.restart();
        sim.advance(200);
        assert!(sim.cloud.servers.is_empty() && sim.engine.world.nodes.is_empty(), "{}", sim.trail());
    }
}

#[test]
fn a_server_that_turns_up_after_its_order_was_sent_again_or_given_up_is_deleted() {
    for size_after in [1, 0] {
        let mut sim = sim();
        (sim.cloud.lag, sim.cloud.is_firewalled) = (300, true);
        sim.cloud.create_errors.push(CloudError::Unknown("timed out".into()));
        sim.apply(&fleet(1, "old", ""));
        sim.advance(5);
        let proposal = sim.proposal(&fleet(size_after, "old", ""));
        sim.submit(proposal, None, false, true).unwrap();
        sim.advance(200);
        sim.cloud.is_firewalled = false;
        sim.advance(300);
        assert_eq!(
            (sim.cloud.created, sim.cloud.servers.len(), ready(&sim)),
            (1 + size_after, size_after, size_after),
            "{}",
            sim.trail()
        );
    }
}

#[test]
fn a_permanent_failure_stops_the_pool_until_the_next_apply_and_an_outage_is_waited_out() {
    let mut sim = sim();
    sim.cloud.create_errors = vec![CloudError::Permanent("there is no image old".into()); 10];
    sim.apply(&fleet(30, "old", ""));
    sim.advance(600);
    assert!(
        sim.cloud.created == 0
            && sim.engine.world.nodes.values().all(|node| sim.standing(node.name.as_str()).stage == Stage::Failed)
    );

    sim.cloud.is_down = true;
    let before = sim.cloud.requests;
    sim.apply(&fleet(30, "new", ""));
    sim.advance(1800);
    assert!(sim.cloud.requests - before < 150, "{} requests", sim.cloud.requests - before);
    sim.cloud.is_down = false;
    sim.until("all", |sim| ready(sim) == 30);
    assert_eq!(sim.cloud.created, 30);
}

#[test]
fn a_failed_poll_is_not_readiness_and_the_wait_ends() {
    let mut sim = sim();
    sim.apply(&fleet(1, "old", ""));
    sim.advance(3);
    sim.cloud.is_down = true;
    sim.advance(590);
    assert_eq!((sim.standing("web-1").stage, ready(&sim)), (Stage::Working, 0));
    sim.advance(20);
    assert_eq!(sim.standing("web-1").reason, "not ready after 10 min: the cloud cannot be asked: 503");
    sim.cloud.is_down = false;
    sim.until("it to be ready after all", |sim| ready(sim) == 1);
}

#[test]
fn a_guest_that_ignores_the_shutdown_is_forced_after_two_minutes() {
    let mut sim = grown(1, "");
    sim.cloud.ignores_shutdown = true;
    destroy(&mut sim, &fleet(0, "old", ""));
    let took = sim.until("it to go", |sim| sim.cloud.servers.is_empty());
    assert!((120..125).contains(&took) && sim.cloud.forced == 1, "{took}");
}

#[test]
fn servers_that_somebody_deleted_are_replaced_one_a_minute_but_never_while_their_agents_call() {
    let mut sim = grown(3, "");
    let hidden = std::mem::take(&mut sim.cloud.servers);
    sim.advance(600);
    assert_eq!(sim.cloud.created, 3);

    hidden.iter().for_each(|guest| sim.wipe(&guest.server.node));
    sim.advance(50);
    assert_eq!(sim.cloud.created, 4);
    assert!(sim.until("the others", |sim| sim.cloud.created == 6) > 60);
}

#[test]
fn a_new_image_replaces_one_machine_at_a_time_and_a_protected_pool_only_by_name() {
    let mut sim = grown(3, "");
    destroy(&mut sim, &fleet(3, "new", ""));
    for _ in 0..400 {
        sim.advance(1);
        assert!(ready(&sim) >= 3 && sim.cloud.servers.len() <= 4, "{}", sim.trail());
    }
    assert!(
        sim.cloud.servers.len() == 3 && sim.cloud.servers.iter().all(|guest| guest.image == "new"),
        "{}",
        sim.trail()
    );

    let protected = fleet(3, "newer", "protect = true");
    assert!(sim.plan(&protected).warnings[0].contains("is protected"));
    sim.apply(&protected);
    sim.advance(300);
    assert_eq!(sim.cloud.created, 6);
    sim.act(|engine, now| engine.replace("web-1", &author(), now)).unwrap();
    sim.advance(300);
    sim.act(|engine, now| engine.remove("web-2", false, &author(), now)).unwrap();
    sim.advance(300);
    assert_eq!((sim.cloud.created, sim.cloud.servers.len()), (7, 2), "{}", sim.trail());
}

#[test]
fn a_floating_ip_goes_to_its_peers_with_the_token_survives_a_rename_and_is_released_with_its_vip() {
    let vip = |name: &str, more: &str| format!("[pools.other]\n[vips.{name}]\npool = 'web'\nkind = 'floating'\n{more}");
    let mut sim = grown(2, &vip("front", ""));
    sim.join("other", "x86_64");
    sim.advance(10);
    let has_token = |puppet: &super::puppet::Puppet| {
        puppet
            .state
            .iter()
            .flat_map(|(_, state)| state.resources.iter())
            .any(|resource| matches!(resource, Resource::Vip(vip) if vip.floating.is_some()))
    };
    assert_eq!(sim.names(has_token).len(), 2, "{}", sim.trail());
    let address = sim.cloud.addresses[0].address;

    sim.apply(&fleet(2, "old", &vip("front", &format!("adopt = '{address}'"))));
    sim.advance(100);
    assert_eq!((sim.cloud.addresses.len(), sim.holders_of("front").len()), (1, 1));
    destroy(&mut sim, &fleet(2, "old", "[pools.other]"));
    sim.advance(100);
    assert!(
        sim.cloud.addresses.is_empty() && sim.names(has_token).is_empty() && sim.engine.world.floating_ips.is_empty(),
        "{}",
        sim.trail()
    );
}

#[test]
fn a_server_that_was_missed_and_is_there_after_all_is_deleted_or_shown_and_never_lost() {
    let mut sim = grown(2, "");
    let hidden = std::mem::take(&mut sim.cloud.servers);
    destroy(&mut sim, &fleet(1, "old", ""));
    sim.puppet("web-1").powered = false;
    sim.advance(100);
    sim.cloud.servers.extend(hidden);
    sim.advance(100);
    assert_eq!(sim.cloud.servers.len(), 2, "the one that was to go, went\n{}", sim.trail());
    assert!(crate::api::clouds::problems(&sim.engine.world)[0].starts_with("leftover at sky: server hcloud://"));
}

#[test]
fn protect_calls_off_a_rolling_replacement_and_a_sold_out_zone_can_be_left() {
    let mut sim = grown(1, "");
    destroy(&mut sim, &fleet(1, "new", ""));
    sim.advance(5);
    destroy(&mut sim, &fleet(1, "new", "protect = true"));
    sim.advance(200);
    assert!(matches!(&sim.cloud.servers[..], [only] if only.image == "old"), "{}", sim.trail());

    let only_in = |zone: &str| fleet(2, "old", "").replace("'nbg1', 'fsn1', 'hel1'", zone);
    sim.cloud.create_errors = vec![CloudError::Passing { why: "sold out".into(), retry_after: None }; 3];
    sim.apply(&only_in("'ash'"));
    sim.advance(10);
    sim.apply(&only_in("'hil'"));
    sim.until("two", |sim| ready(sim) == 2);
    assert_eq!(zones(&sim)[1].1, "hil");
}

#[test]
fn an_address_that_another_vip_has_adopted_is_never_released() {
    let vip =
        |name: &str, more: &str| fleet(2, "old", &format!("[vips.{name}]\npool = 'web'\nkind = 'floating'\n{more}"));
    let mut sim = sim();
    sim.apply(&vip("front", ""));
    sim.advance(100);
    let address = sim.cloud.addresses[0].address;
    for next in [
        vip("edge", &format!("adopt = '{address}'")),
        fleet(2, "old", ""),
        vip("front", "adopt = 'other'"),
        fleet(2, "old", ""),
    ] {
        sim.apply(&next);
        sim.advance(100);
        assert!(sim.cloud.addresses.iter().any(|ip| ip.address == address), "{}", sim.trail());
    }
}

#[test]
fn adopting_musters_own_address_by_its_name_is_no_release() {
    let vip = |more: &str| format!("[vips.front]\npool = 'web'\nkind = 'floating'\n{more}");
    let adopting = |name: &str| fleet(2, "old", &vip(&format!("adopt = '{name}'")));
    let destroys = |sim: &mut Sim, name: &str| sim.plan(&adopting(name)).changes.iter().any(|change| change.destroys);
    let mut sim = grown(2, &vip(""));
    let (address, first_name) = (sim.cloud.addresses[0].address, sim.cloud.addresses[0].name.clone().unwrap());
    assert!(!destroys(&mut sim, &first_name) && destroys(&mut sim, "renamed"));

    sim.cloud.addresses[0].name = Some("renamed".into());
    sim.advance(130);
    assert!(destroys(&mut sim, &first_name) && !destroys(&mut sim, "renamed"));
    sim.apply(&adopting("renamed"));
    sim.advance(100);
    assert!(matches!(&sim.cloud.addresses[..], [only] if only.address == address), "{}", sim.trail());
}

#[test]
fn the_peers_of_an_alias_ip_are_told_its_network_and_each_others_servers() {
    let sim = grown(2, "network = 'lan'\n[vips.front]\npool = 'web'\nkind = 'alias'\naddress = '10.0.0.100'");
    let server = |at: usize| {
        let guest = sim.cloud.servers.iter().find(|guest| guest.server.node == sim.puppets[at].id).unwrap();
        guest.server.id.id().parse().unwrap()
    };
    for (own, other) in [(0, 1), (1, 0)] {
        let mut resources = sim.puppets[own].state.iter().flat_map(|(_, state)| state.resources.iter());
        let spec = resources
            .find_map(|resource| if let Resource::Vip(vip) = resource { vip.floating.as_ref() } else { None })
            .unwrap();
        let alias = [10, 0, 0, 100].into();
        assert_eq!(
            spec.route,
            Route::HetznerAlias { network: 77, alias, server: server(own), peers: vec![server(other)] }
        );
        assert_eq!(spec.credentials.0, "cloud-token");
    }
    assert!(sim.cloud.addresses.is_empty(), "an alias needs no floating IP");
}
