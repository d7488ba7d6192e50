//! Generated VIPs. Every second of these stories also checks that all peers which run can hear each other.

use super::sim::{Sim, author};
use crate::api::vips;
use crate::world::RolloutState;

const FRONT: &str = "[pools.lb]\n[vips.front]\npool = 'lb'\naddress = '10.0.0.100/24'\n";

#[test]
fn five_nodes_of_a_pool_are_peers_and_a_sixth_steps_in_for_one_that_is_removed() {
    let mut sim = Sim::converged(FRONT, &[("lb", 1)]);
    assert_eq!(sim.holders_of("front"), ["lb-1"]);
    for latency in [7, 1, 3, 1, 2] {
        sim.puppet("lb-1").latency = latency;
        sim.join("lb", "x86_64");
        sim.advance(latency / 2);
    }
    sim.advance(90);
    assert_eq!(sim.peers_of("front"), ["lb-1", "lb-2", "lb-3", "lb-4", "lb-5"]);
    assert_eq!(sim.holders_of("front"), ["lb-1"]);

    // Its keepalived runs on for all that anybody knows, so the others must go on listing it.
    sim.puppet("lb-3").balancer.is_cut_off = true;
    sim.act(|engine, now| engine.remove("lb-3", true, &author(), now)).unwrap();
    sim.advance(120);
    assert_eq!(sim.peers_of("front"), ["lb-1", "lb-2", "lb-4", "lb-5", "lb-6"]);
    assert!(sim.puppet("lb-1").balancer.instances["front"].lists.contains(&[10, 0, 0, 3].into()));
    let commits = sim.store.commits;
    sim.advance(600);
    assert_eq!(sim.store.commits, commits, "an idle fleet wrote something");
}

#[test]
fn a_newcomer_waits_for_a_peer_that_is_offline_and_says_so_also_after_a_restart() {
    let mut sim = Sim::converged(FRONT, &[("lb", 2)]);
    sim.puppet("lb-2").powered = false;
    sim.advance(5);
    sim.join("lb", "x86_64");
    sim.advance(10);
    sim.restart();
    sim.advance(60);
    assert_eq!(sim.peers_of("front"), ["lb-1", "lb-2"]);
    assert!(sim.standing("lb-3").reason.contains("lb-2 is offline, and may hold it"), "{:?}", sim.standing("lb-3"));
    sim.puppet("lb-2").powered = true;
    sim.until("lb-3 to start", |sim| sim.peers_of("front").len() == 3);
}

#[test]
fn vips_spread_over_their_pool_and_keep_their_router_ids() {
    let more = |name: &str, byte: u8| format!("[vips.{name}]\npool = 'lb'\naddress = '10.0.0.{byte}/24'\n");
    let fleet = format!("{FRONT}{}{}", more("b", 101), more("c", 102));
    let mut sim = Sim::converged(&fleet, &[("lb", 1)]);
    (0..2).for_each(|_| _ = sim.join("lb", "x86_64"));
    sim.advance(90);
    let mut holders: Vec<_> = ["front", "b", "c"].iter().flat_map(|vip| sim.holders_of(vip)).collect();
    holders.sort();
    assert_eq!(holders, ["lb-1", "lb-2", "lb-3"]);

    let ids = |sim: &Sim| ["front", "b", "c"].map(|vip| sim.engine.world.rosters[vip].router_id);
    let before = ids(&sim);
    assert!(before[0] != before[1] && before[1] != before[2] && before[0] != before[2]);
    let clash = sim.proposal(&format!("{fleet}{}router_id = {}", more("a", 103), before[0]));
    assert!(sim.submit(clash, None, false, false).unwrap_err().to_string().contains("is in use for VIP front"));
    sim.apply(&format!("{fleet}{}", more("a", 103)));
    assert_eq!(sim.settle(), RolloutState::Done);
    assert_eq!(ids(&sim), before);
    assert!(sim.plan(&format!("{fleet}{}", more("a", 103))).changes.is_empty());
}

#[test]
fn settings_that_peers_must_share_change_with_one_master_throughout_and_go_back_the_same_way() {
    let app = |text: &str| format!("[[files]]\nnodes = ['lb-1']\npath = '/etc/app'\ncontent = '{text}'\n");
    let mut sim = Sim::converged(FRONT, &[("lb", 3)]);
    for (fleet, outcome) in [
        (format!("{FRONT}vrrp_version = 2\nauth_pass = 'hush'\n"), RolloutState::Done),
        (format!("{FRONT}router_id = 7\n{}", app("invalid")), RolloutState::Halted),
        (format!("{FRONT}router_id = 9\n"), RolloutState::Done),
    ] {
        assert!(sim.plan(&fleet).warnings.iter().any(|warning| warning.contains("the backups stop")));
        sim.apply(&fleet);
        for _ in 0..200 {
            sim.advance(1);
            assert_eq!(sim.holders_of("front"), ["lb-1"], "{}", sim.trail());
        }
        assert_eq!((sim.state(), sim.peers_of("front").len()), (outcome, 3), "{}", sim.trail());
    }
}

