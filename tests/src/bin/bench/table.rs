//! What the parts record: figures, each with its target and its baselines.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Bytes,
    Seconds,
    PercentOfCore,
    Percent,
    Count,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Value {
    /// The median, if there are several samples.
    pub amount: f64,
    pub unit: Unit,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worst: Option<f64>,
    /// How many samples there are, or of how many things a count is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub of: Option<u64>,
}

impl Value {
    fn new(amount: f64, unit: Unit) -> Self {
        Self { amount, unit, worst: None, of: None }
    }

    pub fn bytes(bytes: u64) -> Self {
        Self::new(bytes as f64, Unit::Bytes)
    }

    pub fn time(time: Duration) -> Self {
        Self::new(time.as_secs_f64(), Unit::Seconds)
    }

    pub fn millis(millis: u64) -> Self {
        Self::time(Duration::from_millis(millis))
    }

    /// The median and the worst. Of two in the middle, the median is the longer.
    pub fn times(times: impl IntoIterator<Item = Duration>) -> Self {
        let mut times: Vec<Duration> = times.into_iter().collect();
        times.sort();
        let worst = times.last().expect("there are no samples").as_secs_f64();
        Self { worst: Some(worst), of: Some(times.len() as u64), ..Self::time(times[times.len() / 2]) }
    }

    pub fn cpu(used: Duration, over: Duration) -> Self {
        Self::new(100.0 * used.div_duration_f64(over), Unit::PercentOfCore)
    }

    pub fn percent(percent: f64) -> Self {
        Self::new(percent, Unit::Percent)
    }

    pub fn count(count: u64) -> Self {
        Self::new(count as f64, Unit::Count)
    }

    pub fn count_of(count: u64, total: u64) -> Self {
        Self { of: Some(total), ..Self::count(count) }
    }
}

