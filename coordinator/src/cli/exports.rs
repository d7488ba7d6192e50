//! `muster exports`.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use muster_shared::blob::Hash;
use muster_shared::names::Name;
use muster_shared::text;
use tokio::time::Instant;

use super::client::{Client, Unreachable};
use super::output::{self, say, show};
use super::stdout;
use crate::api::exports::{ExportList, ExportView};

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

pub async fn run(client: &Client, command: ExportsCommand, json: bool) -> Result<()> {
    let (ExportsCommand::List(filter) | ExportsCommand::Watch(filter)) = &command;
    let pools = Vec::from_iter(filter.pool.iter().map(Name::to_string));
    let parts = [("kind", &filter.kind), ("pool", &pools), ("node", &filter.node), ("name", &filter.name)];
    let query = Vec::from_iter(parts.iter().flat_map(|(key, values)| values.iter().map(move |value| (key, value))));
    let fetch = async |after: Option<Hash>| {
        let request = client.request(reqwest::Method::GET, &["exports"])?.query(&query).query(&[("after", after)]);
        client.send::<Option<ExportList>>(request).await
    };
    let list = fetch(None).await?.context("the coordinator gave no list")?;
    if matches!(command, ExportsCommand::List(_)) {
        return show(json, &list.records, |records| table(records));
    }
    let next = async |after| loop {
        match fetch(Some(after)).await {
            Ok(Some(list)) => return Ok(list),
            Ok(None) => {}
            Err(error) if error.is::<Unreachable>() => tokio::time::sleep(Duration::from_secs(1)).await,
            Err(error) => return Err(error),
        }
    };
    let print = async |list: &ExportList| {
        if json {
            return output::json_line(&list.records);
        }
        table(&list.records);
        say("");
        Ok(())
    };
    stdout::while_read(watch(list, next, print)).await
}

/// Only whole lists are fetched, and only when the last is printed: a slow reader skips some, and gets the last.
async fn watch(
    mut list: ExportList,
    next: impl AsyncFn(Hash) -> Result<ExportList>,
    print: impl AsyncFn(&ExportList) -> Result<()>,
) -> Result<()> {
    let mut changed_at: Option<Instant> = None;
    loop {
        print(&list).await?;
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

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// The list has each state from its millisecond on. Gives the states printed, each with its second.
    async fn printed(states: impl IntoIterator<Item = (u64, u8)>, seconds_to_print: u64) -> Vec<(u64, u8)> {
        let (began, states, printed) = (Instant::now(), Vec::from_iter(states), RefCell::new(Vec::new()));
        let list = |state| ExportList { digest: Hash([state; 32]), records: Vec::new() };
        let next = async |after| loop {
            let now = states.iter().rfind(|(at, _)| Duration::from_millis(*at) <= began.elapsed());
            match list(now.map_or(0, |(_, state)| *state)) {
                list if list.digest != after => return Ok(list),
                _ => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        };
        let print = async |list: &ExportList| {
            printed.borrow_mut().push((began.elapsed().as_secs(), list.digest.0[0]));
            tokio::time::sleep(Duration::from_secs(seconds_to_print)).await;
            Ok(())
        };
        tokio::time::timeout(Duration::from_secs(100), watch(list(0), next, print)).await.unwrap_err();
        printed.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn a_watcher_is_woken_twice_by_a_burst_and_gets_the_last_state_however_slow_it_is() {
        let burst = |count, spacing| (1..=count).map(move |n| (1000 + u64::from(n - 1) * spacing, n));
        assert_eq!(printed([(1000, 1), (5000, 2)], 0).await, [(0, 0), (1, 1), (5, 2)]);
        assert_eq!(printed(burst(50, 50), 0).await, [(0, 0), (1, 1), (4, 50)]);
        assert_eq!(printed([(1000, 1), (1100, 2), (1400, 1)], 0).await, [(0, 0), (1, 1)]);
        assert_eq!(printed(burst(25, 1000), 0).await, [(0, 0), (1, 1), (12, 12), (23, 23), (26, 25)]);
        assert_eq!(printed(burst(100, 300), 20).await, [(0, 0), (20, 64), (40, 100)]);
    }
}