#[test]
fn a_vip_moves_to_another_pool_and_then_leaves_the_fleet_with_no_trace() {
    let mut sim = Sim::converged(&format!("[pools.new]\n{FRONT}"), &[("lb", 2), ("new", 2)]);
    sim.apply(&format!("[pools.new]\n{}", FRONT.replace("pool = 'lb'", "pool = 'new'")));
    let mut unheld = 0;
    for _ in 0..200 {
        sim.advance(1);
        unheld += usize::from(sim.holders_of("front").is_empty());
    }
    assert_eq!(sim.peers_of("front"), ["new-1", "new-2"]);
    assert!(unheld <= 1, "nobody held it for {unheld} rounds");
    sim.apply("[pools.new]\n[pools.lb]");
    sim.advance(100);
    assert!(sim.engine.world.rosters.is_empty() && sim.peers_of("front").is_empty());
}

#[test]
fn two_masters_are_shown_and_recorded_once_they_outlast_a_handover() {
    let mut sim = Sim::converged(FRONT, &[("lb", 2)]);
    sim.puppet("lb-2").balancer.is_cut_off = true;
    sim.advance(2);
    let vip = vips::all(&sim.engine.world).remove(0);
    assert_eq!((vip.holder, vip.problem.unwrap().contains("are all master")), (None, true));
    assert!(!sim.trail().contains("are all master"));
    sim.advance(3);
    sim.puppet("lb-2").balancer.is_cut_off = false;
    sim.advance(3);
    let story: Vec<_> =
        vips::all(&sim.engine.world).remove(0).transitions.into_iter().map(|event| event.message).collect();
    assert_eq!(story.iter().filter(|line| line.contains("are all master")).count(), 1, "{story:?}");
    assert_eq!(story.last().unwrap(), "VIP front is in order again");
}

#[test]
fn a_vip_cannot_be_the_address_of_a_node_that_joined_with_a_token() {
    let mut sim = Sim::converged("[pools.lb]", &[("lb", 2)]);
    let proposal = sim.proposal(&FRONT.replace("10.0.0.100", "10.0.0.2"));
    let refusal = sim.submit(proposal, None, false, false).unwrap_err().to_string();
    assert_eq!(refusal, "VIP front: 10.0.0.2 is the own address of lb-2");
}

#[test]
fn vips_that_are_held_by_different_peers_change_their_settings_together() {
    let fleet = |more: &str| format!("{FRONT}{more}\n[vips.b]\npool = 'lb'\naddress = '10.0.0.101/24'\n{more}");
    let mut sim = Sim::converged(&fleet(""), &[("lb", 2)]);
    let holders = (sim.holders_of("front"), sim.holders_of("b"));
    assert_ne!(holders.0, holders.1);
    let revision = sim.apply(&fleet("advert_interval = '20ms'"));
    for _ in 0..100 {
        sim.advance(1);
        assert_eq!((sim.holders_of("front"), sim.holders_of("b")), holders, "{}", sim.trail());
    }
    assert!(sim.engine.world.rosters.values().all(|roster| roster.revision == revision), "{}", sim.trail());
    assert_eq!((sim.peers_of("front").len(), sim.peers_of("b").len()), (2, 2));
}

#[test]
fn new_settings_wait_for_a_backup_that_is_offline_and_for_a_thaw() {
    let mut sim = Sim::converged(FRONT, &[("lb", 3)]);
    let before = sim.engine.world.rosters["front"].revision;
    sim.act(|engine, now| engine.set_frozen(true, &author(), now));
    sim.apply(&format!("{FRONT}router_id = 7"));
    sim.advance(60);
    sim.puppet("lb-3").powered = false;
    sim.advance(5);
    sim.act(|engine, now| engine.set_frozen(false, &author(), now));
    sim.advance(100);
    assert_eq!((sim.engine.world.rosters["front"].revision, sim.peers_of("front").len()), (before, 3));
    assert_eq!(sim.standing("lb-1").reason, "changing the settings of VIP front: lb-3 cannot take part");
    sim.puppet("lb-3").powered = true;
    sim.until("the change", |sim| sim.engine.world.rosters["front"].router_id == 7);
}

#[test]
fn a_renamed_vip_stays_on_its_holder_even_while_the_rollout_is_paused() {
    let mut sim = Sim::converged(FRONT, &[("lb", 3)]);
    sim.apply(&FRONT.replace("front", "edge"));
    sim.advance(3);
    sim.act(|engine, now| engine.pause(&author(), now)).unwrap();
    sim.advance(100);
    sim.act(|engine, now| engine.resume(&author(), now)).unwrap();
    sim.advance(100);
    assert_eq!(
        (sim.holders_of("edge"), sim.engine.world.rosters.len()),
        (vec!["lb-1".to_owned()], 1),
        "{}",
        sim.trail()
    );
}
