//! From a fleet file and the files that it names to a [`Bundle`], or to a list of what is wrong.

mod checks;
mod cloud;
mod entries;
mod exports;
mod files;
mod findings;
mod host;
mod includes;
mod machines;
mod pools;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod reader;
mod rollout;
mod selector;
mod services;
mod sources;
#[cfg(test)]
mod tests;
mod values;
#[cfg(test)]
mod variants;
mod vips;
mod webhooks;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use muster_shared::blob::{Blob, Hash};
use muster_shared::names::Hostname;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::limits::{MAX_FLEET_FILE, MAX_OF_A_NODE};
use super::{Fleet, NodeSettings, Policy, typed};
use findings::Findings;
use reader::{Item, Table};
pub use sources::Source;
use sources::Sources;
use values::{tags, vars};

pub const FORMAT: u32 = 1;

/// All that the coordinator needs to be given.
pub struct Bundle {
    pub fleet: Fleet,
    pub blobs: BTreeMap<Blob, Source>,
    pub secrets: BTreeMap<Hash, String>,
    /// Ready to print. Empty if there are none.
    pub warnings: String,
}

/// Every error in a fleet file, ready to print.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

pub fn load(path: &Path) -> Result<Bundle, Invalid> {
    let shown = path.display().to_string();
    let text = typed::read_text(path, MAX_FLEET_FILE)
        .map_err(|error| Invalid(format!("error: cannot read the fleet file {shown}: {error}")))?;
    parse(&shown, &text, Sources { base: path.parent().unwrap_or(Path::new("")).to_owned(), ..Sources::default() })
}

fn parse(shown: &str, text: &str, mut sources: Sources) -> Result<Bundle, Invalid> {
    let findings = Findings::default();
    let fleet = match DeTable::parse(text) {
        Ok(root) => {
            let root = Spanned::new(0..0, DeValue::Table(root.into_inner()));
            Item::new(&findings, "the fleet file", &root).table().and_then(|root| fleet(&root, &mut sources))
        }
        Err(error) => {
            let span = error.span().unwrap_or_default();
            findings.error(span.clone(), error.message(), syntax_help(text, span.start));
            None
        }
    };
    match (fleet, findings.render(shown, text)) {
        (Some(fleet), (errors, warnings)) if errors.is_empty() => {
            Ok(Bundle { fleet, blobs: sources.blobs, secrets: sources.secrets, warnings })
        }
        (_, (errors, _)) => Err(Invalid(errors)),
    }
}

/// Names the slips that TOML's own message does not.
fn syntax_help(text: &str, at: usize) -> &'static str {
    let start = text[..text.floor_char_boundary(at)].rfind('\n').map_or(0, |newline| newline + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let value = line.split_once('=').map_or("", |(_, value)| value.trim());
    if let Some(slip) = typed::slip(line) {
        slip
    } else if line.starts_with(';') || line.starts_with("//") {
        "a comment begins with #"
    } else if value.starts_with('"') && value.contains('\\') {
        "in double quotes a backslash begins an escape; use single quotes"
    } else if value.starts_with(char::is_alphanumeric) || value.starts_with('/') {
        "text, durations, addresses and modes go in double quotes; true and false are lower case"
    } else {
        ""
    }
}

fn fleet(root: &Table<'_>, sources: &mut Sources) -> Option<Fleet> {
    if let Some(item) = root.get("format")
        && item.number(1..=u32::MAX).is_some_and(|format| format != FORMAT)
    {
        item.reject(format!("this build of Muster reads format {FORMAT}"), "use a newer build");
    }
    let name = root.require("name", "\"prod\", above the first [table]").and_then(|item| item.parse());
    let domain = root.read("domain", Item::parse_lowercase);
    let agent = root.read("agent", Item::table);
    let commit = agent.as_ref().and_then(|agent| agent.read("commit", Item::parse));
    let trial_timeout = agent.as_ref().and_then(|agent| agent.get("trial_timeout")?.duration(Duration::from_secs(1)));
    let rollout = root.read("rollout", Item::table);
    let rollout = rollout.map_or_else(Policy::default, |table| rollout::policy(&table, &Policy::default()));
    let pools = pools::pools(root, &rollout, sources);
    let nodes = nodes(root);
    let selectable = selector::Selectable::new(&pools, &nodes);
    let entries = entries::entries(root, &selectable, sources);
    let collects = exports::collects(root, &selectable);
    let vips = vips::vips(root, &selectable, &entries, sources);
    let host = host::host(root, &selectable, &vips, &entries);
    let exec = agent.as_ref().and_then(|agent| agent.read("exec", Item::flag)).unwrap_or(true);
    let webhooks = webhooks::webhooks(root, sources);
    let vars = vars(root);
    // Every key is read by now. One that came after `name?` would be reported as unknown.
    let fleet = Fleet {
        name: name?,
        domain,
        commit,
        trial_timeout: trial_timeout.unwrap_or(Duration::from_secs(60)),
        rollout,
        vars,
        pools,
        nodes,
        entries,
        heaviest: Default::default(),
        collects,
        vips,
        host,
        webhooks,
        exec,
        templates: std::mem::take(&mut sources.templates),
        template_secrets: std::mem::take(&mut sources.template_secrets),
    };
    let heaviest = fleet.heaviest();
    if heaviest > MAX_OF_A_NODE {
        let why = format!("one node could get {heaviest} files and other resources, and can have {MAX_OF_A_NODE}");
        root.get("files")
            .as_ref()
            .unwrap_or(root.item())
            .reject(why, "deliver a large tree as a package or an archive");
    }
    Some(fleet)
}

fn nodes(root: &Table<'_>) -> BTreeMap<Hostname, NodeSettings> {
    let mut nodes = BTreeMap::new();
    for item in root.named("nodes") {
        let Some(table) = item.table() else { continue };
        let settings = NodeSettings { tags: tags(&table), vars: vars(&table) };
        match item.key().to_ascii_lowercase().parse() {
            Ok(name) if nodes.contains_key(&name) => item.reject(format!("node {name} is listed twice"), ""),
            Ok(name) => drop(nodes.insert(name, settings)),
            Err(error) => item.reject(error, ""),
        }
    }
    nodes
}
