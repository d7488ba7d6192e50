//! `muster exports` and `muster render`.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use muster_shared::names::{Name, NodePath};
use muster_shared::text;

use super::apply;
use super::client::{Client, Unreachable};
use super::output::{self, remark, say, show};
use crate::api::exports::{ExportList, ExportView, ExportsQuery, RenderRequest};
use crate::engine::Shown;
use crate::fleet::ExportFilter;

/// A change that follows another this closely is part of a burst, which is shown when it pauses for as long.
/// In a burst, an agent sends its set once a second.
const LULL: Duration = Duration::from_millis(1200);
/// Or else this often.
const LONGEST_BURST: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
pub enum ExportsCommand {
    /// List the records, by node, kind and name
    List(Filter),
    /// Print the list now, and again when it has changed; with --json, one array a line
    Watch(Filter),
}

#[derive(Args)]
pub struct Filter {
    /// Only records of this kind; may be repeated, like the other filters
    #[arg(long)]
    kind: Vec<String>,
    /// Only those of this node
    #[arg(long)]
    node: Vec<String>,
    /// Only those of this pool's nodes
    #[arg(long)]
    pool: Vec<Name>,
    /// Only those of this name
    #[arg(long)]
    name: Vec<String>,
}

#[derive(Args)]
pub struct Render {
    fleet: PathBuf,
    node: String,
    /// The file's path on the node
    path: NodePath,
}

pub async fn run(client: &Client, command: ExportsCommand, json: bool) -> Result<()> {
    let (ExportsCommand::List(filter) | ExportsCommand::Watch(filter)) = &command;
    let filter = ExportFilter {
        kinds: filter.kind.iter().cloned().collect(),
        pools: filter.pool.iter().map(Name::to_string).collect(),
        nodes: filter.node.iter().map(|node| node.trim().to_ascii_lowercase()).collect(),
        names: filter.name.iter().cloned().collect(),
    };
    let fetch = async |after| {
        client.post::<Option<ExportList>>(&["exports"], &ExportsQuery { filter: filter.clone(), after }).await
    };
    let mut list = fetch(None).await?.context("the coordinator gave no list")?;
    if matches!(command, ExportsCommand::List(_)) {
        return show(json, &list.records, |records| table(records));
    }
    // Only whole lists are fetched, and only when the last is printed: a slow reader skips some, and gets the last.
    let next = async |after| loop {
        match fetch(Some(after)).await {
            Ok(Some(list)) => return Ok(list),
            Ok(None) => {}
            Err(error) if error.is::<Unreachable>() => tokio::time::sleep(Duration::from_secs(1)).await,
            Err(error) => return Err(error),
        }
    };
    let mut changed_at: Option<Instant> = None;
    loop {
        let line = if json { serde_json::to_string(&list.records)? } else { String::new() };
        if !json {
            table(&list.records);
        }
        if writeln!(io::stdout(), "{line}").is_err() {
            return Ok(());
        }
        let printed = list.digest;
        while list.digest == printed {
            list = next(printed).await?;
            let began = Instant::now();
            while changed_at.is_some_and(|at| began < at + LULL) && began.elapsed() < LONGEST_BURST {
                let Ok(newer) = tokio::time::timeout(LULL, next(list.digest)).await else { break };
                list = newer?;
                tokio::time::sleep(LULL / 10).await;
            }
        }
        changed_at = Some(Instant::now());
    }
}

fn table(records: &[ExportView]) {
    let cell = |text: &str| text::clip(text, 200);
    let rows = records
        .iter()
        .map(|record| [record.node.to_string(), cell(&record.kind), cell(&record.name), cell(&record.value)]);
    output::table("", ["NODE", "KIND", "NAME", "VALUE"], rows);
}

pub async fn render(state_dir: Option<&Path>, Render { fleet, node, path }: Render, json: bool) -> Result<()> {
    let (bundle, client) = (apply::load(&fleet)?, Client::new(state_dir)?);
    let request = RenderRequest { fleet: client.upload(bundle).await?, node, path };
    show(json, &client.post(&["render"], &request).await?, |shown: &Shown| {
        shown.warnings.iter().for_each(|warning| remark(format!("warning: {warning}")));
        match io::stdout().is_terminal() {
            true => say(shown.content.strip_suffix('\n').unwrap_or(&shown.content)),
            false => drop(io::stdout().write_all(shown.content.as_bytes())),
        }
    })
}
