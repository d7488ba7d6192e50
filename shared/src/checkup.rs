//! What `muster doctor` and `muster-agent doctor` find, and how they print it.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// It works, but not as well as it could, or not for long.
    Warning,
    Fault,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Finding {
    pub subject: String,
    pub verdict: Verdict,
    pub message: String,
    /// What to do about it.
    pub next: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Checkup(pub Vec<Finding>);

impl Checkup {
    // One copy of this, and not one for each caller's types, keeps the agent small.
    fn add(&mut self, subject: &str, verdict: Verdict, message: &str, next: Option<&str>) {
        let (subject, message) = (subject.to_owned(), text::one_line(message));
        self.0.push(Finding { subject, verdict, message, next: next.map(str::to_owned) });
    }

    pub fn ok(&mut self, subject: &str, message: &str) {
        self.add(subject, Verdict::Ok, message, None);
    }

    pub fn warn(&mut self, subject: &str, message: &str, next: &str) {
        self.add(subject, Verdict::Warning, message, Some(next));
    }

    pub fn fault(&mut self, subject: &str, message: &str, next: &str) {
        self.add(subject, Verdict::Fault, message, Some(next));
    }

    /// Judges the bytes and inodes that are left for a state directory. `ample` is the room for its largest routine job.
    pub fn room(&mut self, bytes: u64, has_inodes: bool, ample: u64) {
        let (subject, message, next) =
            ("free space", format!("{} are free", text::bytes(bytes)), "make room on that disk");
        match bytes {
            _ if !has_inodes => self.fault(subject, "no inodes are left", next),
            ..0x10_0000 => self.fault(subject, &message, next),
            _ if bytes < ample => self.warn(subject, &message, next),
            _ => self.ok(subject, &message),
        }
    }

    pub fn has_fault(&self) -> bool {
        self.0.iter().any(|finding| finding.verdict == Verdict::Fault)
    }
}

impl Display for Checkup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { subject, verdict, message, next } in &self.0 {
            let mark = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Fault => "FAULT",
            };
            writeln!(f, "{mark:<8} {subject}: {message}")?;
            next.iter().try_for_each(|next| writeln!(f, "{:8} next: {next}", ""))?;
        }
        f.write_str(if self.has_fault() {
            "\nSomething is broken; begin with the first fault."
        } else {
            "\nNo fault was found."
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_judged_by_its_bytes_and_its_inodes() {
        let mut checkup = Checkup::default();
        for (bytes, has_inodes) in [(1 << 30, true), (2 << 20, true), (4096, true), (1 << 30, false)] {
            checkup.room(bytes, has_inodes, 64 << 20);
        }
        let verdicts: Vec<_> = checkup.0.iter().map(|finding| finding.verdict).collect();
        assert_eq!(verdicts, [Verdict::Ok, Verdict::Warning, Verdict::Fault, Verdict::Fault]);
    }
}
