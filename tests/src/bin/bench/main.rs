//! Measures a released agent against a real coordinator, each figure beside its baseline. `scripts/bench` runs it.
#![allow(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

mod footprint;
mod upgrade;

use std::path::PathBuf;
use std::time::Duration;

use muster_tests::Build;

fn main() {
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [old, new] = &paths[..] else { panic!("usage: bench OLD_AGENT NEW_AGENT") };
    let (old, new) = (Build::with_agent(old), Build::with_agent(new));

    println!("| Figure | Measured | Target | Baseline |\n|---|---|---|---|");
    upgrade::measure(&old, &new);
    footprint::measure(&new);
    println!("\nLoad average at the end: {}", std::fs::read_to_string("/proc/loadavg").unwrap().trim());
}

fn row(figure: &str, measured: &str, target: &str, baseline: &str) {
    println!("| {figure} | {measured} | {target} | {baseline} |");
}

fn megabytes(bytes: u64) -> String {
    format!("{:.2} MB", bytes as f64 / 1e6)
}

fn spread(mut times: Vec<Duration>) -> String {
    times.sort();
    let millis = |index: usize| times[index].as_secs_f64() * 1e3;
    format!("median {:.1} ms, worst {:.1} ms of {}", millis(times.len() / 2), millis(times.len() - 1), times.len())
}
