//! The chaos run: faults from a seed on a coordinator and 20 confined agents, with the nine rules checked throughout.
//!
//! It needs root. `MUSTER_CHAOS_SEED` and `MUSTER_CHAOS_FAULTS` choose the run; docs/disks.md has more.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod faults;
mod fleet;
mod look;
mod rules;
mod run;
mod sabotage;
mod site;

const NODES: usize = 20;
/// The first nodes are the peers of a VIP.
const PEERS: usize = 3;

fn name(node: usize) -> String {
    format!("node-{node:02}")
}

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

#[test]
fn the_rules_hold_under_random_faults_and_the_fleet_converges_and_falls_idle() {
    let (seed, count) = (setting("MUSTER_CHAOS_SEED", 1), setting("MUSTER_CHAOS_FAULTS", 60));
    run::run(seed, &faults::plan(seed, count as usize));
}
