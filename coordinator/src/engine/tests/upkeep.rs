//! Drains, and the work that begins with one.

use super::sim::{Sim, author};
use crate::plan::upkeep::drain::{self, Progress};
use crate::world::{RebootStep, RolloutState};

const SERVICE: &str = "[pools.lb]\n[pools.web]\n[vips.front]\npool = 'lb'\naddress = '10.0.0.100/24'
[vips.front.services.web]\nport = 80\nbackends = { pools = ['web'], port = 8080 }\ndrain_timeout = '20s'\n";

fn progress(sim: &Sim, name: &str) -> Progress {
    drain::progress(&sim.engine.world, sim.node(name), sim.now())
}

fn drain(sim: &mut Sim, name: &str) -> u64 {
    sim.act(|engine, now| engine.drain(name, &author(), now)).unwrap();
    sim.until("the drain", |sim| progress(sim, name).waiting_for.is_none())
}

fn is_spared(sim: &Sim, at: usize) -> bool {
    let mut balancers = sim.puppets.iter().filter(|puppet| puppet.pool == "lb" && puppet.powered);
    balancers.all(|puppet| puppet.balancer.spared.contains(&([10, 0, 0, at as u8 + 1], 8080).into()))
}

#[test]
fn a_drain_moves_the_vip_waits_for_connections_up_to_the_timeout_and_says_what_it_could_not_do() {
    let mut sim = Sim::converged(SERVICE, &[("lb", 2), ("web", 2)]);
    assert!(drain(&mut sim, "web-1") < 5 && is_spared(&sim, 2));
    sim.puppet("lb-1").balancer.connections = 3;
    assert_eq!(drain(&mut sim, "web-2"), 20);
    assert!(progress(&sim, "web-2").notes[0].starts_with("3 connection(s) from lb-1 to front/web outlasted"));

    drain(&mut sim, "lb-1");
    assert_eq!((sim.holders_of("front"), progress(&sim, "lb-1").failures.len()), (vec!["lb-2".to_owned()], 0));
    drain(&mut sim, "lb-2");
    assert_eq!(progress(&sim, "lb-2").failures, ["cannot move VIP front: no other peer can take it"]);

    sim.restart();
    sim.act(|engine, now| engine.undrain("web-1", &author(), now)).unwrap();
    sim.advance(10);
    assert!(!is_spared(&sim, 2) && is_spared(&sim, 3));
}

#[test]
fn a_backend_whose_agent_is_offline_stays_a_backend() {
    let mut sim = Sim::converged(SERVICE, &[("lb", 2), ("web", 2)]);
    let received = sim.puppet("lb-1").received;
    sim.puppet("web-1").powered = false;
    sim.advance(300);
    assert_eq!(sim.puppet("lb-1").received, received);
}

#[test]
fn a_rollout_that_restarts_drains_each_node_first_and_never_more_than_half_the_backends() {
    let fleet = |text: &str| format!("{SERVICE}[[files]]\npath = '/etc/app'\ncontent = '{text}'\nrestart = 'app'");
    for at_once in [false, true] {
        let mut sim = Sim::converged(&fleet("one"), &[("lb", 2), ("web", 6)]);
        let proposal = sim.proposal(&fleet("two"));
        sim.submit(proposal, None, at_once, false).unwrap();
        for second in 0..200 {
            let before: Vec<_> = sim.puppets.iter().map(|puppet| puppet.app.clone()).collect();
            let spared: Vec<_> = (0..8).map(|at| is_spared(&sim, at)).collect();
            let holders = sim.holders_of("front");
            if second == 7 {
                sim.restart();
            }
            sim.advance(1);
            for at in (0..8).filter(|at| sim.puppets[*at].app != before[*at]) {
                assert!(
                    if at < 2 { holders != [format!("lb-{}", at + 1)] } else { spared[at] },
                    "{at}\n{}",
                    sim.trail()
                );
            }
            assert!(spared.iter().filter(|spared| **spared).count() <= 3, "{}", sim.trail());
        }
        assert_eq!(
            (sim.state(), sim.names(|puppet| puppet.app == "two").len()),
            (RolloutState::Done, 8),
            "{}",
            sim.trail()
        );
        assert!(sim.engine.world.seen.in_upkeep.is_empty());
    }
}

