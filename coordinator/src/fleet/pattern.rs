//! A pool's pattern for hostnames, such as `lb-{index}`.

use muster_shared::names::{BadName, Hostname};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pattern(String);

/// What a pattern's placeholders stand for.
#[derive(Debug, Clone, Copy)]
pub struct Slots<'a> {
    pub pool: &'a str,
    pub zone: &'a str,
    /// The lowest number that was free in the pool, from 1.
    pub index: u32,
    /// Counts through the whole fleet, and is never used twice.
    pub serial: u64,
}

const PLACEHOLDERS: [&str; 4] = ["{pool}", "{zone}", "{index}", "{serial}"];

impl Pattern {
    pub fn new(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let rest = PLACEHOLDERS.iter().fold(text.clone(), |rest, placeholder| rest.replace(placeholder, ""));
        if rest.contains(['{', '}']) {
            return Err(format!("a hostname can hold only these placeholders: {}", PLACEHOLDERS.join(", ")));
        }
        Ok(Self(text))
    }

    /// For a machine that has no usable name of its own.
    pub fn fallback() -> Self {
        Self("{pool}-{index}".to_owned())
    }

    pub fn uses(&self, placeholder: &str) -> bool {
        self.0.contains(placeholder)
    }

    pub fn expand(&self, slots: Slots<'_>) -> Result<Hostname, BadName> {
        let label = |name: &str| name.to_ascii_lowercase().replace(['_', '.'], "-");
        let values = [label(slots.pool), label(slots.zone), slots.index.to_string(), slots.serial.to_string()];
        PLACEHOLDERS
            .iter()
            .zip(values)
            .fold(self.0.clone(), |name, (slot, value)| name.replace(slot, &value))
            .try_into()
    }
}
