//! The rows of one or more runs: kept as JSON, and shown as Markdown.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::table::{Named, Row};

const FORMAT: u32 = 1;
const BEGIN: &str = "<!-- scripts/bench writes what follows -->";
const END: &str = "<!-- scripts/bench writes up to here -->";
const HEAD: &str = "| Figure | Measured | Target | Baseline |\n|---|---|---|---|\n";

/// Muster's targets in their order: the id of each row, and its name for as long as no run has measured it.
pub const TARGETS: &[(&str, &str)] = &[
    ("agent-binary", "Agent binary, static and stripped"),
    ("agent-idle-memory", "Agent memory when idle"),
    ("agent-peak-memory", "Agent memory while taking a 1 GiB file"),
    ("agent-idle-cpu", "Agent CPU when idle"),
    ("apply-20", "`apply --at-once` of a 1 KiB file to 20 nodes"),
    ("apply-10000", "`apply --at-once` of a 1 KiB file to 10,000 nodes that only answer"),
    ("coordinator-memory-10000", "Coordinator memory with 10,000 nodes"),
    ("coordinator-idle-10000", "Coordinator CPU with 10,000 idle nodes"),
    ("reconnect-10000", "10,000 nodes back after a coordinator restart"),
    ("repair", "A file changed by hand is put back"),
    ("offline", "A dead node is shown as offline"),
    ("upgrade-gap", "Gap in a node's reports during its upgrade"),
    ("vip-cut", "VIP outage when its holder's cable is cut"),
    ("vip-cut-quick", "VIP outage on a cut cable, with adverts each 20 ms"),
    ("vip-handover", "VIP outage on a planned handover"),
    ("failed-in-upgrade", "Requests failed during an agent upgrade"),
    ("failed-in-changes", "Requests failed during config changes"),
];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    format: u32,
    rows: Vec<Row>,
}

impl Report {
    pub fn empty() -> Self {
        Self { format: FORMAT, rows: Vec::new() }
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let report: Self = serde_json::from_slice(&std::fs::read(path)?)?;
            ensure!(report.format == FORMAT, "it has format {}, not {FORMAT}", report.format);
            Ok(report)
        };
        read().with_context(|| format!("cannot read the earlier run {}; measure without --update", path.display()))
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap() + "\n"
    }

    pub fn row(&self, id: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.id == id)
    }

    /// A part that ran to its end replaces all its earlier rows. One that failed replaces only those that it reached.
    pub fn update(&mut self, part: &str, rows: Vec<Row>, is_whole: bool) {
        let place = self.rows.iter().position(|old| old.taken.part == part).unwrap_or(self.rows.len());
        self.rows.retain(|old| !(is_whole && old.taken.part == part) && rows.iter().all(|new| new.id != old.id));
        let later = self.rows.split_off(place.min(self.rows.len()));
        self.rows.extend(rows.into_iter().chain(later));
    }

    /// The plot in the file of this name, and the tables. What an earlier page has around them is kept.
    pub fn page(&self, plot: &str, earlier: &str) -> String {
        let around = earlier.split_once(BEGIN).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
        let (before, after) = around.unwrap_or(("# Results\n\n", "\n"));
        format!(
            "{before}{BEGIN}\n\n![Muster beside its baselines, as in the first table]({plot})\n\n\
             Times are medians, and misses are bold.\n\n{}\n{END}{after}",
            self.markdown()
        )
    }

    pub fn markdown(&self) -> String {
        let target = |(id, name): &(&str, &str)| self.row(id).map_or(format!("| {name} | not measured | | |"), line);
        let targets: Vec<String> = TARGETS.iter().map(target).collect();
        let is_other = |row: &&Row| TARGETS.iter().all(|(id, _)| row.id != *id);
        let others: Vec<String> = self.rows.iter().filter(is_other).map(line).collect();
        let mut text = format!("## Targets\n\n{HEAD}{}\n", targets.join("\n"));
        if !others.is_empty() {
            text += &format!("\n## Other figures\n\n{HEAD}{}\n", others.join("\n"));
        }
        text + "\n## Taken\n\n" + &self.circumstances()
    }

    fn circumstances(&self) -> String {
        let mut runs: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
        let mut versions = BTreeSet::new();
        for taken in self.rows.iter().map(|row| &row.taken) {
            let run = format!(
                "{}, commit {}, {} build, load {} before, on {}",
                taken.date, taken.commit, taken.profile, taken.load, taken.hardware
            );
            runs.entry(run).or_default().insert(&taken.part);
            versions.extend(taken.versions.iter().map(|(program, version)| format!("{program} {version}")));
        }
        let run = |(run, parts): (String, BTreeSet<&str>)| format!("- {run}: {}\n", Vec::from_iter(parts).join(", "));
        let mut text: String = runs.into_iter().map(run).collect();
        if !versions.is_empty() {
            text += &format!("- With {}\n", Vec::from_iter(versions).join(", "));
        }
        text
    }
}

pub fn line(row: &Row) -> String {
    let named = |named: &Named| format!("{}: {}", named.name, named.value);
    let measured = if row.is_missed() { format!("**{}, missed**", row.measured) } else { row.measured.to_string() };
    let measured: Vec<String> = [measured].into_iter().chain(row.also.iter().map(named)).collect();
    let baselines: Vec<String> = row.baselines.iter().map(named).collect();
    let target = row.target.as_ref().map_or("", |target| &target.text);
    format!("| {} | {} | {target} | {} |", row.figure, measured.join("; "), baselines.join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::{Table, Taken, Value};

    fn run(report: &mut Report, part: &str, commit: &str, ids: &[&str], is_whole: bool) {
        let table = Table::new(Taken { part: part.into(), commit: commit.into(), ..Taken::default() });
        for &id in ids {
            table.add(Row::new(id, id, Value::millis(120)).at_most(Value::millis(100)).baseline("b", Value::count(1)));
        }
        report.update(part, table.into_rows(), is_whole);
    }

    #[test]
    fn a_later_run_replaces_only_what_it_measured() {
        let mut report = Report::empty();
        run(&mut report, "one", "old", &["a", "gone"], true);
        run(&mut report, "two", "old", &["b", "c"], true);
        run(&mut report, "three", "old", &["d"], true);
        let mut report: Report = serde_json::from_str(&report.json()).unwrap();

        run(&mut report, "one", "new", &["a"], true);
        run(&mut report, "two", "new", &["b"], false);

        let rows: Vec<String> = report.rows.iter().map(|row| format!("{} {}", row.id, row.taken.commit)).collect();
        assert_eq!(rows, ["a new", "b new", "c old", "d old"]);
    }

    #[test]
    fn a_page_gets_new_figures_and_keeps_its_prose() {
        let mut report = Report::empty();
        let page = report.page("plot.svg", &format!("# Mine\n{BEGIN}stale{END}\nWhy.\n"));
        assert!(page.starts_with("# Mine\n") && page.ends_with("\nWhy.\n") && !page.contains("stale"), "{page}");
        assert_eq!(report.page("plot.svg", &page), page);
        run(&mut report, "one", "c", &["repair"], true);
        assert!(report.page("plot.svg", &page).contains("| repair |"));
    }

    #[test]
    fn misses_and_gaps_are_shown() {
        let mut report = Report::empty();
        run(&mut report, "one", "c", &["repair"], true);
        let text = report.markdown();
        assert!(text.contains("| repair | **120 ms, missed** | 100 ms | b: 1 |"), "{text}");
        assert_eq!(text.matches("not measured").count(), TARGETS.len() - 1);
    }
}