#[test]
fn a_rollout_that_is_aborted_while_it_drains_leaves_nobody_drained_or_changed() {
    let fleet = |text: &str| {
        format!("{SERVICE}[[files]]\npools = ['web']\npath = '/etc/app'\ncontent = '{text}'\nrestart = 'app'")
    };
    let mut sim = Sim::converged(&fleet("one"), &[("lb", 2), ("web", 2)]);
    sim.puppet("lb-1").balancer.connections = 1;
    sim.apply(&fleet("two"));
    sim.advance(5);
    assert!(sim.waits_for().starts_with("web-1: draining: 1 connection(s) from lb-1"), "{}", sim.waits_for());
    sim.act(|engine, now| engine.abort(&author(), now)).unwrap();
    sim.advance(5);
    assert!(!is_spared(&sim, 2) && sim.names(|puppet| puppet.history.len() > 1).is_empty());
}

#[test]
fn a_pool_reboots_node_by_node_with_the_holder_last_and_stops_at_one_that_stays_away() {
    let mut sim = Sim::converged(SERVICE, &[("lb", 3)]);
    let ids: Vec<_> = sim.puppets.iter().map(|puppet| puppet.id.clone()).collect();
    sim.act(|engine, now| engine.reboot(&ids, &author(), now)).unwrap();
    for name in ["lb-2", "lb-3", "lb-1"] {
        sim.until("a reboot", |sim| sim.puppets.iter().any(|puppet| !puppet.powered));
        sim.restart();
        sim.advance(100);
        assert_eq!(sim.names(|puppet| !puppet.powered), [name]);
        assert!(sim.puppet(name).balancer.is_draining && sim.holders_of("front").len() == 1);
        sim.puppet(name).powered = true;
    }
    sim.advance(20);
    assert!(sim.engine.world.seen.in_upkeep.is_empty() && sim.puppets.iter().all(|puppet| puppet.boots == 1));

    sim.act(|engine, now| engine.reboot(&ids, &author(), now)).unwrap();
    sim.advance(1000);
    assert_eq!(sim.names(|puppet| puppet.boots == 2), ["lb-1"]);
    let step = &sim.node("lb-3").upkeep.reboot.as_ref().unwrap().step;
    assert_eq!(*step, RebootStep::Failed("it was left alone, because the reboot of lb-1 failed".into()));
}

#[test]
fn nodes_that_leave_are_drained_and_stop_before_they_are_dismissed() {
    let mut sim = Sim::converged(SERVICE, &[("lb", 3), ("web", 1)]);
    sim.puppet("lb-1").balancer.connections = 1;
    let proposal = sim.proposal("[pools.other]");
    sim.submit(proposal, None, false, true).unwrap();
    sim.until("all to leave", |sim| sim.engine.world.nodes.is_empty());
    assert!(sim.puppets.iter().all(|puppet| puppet.dismissed.is_some() && puppet.balancer.instances.is_empty()));
    assert_eq!(sim.trail().matches("is drained before it leaves").count(), 4);
}

#[test]
fn a_holder_is_not_rebooted_if_its_backup_dies_during_the_drain() {
    let mut sim = Sim::converged(SERVICE, &[("lb", 2)]);
    let holder = [sim.node("lb-1").id.clone()];
    sim.act(|engine, now| engine.reboot(&holder, &author(), now)).unwrap();
    sim.puppet("lb-2").powered = false;
    sim.advance(1000);
    assert!(sim.puppet("lb-1").boots == 0 && sim.engine.world.seen.in_upkeep.is_empty(), "{}", sim.trail());
}

#[test]
fn a_holder_whose_restart_waits_for_a_backup_still_gets_its_backends_and_its_peers() {
    let fleet = format!(
        "{SERVICE}[[files]]\npools = ['lb']\npath = '/etc/app'\ntemplate = 't'\nrestart = 'app'\n--- t\n{{{{ pools.web | length }}}}"
    );
    let mut sim = Sim::converged(&fleet, &[("lb", 2), ("web", 1)]);
    sim.puppet("lb-2").powered = false;
    sim.advance(5);
    sim.join("web", "x86_64");
    sim.advance(30);
    assert!(drain(&mut sim, "web-1") < 5 && is_spared(&sim, 2));
    assert_eq!(sim.puppet("lb-1").app, "1");
    sim.restart();
    sim.advance(60);
    assert_eq!(sim.puppet("lb-1").app, "1");
    sim.puppet("lb-2").powered = true;
    sim.until("its restart", |sim| sim.names(|puppet| puppet.app == "2").len() == 2);
}