/// Three significant digits, or all that stand before the point.
pub fn rounded(number: f64) -> String {
    let decimals = if number > 0.0 { (2.0 - number.log10().floor()).clamp(0.0, 6.0) as usize } else { 0 };
    let text = format!("{number:.decimals$}");
    if decimals > 0 { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}

impl Unit {
    pub fn show(self, amount: f64) -> String {
        let (divisor, suffix) = match self {
            Self::Bytes if amount >= 1e5 => (1e6, " MB"),
            Self::Bytes if amount >= 1e3 => (1e3, " kB"),
            Self::Bytes => (1.0, " B"),
            Self::Seconds if amount >= 1.0 => (1.0, " s"),
            Self::Seconds => (1e-3, " ms"),
            Self::PercentOfCore => (1.0, "% of a core"),
            Self::Percent => (1.0, "%"),
            Self::Count => (1.0, ""),
        };
        rounded(amount / divisor) + suffix
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.unit.show(self.amount))?;
        match (self.worst, self.of) {
            (Some(worst), Some(of)) => write!(f, " (worst of {of}: {})", self.unit.show(worst)),
            (None, Some(of)) => write!(f, " of {of}"),
            _ => Ok(()),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub value: Value,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub text: String,
    /// In the unit of the row's value.
    pub limit: f64,
    pub met: bool,
}

/// A target as a part states it. One that names a baseline is worked out when the row is whole.
#[derive(Debug, Clone, PartialEq)]
enum Goal {
    AtMost(Value),
    AtMostTimes(f64, String),
    FasterThanAll(f64),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// It stays the same from run to run, whatever the figure's wording.
    pub id: String,
    pub figure: String,
    pub measured: Value,
    pub also: Vec<Named>,
    pub baselines: Vec<Named>,
    pub target: Option<Target>,
    #[serde(skip)]
    goal: Option<Goal>,
    pub taken: Taken,
}

/// The circumstances of a row. They stay with it when later runs replace others.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Taken {
    pub part: String,
    pub commit: String,
    pub date: String,
    pub hardware: String,
    /// Of the coordinator and the benchmark itself: "release" or "debug".
    pub profile: String,
    /// The load average over the minute before the run began.
    pub load: f64,
    pub versions: BTreeMap<String, String>,
}

impl Row {
    pub fn new(id: impl Into<String>, figure: impl Into<String>, measured: Value) -> Self {
        let (id, figure, taken) = (id.into(), figure.into(), Taken::default());
        Self { id, figure, measured, also: Vec::new(), baselines: Vec::new(), target: None, goal: None, taken }
    }

    /// No sample may be above `limit`.
    pub fn at_most(self, limit: Value) -> Self {
        Self { goal: Some(Goal::AtMost(limit)), ..self }
    }

    /// The median may be `factor` times that of the named baseline.
    pub fn at_most_times(self, factor: f64, baseline: &str) -> Self {
        Self { goal: Some(Goal::AtMostTimes(factor, baseline.to_owned())), ..self }
    }

    /// The median of the quickest baseline must be `factor` times this one.
    pub fn faster_than_all(self, factor: f64) -> Self {
        Self { goal: Some(Goal::FasterThanAll(factor)), ..self }
    }

    pub fn baseline(mut self, name: impl Into<String>, value: Value) -> Self {
        self.baselines.push(Named { name: name.into(), value });
        self
    }

    /// A further value of Muster's own, which is not judged.
    pub fn also(mut self, name: impl Into<String>, value: Value) -> Self {
        self.also.push(Named { name: name.into(), value });
        self
    }

    pub fn is_missed(&self) -> bool {
        self.target.as_ref().is_some_and(|target| !target.met)
    }

    fn judge(&self, goal: &Goal) -> Target {
        let Value { amount, worst, unit, .. } = self.measured;
        let comparable = |value: Value| {
            assert_eq!(value.unit, unit, "the target of {} has another unit than its value", self.id);
            value.amount
        };
        let (text, limit, judged) = match goal {
            Goal::AtMost(limit) => (limit.to_string(), comparable(*limit), worst.unwrap_or(amount)),
            Goal::AtMostTimes(factor, name) => {
                let baseline = self.baselines.iter().find(|baseline| baseline.name == *name);
                let base = comparable(baseline.unwrap_or_else(|| panic!("{} has no baseline {name}", self.id)).value);
                (format!("{factor} times {name} (it is {})", rounded(amount / base)), base * factor, amount)
            }
            Goal::FasterThanAll(factor) => {
                let best = self.baselines.iter().map(|baseline| comparable(baseline.value)).reduce(f64::min);
                let best = best.unwrap_or_else(|| panic!("{} has no baselines", self.id));
                (format!("{factor} times faster than each (it is {})", rounded(best / amount)), best / factor, amount)
            }
        };
        Target { text, limit, met: judged <= limit }
    }
}

/// The rows of one part.
pub struct Table {
    taken: Mutex<Taken>,
    rows: Mutex<Vec<Row>>,
}

impl Table {
    pub fn new(taken: Taken) -> Self {
        Self { taken: Mutex::new(taken), rows: Mutex::default() }
    }

    /// Notes another program's version in the rows that follow.
    pub fn version(&self, program: &str, version: &str) {
        self.taken.lock().unwrap().versions.insert(program.to_owned(), version.to_owned());
    }

    pub fn add(&self, mut row: Row) {
        row.target = row.goal.take().map(|goal| row.judge(&goal));
        row.taken = self.taken.lock().unwrap().clone();
        let is_new = self.rows.lock().unwrap().iter().all(|other| other.id != row.id);
        assert!(is_new, "there are two rows {}", row.id);
        eprintln!("{}", crate::report::line(&row));
        self.rows.lock().unwrap().push(row);
    }

    pub fn into_rows(self) -> Vec<Row> {
        self.rows.into_inner().unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(row: Row) -> Target {
        let table = Table::new(Taken::default());
        table.add(row);
        table.into_rows().remove(0).target.unwrap()
    }

    fn took(millis: &[u64]) -> Row {
        Row::new("id", "figure", Value::times(millis.iter().copied().map(Duration::from_millis)))
    }

    #[test]
    fn one_slow_sample_misses_a_limit() {
        assert!(judged(took(&[10, 100, 20]).at_most(Value::millis(100))).met);
        assert!(!judged(took(&[10, 101, 20]).at_most(Value::millis(100))).met);
    }

    #[test]
    fn a_ratio_is_of_medians_and_against_the_quickest_peer() {
        let peers = |row: Row| row.baseline("slow", Value::millis(9000)).baseline("quick", Value::millis(1000));
        assert!(judged(peers(took(&[10, 19, 500]).faster_than_all(50.0))).met);
        let missed = judged(peers(took(&[25]).faster_than_all(50.0)));
        assert_eq!((missed.met, missed.text.as_str()), (false, "50 times faster than each (it is 40)"));
        assert!(judged(peers(took(&[1900]).at_most_times(2.0, "quick"))).met);
        assert!(!judged(peers(took(&[2100]).at_most_times(2.0, "quick"))).met);
    }

    #[test]
    fn values_keep_three_digits() {
        let cpu = Value::cpu(Duration::from_micros(321), Duration::from_secs(1));
        let values = [Value::bytes(5_874_000), Value::millis(100), cpu, Value::count_of(0, 60638)];
        assert_eq!(values.map(|value| value.to_string()), ["5.87 MB", "100 ms", "0.0321% of a core", "0 of 60638"]);
        assert_eq!(took(&[1500, 20, 7]).measured.to_string(), "20 ms (worst of 3: 1.5 s)");
    }
}
