//! `muster init` and `muster check`, which need no coordinator.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use super::output::{self, counted, remark, say};
use crate::fleet::{self, Bundle};

pub fn init(path: &Path, as_json: bool) -> Result<()> {
    let written = File::create_new(path).and_then(|mut file| file.write_all(include_bytes!("starter.toml")));
    let shown = path.display().to_string();
    written.with_context(|| format!("cannot create {shown}"))?;
    let sentence = format!("Wrote {shown}. Edit it, then run `muster apply {shown}`.");
    output::done(as_json, json!({ "path": shown, "created": true }), sentence)
}

/// Prints the warnings too.
pub fn load(path: &Path) -> Result<Bundle> {
    let bundle = fleet::load(path)?;
    if !bundle.warnings.is_empty() {
        remark(format!("{}\n", bundle.warnings));
    }
    Ok(bundle)
}

pub fn check(path: &Path, as_json: bool) -> Result<()> {
    let fleet = load(path)?.fleet;
    let pools = fleet.pools.len();
    let resources = fleet.entries.len() + fleet.collects.len() + fleet.host.settings.len() + fleet.host.firewall.len();
    output::show(as_json, &json!({ "fleet": fleet.name, "pools": pools, "resources": resources }), |_| {
        say(format!(
            "{} is valid: fleet {}, {}, {}.",
            path.display(),
            fleet.name,
            counted(pools, "pool"),
            counted(resources, "resource")
        ));
    })
}
