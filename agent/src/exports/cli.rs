//! `muster-agent export`. It writes a file and then tells the agent, so it works while the agent is down.

use std::io::{self, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_shared::agent_arguments::Export;
use muster_shared::exports::{MAX_SET, Record, check_set};
use muster_shared::text::{clip, one_line, printable_json};

use super::source::{MOST_READ, value_of};
use super::{Gathered, Own, combine};
use crate::control::{self, Ask};
use crate::layout::{Layout, STATE_DIR};
use crate::lock::Lock;
use crate::record::Record as _;

/// JSON may spell a byte with six.
const MAX_JSON: usize = 8 * MAX_SET;

/// Gives what to print.
pub fn run(layout: &Layout, export: Export) -> Result<String> {
    let directory = layout.locate(STATE_DIR);
    match directory.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("no agent is installed here: {} does not exist", directory.display())
        }
        opened => opened.map(drop).context("only the agent's own user may use exports; try sudo")?,
    }
    match export {
        Export::List { json } => return list(layout, json),
        Export::Set { kind, name, value } => {
            let value = if value == "-" { value_of(input(MOST_READ)?)? } else { value };
            let record = Record { kind: kind.clone(), name: name.clone(), value };
            change(layout, |old| old.kind == kind && old.name == name, vec![record])?;
        }
        Export::Remove { kind, name } => change(layout, |old| old.kind == kind && old.name == name, Vec::new())?,
        Export::Replace { kinds } => {
            let json = input(MAX_JSON + 1)?;
            ensure!(json.len() <= MAX_JSON, "a node's exports can have {MAX_SET} bytes together, and these have more");
            let records: Vec<Record> =
                serde_json::from_slice(&json).context("the input is not a JSON array of {kind, name, value}")?;
            if let Some(stray) = records.iter().find(|record| !kinds.contains(&record.kind)) {
                bail!("the input has the kind {:?}, which the command line does not name", clip(&stray.kind, 60));
            }
            change(layout, |old| kinds.contains(&old.kind), records)?;
        }
    }
    // Also when nothing has changed, in case an earlier call was killed right here.
    control::ask(layout, Ask::Exports).context("the change is stored, but the agent has not taken it up")?;
    Ok(String::new())
}

fn input(most: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io::stdin().take(most as u64).read_to_end(&mut bytes).context("cannot read standard input")?;
    Ok(bytes)
}

fn stored(layout: &Layout) -> Result<(Vec<Record>, Gathered)> {
    Ok((Own::read(layout)?.unwrap_or_default().records, Gathered::read(layout).ok().flatten().unwrap_or_default()))
}

fn change(layout: &Layout, goes: impl Fn(&Record) -> bool, added: Vec<Record>) -> Result<()> {
    let _alone = Lock::exports(layout)?;
    let (before, gathered) = stored(layout)?;
    let mut records: Vec<_> = before.iter().filter(|old| !goes(old)).chain(&added).cloned().collect();
    records.sort();
    let refused = |why: String| anyhow!("{why}; nothing was changed");
    let named = |record: &Record| format!("{}/{}", clip(&record.kind, 60), clip(&record.name, 60));
    let is_same = |a: &Record, b: &Record| a.kind == b.kind && a.name == b.name;
    if let Some(pair) = records.windows(2).find(|pair| is_same(&pair[0], &pair[1])) {
        return Err(refused(format!("{} is given twice", named(&pair[0]))));
    }
    if let Some(taken) = added.iter().find(|new| gathered.records.values().any(|entry| is_same(entry, new))) {
        return Err(refused(format!("the fleet file exports {} already", named(taken))));
    }
    // Taking away must work even where the fleet file has since pushed the set past a limit.
    if !added.is_empty() {
        check_set(&combine(&records, &gathered)).map_err(refused)?;
    }
    if records != before {
        Own { records }.write(layout)?;
    }
    Ok(())
}

fn list(layout: &Layout, json: bool) -> Result<String> {
    let (own, gathered) = stored(layout)?;
    let records = combine(&own, &gathered);
    if json {
        return Ok(printable_json(&serde_json::to_string_pretty(&records)?));
    }
    let line =
        |record: &Record| [&record.kind, &record.name, &clip(&record.value, 100)].map(|text| one_line(text)).join("\t");
    Ok(records.iter().map(line).collect::<Vec<_>>().join("\n"))
}
