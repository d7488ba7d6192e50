//! `muster exec` and `muster node logs`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{ArgGroup, Args, value_parser};
use muster_shared::desired::Command;
use muster_shared::names::{Name, Unit};
use muster_shared::task::{MAX_LINES, MAX_TIMEOUT};
use reqwest::Method;

use super::client::Client;
use super::output::{self, Colour, counted, list, remark, say, say_in};
use crate::api::tasks::{Choice, ExecRequest, Group, LogsRequest, MAX_PARALLEL, Said};

#[derive(Args)]
#[command(group(ArgGroup::new("choice").required(true).multiple(true)))]
pub struct Exec {
    /// On the nodes of this pool; may be repeated, and mixed with the next two
    #[arg(long = "pool", value_name = "POOL", group = "choice")]
    pools: Vec<Name>,
    /// On the nodes with this tag
    #[arg(long = "tag", value_name = "TAG", group = "choice")]
    tags: Vec<Name>,
    /// On this node
    #[arg(long = "node", value_name = "NODE", group = "choice")]
    nodes: Vec<String>,
    /// On every node
    #[arg(long, group = "choice", conflicts_with_all = ["pools", "tags", "nodes"])]
    all: bool,
    /// Kill the command on a node after this long
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = timeout)]
    timeout: Duration,
    /// How many nodes run it at a time
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u16).range(1..=MAX_PARALLEL.into()))]
    parallel: u16,
    /// The program and its arguments. No shell reads them: for that, give `sh -c '...'`
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    words: Vec<String>,
}

#[derive(Args)]
pub struct Logs {
    /// The node's name
    name: String,
    /// Only this systemd unit's
    #[arg(long, short)]
    unit: Option<Unit>,
    /// How many lines
    #[arg(long, short = 'n', value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=MAX_LINES.into()))]
    lines: u32,
}

fn timeout(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(length) if length.is_zero() || length > MAX_TIMEOUT => {
            Err("it must be more than nothing, and a day at most".into())
        }
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

pub async fn exec(client: &Client, exec: Exec, json: bool) -> Result<ExitCode> {
    let Exec { pools, tags, nodes, all, timeout, parallel, words } = exec;
    let mut words = words.into_iter();
    let command = Command { program: words.next().unwrap_or_default(), arguments: words.collect() };
    let request = ExecRequest {
        choice: Choice { all, pools, tags, nodes },
        command,
        timeout_seconds: timeout.as_secs_f64(),
        parallel,
    };
    let groups: Vec<Group> = client.post(&["exec"], &request).await?;
    let count = |is_success| groups.iter().filter(|g| g.said.is_success() == is_success).map(|g| g.nodes.len()).sum();
    let (succeeded, failed): (usize, usize) = (count(true), count(false));
    if json {
        output::json(&groups)?;
    } else {
        groups.iter().for_each(show_group);
        remark(format!("Succeeded on {succeeded} of {}.", counted(succeeded + failed, "node")));
    }
    Ok(ExitCode::from(u8::from(failed > 0)))
}

fn ending(said: &Said) -> String {
    match (&said.failure, said.exit_code) {
        (Some(failure), _) => failure.clone(),
        (None, Some(code)) => format!("exit status {code}"),
        (None, None) => "no exit status".to_owned(),
    }
}

/// A node's lines are indented, so that none can pass for another node's heading.
fn show_group(Group { nodes, said }: &Group) {
    let colour = if said.is_success() { Colour::Green } else { Colour::Red };
    let cut = if said.truncated { " (output cut short)" } else { "" };
    say_in(Some(colour), format!("{}: {}{cut}", list(nodes), ending(said)));
    said.stdout.lines().for_each(|line| say(format!("  {line}")));
    said.stderr.lines().for_each(|line| say(format!("! {line}")));
}

pub async fn logs(client: &Client, Logs { name, unit, lines }: Logs, json: bool) -> Result<()> {
    let request = client.request(Method::GET, &["nodes", &name, "logs"])?.query(&LogsRequest { unit, lines });
    let said: Said = client.send(request).await?;
    if !said.is_success() {
        bail!("cannot read the journal of {name}: {}", format!("{}\n{}", ending(&said), said.stderr).trim_end());
    }
    if said.truncated {
        remark("Only the last 1 MiB is shown.");
    }
    if json {
        return output::json(&Vec::from_iter(said.stdout.lines()));
    }
    said.stdout.lines().for_each(say);
    Ok(())
}
