//! The records that a node publishes for other nodes, and their limits.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::desired::{Command, ResourceKey};
use crate::names::NodePath;
use crate::text;

pub const MAX_RECORDS: usize = 1000;
pub const MAX_KIND: usize = 128;
pub const MAX_NAME: usize = 1024;
pub const MAX_VALUE: usize = 64 << 10;
/// Kinds, names and values together.
pub const MAX_SET: usize = 512 << 10;

/// All of its text is the node's, and untrusted.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Record {
    pub kind: String,
    pub name: String,
    pub value: String,
}

/// A record that the fleet file asks a node to publish.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportSpec {
    pub kind: String,
    pub name: String,
    pub source: ExportSource,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExportSource {
    Value(String),
    File(NodePath),
    Command { command: Command, interval: Duration },
}

impl ExportSpec {
    pub fn key(&self) -> ResourceKey {
        format!("export:{}/{}", self.kind, self.name)
    }

    pub fn record(&self, value: String) -> Record {
        Record { kind: self.kind.clone(), name: self.name.clone(), value }
    }
}

impl Record {
    pub fn check(&self) -> Result<(), String> {
        let Self { kind, name, value } = self;
        if kind.is_empty() {
            return Err("the kind of an export cannot be empty".to_owned());
        }
        if kind.contains(|c: char| c.is_control() || c.is_whitespace() || c == '/') {
            return Err(format!("the kind {:?} has a space, a slash or a control character", text::clip(kind, 60)));
        }
        let parts = [("kind", kind, MAX_KIND), ("name", name, MAX_NAME), ("value", value, MAX_VALUE)];
        match parts.into_iter().find(|(_, text, most)| text.len() > *most) {
            Some((part, text, most)) => {
                Err(format!("the {part} of an export can have {most} bytes, and this has {}", text.len()))
            }
            None => Ok(()),
        }
    }
}

/// Whether these records, sorted, can be one node's whole set.
pub fn check_set(records: &[Record]) -> Result<(), String> {
    if records.len() > MAX_RECORDS {
        return Err(format!("a node can export {MAX_RECORDS} records, and this would be {}", records.len()));
    }
    records.iter().try_for_each(Record::check)?;
    let size: usize = records.iter().map(|record| record.kind.len() + record.name.len() + record.value.len()).sum();
    if size > MAX_SET {
        return Err(format!("a node's exports can have {MAX_SET} bytes together, and these would have {size}"));
    }
    if !records.is_sorted_by(|a, b| (&a.kind, &a.name) < (&b.kind, &b.name)) {
        return Err("the records are out of order, or two have one kind and name".to_owned());
    }
    Ok(())
}
