//! The command line.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches};
use muster_shared::agent_arguments::{Arguments, Command, TokenSource};
use muster_shared::logging::Format;
use muster_shared::stamp::Stamp;
use muster_shared::text::{printable, printable_json, roughly};
use muster_shared::token::JoinToken;

use crate::control::{self, Ask};
use crate::launcher::{self, child, contract};
use crate::layout::Layout;
use crate::lock::Lock;
use crate::{daemon, exports, install, membership, pause, status, uninstall};

pub const JOIN_VARIABLE: &str = "MUSTER_JOIN";
const MAX_TOKEN_FILE: u64 = 16 << 10;

/// An error that gives exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongUsage(pub String);

fn read_token(source: TokenSource) -> Result<Option<JoinToken>> {
    let text = match (source.join, source.join_file) {
        (Some(text), _) => Some(text),
        (None, Some(path)) => Some(read_token_file(&path)?),
        (None, None) => std::env::var(JOIN_VARIABLE).ok().filter(|text| !text.trim().is_empty()),
    };
    Ok(text.map(|text| text.parse::<JoinToken>()).transpose().map_err(|error| WrongUsage(error.to_string()))?)
}

fn read_token_file(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = if path == Path::new("-") {
        io::stdin().take(MAX_TOKEN_FILE).read_to_end(&mut bytes)
    } else {
        File::open(path).and_then(|file| file.take(MAX_TOKEN_FILE).read_to_end(&mut bytes))
    };
    // The path is left out, because people put the token itself there by mistake.
    read.context("cannot read the file given with --join-file")?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn main(stamp: Stamp) -> ExitCode {
    dispatch(stamp).unwrap_or_else(|error| {
        let is_service = |word: OsString| word == "run" || word == contract::LAUNCHED;
        match Format::wanted() {
            format @ (Format::Json | Format::Journal) if std::env::args_os().skip(1).any(is_service) => {
                format.log(tracing::Level::ERROR, module_path!(), &format!("{error:#}"));
            }
            _ => drop(writeln!(io::stderr(), "error: {}", printable(&format!("{error:#}")))),
        }
        ExitCode::from(if error.is::<WrongUsage>() { 2 } else { 1 })
    })
}

fn dispatch(stamp: Stamp) -> Result<ExitCode> {
    // The processes that stay for months are recognised without clap, whose code would stay resident in them.
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    if let Some((word, rest)) = arguments.split_first() {
        match (word.to_str(), contract::layout_of(rest)) {
            (Some(child::EXEC), _) => return child::exec(rest),
            (Some(contract::LAUNCHED), Some(layout)) => return daemon::run(layout, stamp).map(|()| ExitCode::SUCCESS),
            (Some("run"), Some(layout)) if std::env::var_os(JOIN_VARIABLE).is_none() => return launcher::run(layout),
            _ => {}
        }
    }

    let version = format!("{} (commit {}, {})", stamp.version, stamp.commit, stamp.arch);
    let matches = Arguments::command().version(&*version.leak()).try_get_matches();
    let cli = match matches.and_then(|matches| Arguments::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(mistake) if mistake.use_stderr() => mistake.exit(),
        Err(help) => return print(help.to_string().trim_end()).map(|()| ExitCode::SUCCESS),
    };
    let root = cli.root.map(std::path::absolute).transpose();
    let layout = Layout::new(root.map_err(|error| WrongUsage(format!("--root needs a directory: {error}")))?);

    let mut code = ExitCode::SUCCESS;
    let said = match cli.command {
        Command::Run { token } => return Err(relaunch(&layout, read_token(token)?)),
        Command::Install { token, defer_join, new_identity, timeout } => {
            install::install(&layout, read_token(token)?.as_ref(), defer_join, new_identity, timeout)?
        }
        Command::Uninstall { keep_files } => uninstall::uninstall(&layout, keep_files)?,
        Command::Status { json } => {
            let answer = control::ask(&layout, Ask::Status)?.map_or_else(|| status::of_stopped(&layout, &stamp), Ok)?;
            if json {
                printable_json(&serde_json::to_string_pretty(&answer.json)?)
            } else {
                printable(answer.text.trim_end())
            }
        }
        Command::Doctor { json } => {
            let checkup = crate::doctor::examine(&layout);
            code = ExitCode::from(u8::from(checkup.has_fault()));
            if json { printable_json(&serde_json::to_string_pretty(&checkup)?) } else { checkup.to_string() }
        }
        Command::Pause { length } => {
            pause::begin(&layout, length)?;
            control::ask(&layout, Ask::Reload).context("the pause is stored, but the agent has not taken it up")?;
            format!("Paused for {}: the agent reports, and changes nothing until then.", roughly(length))
        }
        Command::Export(export) => exports::cli::run(&layout, export)?,
        Command::Resume => {
            let was_paused = pause::end(&layout)?;
            control::ask(&layout, Ask::Reload)?;
            if was_paused { "Resumed." } else { "The agent was not paused." }.to_owned()
        }
    };
    if said.is_empty() { Ok(code) } else { print(&said).map(|()| code) }
}

/// A reader that has had enough, as `head` does, is no error.
fn print(said: &str) -> Result<()> {
    match writeln!(io::stdout(), "{said}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("cannot write the output"),
        _ => Ok(()),
    }
}

/// Stores the token, and starts this process afresh with no trace of it in its arguments or environment.
fn relaunch(layout: &Layout, token: Option<JoinToken>) -> anyhow::Error {
    let stored = token.map_or(Ok(()), |token| {
        layout.prepare()?;
        let _alone = Lock::launcher(layout)?;
        membership::offer(layout, &token)
    });
    if let Err(error) = stored {
        return error;
    }
    let mut command = std::process::Command::new(contract::OWN_BINARY);
    command.arg0("muster-agent").arg("run").args(contract::arguments_for(layout)).env_remove(JOIN_VARIABLE);
    anyhow::Error::new(command.exec()).context("cannot start the launcher")
}
