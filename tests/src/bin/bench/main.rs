//! Measures Muster, each figure beside its baseline. `scripts/bench` runs it, and `docs/benchmarks.md` has the method.
#![allow(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

mod exports;
mod footprint;
mod offline;
mod options;
mod peers;
mod planning;
mod plot;
mod report;
mod scale;
mod table;
mod takeover;
mod upgrade;
mod usage;
mod vips;

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::{Instant, SystemTime};

use anyhow::{Context, ensure};
use muster_shared::durable;
use muster_tests::Build;

use options::Options;
use report::Report;
use table::{Table, Taken};

type Part = (&'static str, fn(&Build, &Table, &Options));

const PARTS: &[Part] = &[
    ("footprint", footprint::measure),
    ("offline", |build, table, _| offline::measure(build, table)),
    ("peers", peers::measure),
    ("upgrade", |build, table, options| upgrade::measure(&options.old_build(), build, table)),
    ("exports", |build, table, options| exports::measure(build, table, options.thorough)),
    ("vips", |build, table, options| vips::measure(build, table, options.thorough)),
    ("scale", |build, table, options| scale::measure(build, table, options.thorough)),
    ("planning", |build, table, _| planning::measure(build, table)),
    ("takeover", |build, table, options| takeover::measure(build, table, options.thorough)),
    ("saturation", |build, table, _| vips::saturate(build, table)),
];
/// It keeps every core busy for ten minutes.
const ONLY_IF_NAMED: &str = "saturation";

fn main() -> ExitCode {
    match Options::parse(std::env::args().skip(1)).and_then(|options| run(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn chosen(options: &Options) -> anyhow::Result<Vec<&'static Part>> {
    if options.parts.is_empty() && !options.update {
        return Ok(PARTS.iter().filter(|(name, _)| *name != ONLY_IF_NAMED).collect());
    }
    let names: Vec<&str> = PARTS.iter().map(|(name, _)| *name).collect();
    let find = |wanted: &String| {
        let part = PARTS.iter().find(|(name, _)| name == wanted);
        part.with_context(|| format!("there is no part {wanted}; the parts are {}", names.join(", ")))
    };
    options.parts.iter().map(find).collect()
}

fn run(options: &Options) -> anyhow::Result<()> {
    let parts = chosen(options)?;
    if options.list {
        parts.iter().for_each(|(name, _)| println!("{name}"));
        return Ok(());
    }
    let mut report =
        if options.update { Report::read(&options.output.with_extension("json"))? } else { Report::empty() };
    let (date, load) = (humantime::format_rfc3339_seconds(SystemTime::now()), usage::load());
    let mut failed = Vec::new();
    for (name, measure) in &parts {
        let (build, start) = (options.build(), Instant::now());
        let table = Table::new(Taken {
            part: name.to_string(),
            commit: options.commit.as_deref().unwrap_or(build.commit()).to_owned(),
            date: date.to_string(),
            hardware: usage::hardware(),
            profile: if cfg!(debug_assertions) { "debug" } else { "release" }.to_owned(),
            load,
            versions: Default::default(),
        });
        eprintln!("Measuring {name}");
        let is_whole = catch_unwind(AssertUnwindSafe(|| measure(&build, &table, options))).is_ok();
        eprintln!("{name} took {} s\n", start.elapsed().as_secs());
        failed.extend((!is_whole).then_some(*name));
        report.update(name, table.into_rows(), is_whole);
        // After each part, so that an interrupted run loses only one.
        save(&report, options)?;
    }
    if parts.is_empty() {
        save(&report, options)?;
    }
    print!("{}", report.markdown());
    eprintln!("\nWrote {}.{{json,md,svg}}", options.output.with_extension("").display());
    ensure!(failed.is_empty(), "not every part ran to its end; try again with --update {}", failed.join(" "));
    Ok(())
}

fn save(report: &Report, options: &Options) -> anyhow::Result<()> {
    let plot = options.output.with_extension("svg");
    let earlier = fs::read_to_string(options.output.with_extension("md")).unwrap_or_default();
    let page = report.page(&plot.file_name().unwrap_or_default().to_string_lossy(), &earlier);
    for (ending, text) in [("json", report.json()), ("md", page), ("svg", plot::svg(report))] {
        let path = options.output.with_extension(ending);
        // Replaced whole: an earlier run may have been root's, and this one may be interrupted.
        let made = path.parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| durable::replace(&path, text.as_bytes(), 0o644))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
