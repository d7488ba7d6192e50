//! The planner's promises, under random fleets, changes, failures and restarts.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::sim::{Sim, author, binary};
use crate::engine::Proposal;
use crate::plan::standing::{self, Stage};

#[derive(Debug, Clone)]
struct Machine {
    pool: &'static str,
    arch: &'static str,
    vip: Option<u8>,
    latency: u64,
}

#[derive(Debug, Clone)]
enum Happening {
    Apply { fate: &'static str, commit: &'static str },
    Power(usize),
    Sickness(usize),
    Failover(u8),
    Restart,
    Pause,
    Resume,
    Abort,
    Freeze(bool),
    Rollback,
}

fn machines() -> impl Strategy<Value = Vec<Machine>> {
    let pool = prop::sample::select(&["web", "web", "db"][..]);
    let arch = prop::sample::select(&["x86_64", "x86_64", "aarch64"][..]);
    let machine = (pool, arch, prop::option::weighted(0.4, 1..3u8), 1..5u64);
    prop::collection::vec(machine.prop_map(|(pool, arch, vip, latency)| Machine { pool, arch, vip, latency }), 1..14)
}

fn happenings() -> impl Strategy<Value = Vec<(Happening, u64)>> {
    let fates = &["", "", "", "breaks", "breaks@db", "breaks@aarch64", "invalid", "invalid@web", "cuts", "cuts@db"][..];
    let commits = &["one", "one", "two", "bad"][..];
    let happening = prop_oneof![
        6 => (prop::sample::select(fates), prop::sample::select(commits)).prop_map(|(fate, commit)| Happening::Apply { fate, commit }),
        4 => (0..14usize).prop_map(Happening::Power),
        1 => (0..14usize).prop_map(Happening::Sickness),
        1 => (1..3u8).prop_map(Happening::Failover),
        2 => Just(Happening::Restart),
        1 => prop::sample::select(vec![Happening::Pause, Happening::Resume, Happening::Abort, Happening::Rollback]),
        1 => any::<bool>().prop_map(Happening::Freeze),
    ];
    prop::collection::vec((happening, prop_oneof![0..6u64, 0..60u64]), 1..16)
}

fn fleet(waves: &str, app: &str, commit: &str) -> String {
    format!(
        "agent.commit = '{commit}'\nrollout.waves = {waves}\n[pools.web]\n[pools.db]\nmax_unavailable = 2\n\
         [[files]]\npath = '/etc/app'\ncontent = '{app}'\nrestart = 'app'\n[[checks]]\nname = 'app'\ntcp = 'localhost:1'"
    )
}

/// Moves the clock, and checks the two promises after each second. `excused` are the nodes that were ever sick: a
/// change that breaks them cannot be told from their sickness.
fn watch(sim: &mut Sim, seconds: u64, excused: &BTreeSet<usize>) {
    for _ in 0..=seconds {
        let mut broken: BTreeMap<u64, BTreeSet<u32>> = BTreeMap::new();
        let mut in_flight = BTreeSet::new();
        for (at, puppet) in sim.puppets.iter().enumerate() {
            // A node that was switched off while it was broken is out of anybody's reach.
            let is_broken = puppet.suffers(&puppet.app, "cuts")
                || (puppet.suffers(&puppet.app, "breaks") && puppet.session.is_some());
            if is_broken && !excused.contains(&at) {
                let (revision, wave) =
                    puppet.brought_by.unwrap_or_else(|| panic!("a node was broken outside any wave:\n{}", sim.trail()));
                broken.entry(revision).or_default().insert(wave);
            }
            if let Some((vip, _)) = puppet.vrrp.filter(|_| puppet.is_in_flight() && puppet.powered) {
                assert!(in_flight.insert(vip), "two peers of VIP {vip} are in flight:\n{}", sim.trail());
            }
        }
        for (revision, waves) in broken {
            assert!(waves.len() == 1, "revision {revision} has broken {} waves:\n{}", waves.len(), sim.trail());
        }
        sim.advance(1);
    }
}

