//! Which exported records to take, and where to collect them.

use std::collections::BTreeSet;

use muster_shared::desired::FileSpec;
use serde::{Deserialize, Serialize};

use super::Selector;

/// A record must match every part that is not empty.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExportFilter {
    pub kinds: BTreeSet<String>,
    pub pools: BTreeSet<String>,
    pub nodes: BTreeSet<String>,
    pub names: BTreeSet<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Collect {
    pub select: Selector,
    pub from: ExportFilter,
    /// What each file is like. Its path is the directory.
    pub like: FileSpec,
    pub suffix: String,
}
