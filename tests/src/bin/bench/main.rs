//! Measures a released agent against a real coordinator, each figure beside its baseline. `scripts/bench` runs it.
#![allow(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

mod exports;
mod footprint;
mod upgrade;
mod vips;

use std::path::Path;
use std::time::Duration;

use muster_tests::Build;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [old, new, parts @ ..] = &arguments[..] else { panic!("usage: bench OLD_AGENT NEW_AGENT PART...") };
    let (old, new) = (Build::with_agent(Path::new(old)), Build::with_agent(Path::new(new)));

    println!("| Figure | Measured | Target | Baseline |\n|---|---|---|---|");
    for part in parts {
        match part.as_str() {
            "upgrade" => upgrade::measure(&old, &new),
            "footprint" => footprint::measure(&new),
            "exports" => exports::measure(&new),
            "vips" => vips::measure(&new),
            "saturation" => vips::saturate(&new),
            _ => panic!("there is no part {part}"),
        }
    }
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