fn play(machines: &[Machine], waves: &str, happenings: &[(Happening, u64)]) {
    let mut sim = Sim::new();
    for (stamp, blob) in
        ["one", "two", "bad"].into_iter().flat_map(|commit| ["x86_64", "aarch64"].map(|arch| binary(commit, arch)))
    {
        sim.act(|engine, now| engine.add_release(stamp, blob, &author(), now));
    }
    sim.apply(&fleet(waves, "first", "one"));
    let mut held = BTreeSet::new();
    for machine in machines {
        let puppet = sim.join(machine.pool, machine.arch);
        (puppet.vrrp, puppet.latency) = (machine.vip.map(|vip| (vip, held.insert(vip))), machine.latency);
    }
    sim.advance(40);

    let mut excused = BTreeSet::new();
    for (number, (happening, seconds)) in happenings.iter().enumerate() {
        match *happening {
            Happening::Apply { fate, commit } => _ = sim.apply(&fleet(waves, &format!("{fate} v{number}"), commit)),
            Happening::Power(at) => sim.puppets[at % machines.len()].powered ^= true,
            Happening::Sickness(at) => {
                sim.puppets[at % machines.len()].sick ^= true;
                excused.insert(at % machines.len());
            }
            Happening::Failover(vip) => {
                let mut peers: Vec<_> =
                    sim.puppets.iter_mut().filter_map(|p| p.vrrp.as_mut().filter(|(own, _)| *own == vip)).collect();
                let next = peers.iter().position(|(_, master)| *master).map_or(0, |at| (at + 1) % peers.len());
                peers.iter_mut().enumerate().for_each(|(at, peer)| peer.1 = at == next);
            }
            Happening::Restart => sim.restart(),
            Happening::Pause => drop(sim.act(|engine, now| engine.pause(&author(), now))),
            Happening::Resume => drop(sim.act(|engine, now| engine.resume(&author(), now))),
            Happening::Abort => drop(sim.act(|engine, now| engine.abort(&author(), now))),
            Happening::Freeze(frozen) => sim.act(|engine, now| engine.set_frozen(frozen, &author(), now)),
            Happening::Rollback => drop(sim.submit(Proposal::Rollback(None), None, false, false)),
        }
        watch(&mut sim, *seconds, &excused);
    }

    sim.puppets.iter_mut().for_each(|puppet| (puppet.powered, puppet.sick) = (true, false));
    sim.act(|engine, now| engine.set_frozen(false, &author(), now));
    watch(&mut sim, 90, &excused);
    let last = fleet(waves, "last", "two");
    sim.apply(&last);
    let converged = |sim: &Sim| {
        let world = &sim.engine.world;
        world.transit.wave.is_none()
            && world.nodes.values().all(|node| standing::standing(world, node).stage == Stage::Converged)
    };
    for _ in 0..100 {
        if !converged(&sim) {
            watch(&mut sim, 10, &excused);
        }
    }
    assert!(converged(&sim), "it ended {} and waits for {:?}:\n{}", sim.state(), sim.engine.wait, sim.trail());
    assert!(sim.puppets.iter().all(|puppet| puppet.app == "last" && puppet.commit.as_str() == "two"));
    assert_eq!(sim.plan(&last).changes, []);
}

/// `PROPTEST_CASES` asks for a longer run.
fn config() -> Config {
    let cases = std::env::var("PROPTEST_CASES").ok().and_then(|cases| cases.parse().ok()).unwrap_or(64);
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn one_wave_at_most_is_broken_peers_never_fly_together_and_the_fleet_converges(
        machines in machines(),
        waves in prop::sample::select(&["[1, '10%', '100%']", "[1]", "[2, '50%']", "['100%']"][..]),
        happenings in happenings(),
    ) {
        play(&machines, waves, &happenings);
    }
}
