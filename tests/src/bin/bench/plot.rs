//! The targets that have baselines, as an SVG with one bar chart for each.

use crate::report::{Report, TARGETS};
use crate::table::{Row, Unit, Value};

const COLUMNS: usize = 2;
const MARGIN: f64 = 20.0;
const PANEL: f64 = 500.0;
/// Where a panel's names end, and where its bars begin. The values stand between.
const NAMES: f64 = 124.0;
const START: f64 = 250.0;
const BARS: f64 = 170.0;
const LINE: f64 = 22.0;

/// It has a background of its own, because a page's theme need not be the one that the browser prefers.
const STYLE: &str = "\
text { font: 12px sans-serif; fill: #1f2328 } .title { font-weight: bold } .page { fill: #ffffff }
.ours { fill: #0969da } .missed { fill: #bc4c00 } .theirs { fill: #8c959f } .target { stroke: #1f2328; stroke-width: 2 }
@media (prefers-color-scheme: dark) {
text { fill: #e6edf3 } .page { fill: #0d1117 }
.ours { fill: #4493f8 } .missed { fill: #f0883e } .theirs { fill: #6e7681 } .target { stroke: #e6edf3 }
}";

pub fn svg(report: &Report) -> String {
    let rows = TARGETS.iter().filter_map(|(id, _)| report.row(id));
    let rows: Vec<&Row> = rows.filter(|row| row.measured.unit != Unit::Count && bars(row).len() > 1).collect();
    let (mut body, mut top) = (String::new(), MARGIN);
    for side_by_side in rows.chunks(COLUMNS) {
        for (column, row) in side_by_side.iter().enumerate() {
            let left = MARGIN + column as f64 * PANEL;
            body += &format!("<g transform=\"translate({left} {top})\">\n{}</g>\n", panel(row));
        }
        top += LINE * (2 + side_by_side.iter().map(|row| bars(row).len()).max().unwrap_or(0)) as f64;
    }
    let key = "Shorter is better. The upright line is Muster's target. Times are medians, but one slow sample misses a limit.";
    body += &text(MARGIN, top, "", key);
    let (width, height) = (2.0 * MARGIN + COLUMNS as f64 * PANEL, top + LINE + MARGIN / 2.0);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
         role=\"img\">\n<title>Muster beside its baselines</title>\n<style>\n{STYLE}\n</style>\n\
         <rect class=\"page\" width=\"{width}\" height=\"{height}\" rx=\"6\"/>\n{body}</svg>\n"
    )
}

/// Muster's first.
fn bars(row: &Row) -> Vec<(&str, Value)> {
    let baselines = row.baselines.iter().map(|baseline| (baseline.name.as_str(), baseline.value));
    [("Muster", row.measured)].into_iter().chain(baselines).filter(|bar| bar.1.unit == row.measured.unit).collect()
}

fn panel(row: &Row) -> String {
    let (bars, limit) = (bars(row), row.target.as_ref().map(|target| target.limit));
    let longest = bars.iter().map(|(_, value)| value.amount).chain(limit).fold(f64::MIN_POSITIVE, f64::max);
    let length = |amount: f64| (BARS * amount / longest).max(1.0);
    let mut panel = text(0.0, 0.0, " class=\"title\"", &row.figure.replace('`', ""));
    for (index, (name, value)) in bars.iter().enumerate() {
        let (top, end) = (LINE * (index + 1) as f64, length(value.amount));
        let (class, verdict) = match index {
            0 if row.is_missed() => ("missed", "missed"),
            0 => ("ours", "met"),
            _ => ("theirs", ""),
        };
        panel += &text(NAMES, top, " text-anchor=\"end\"", name);
        panel += &text(START - 8.0, top, " text-anchor=\"end\"", &value.unit.show(value.amount));
        panel += &format!("<rect class=\"{class}\" x=\"{START}\" y=\"{top}\" width=\"{end:.1}\" height=\"15\"/>\n");
        if let Some(limit) = limit.filter(|_| index == 0).map(length) {
            panel += &format!("<path class=\"target\" d=\"M{:.1} {}v21\"/>\n", START + limit, top - 3.0);
            panel += &text(START + end.max(limit) + 6.0, top, "", verdict);
        }
    }
    panel
}

fn text(x: f64, top: f64, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x:.1}\" y=\"{}\"{attributes}>{words}</text>\n", top + 12.0)
}
