//! The command line.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use muster_shared::stamp::Stamp;
use muster_shared::text::{printable, roughly};
use muster_shared::token::JoinToken;

use crate::control::{self, Ask};
use crate::exports::cli::Export;
use crate::launcher::{self, child, contract};
use crate::layout::Layout;
use crate::lock::Lock;
use crate::{daemon, exports, install, membership, pause, status, uninstall};

pub const JOIN_VARIABLE: &str = "MUSTER_JOIN";
const MAX_TOKEN_FILE: u64 = 16 << 10;

/// Keeps this machine in the state that its fleet's coordinator asks for.
#[derive(Parser)]
#[command(name = "muster-agent")]
struct Cli {
    /// Manage and store everything under DIR, and touch no system service
    #[arg(long, global = true, value_name = "DIR")]
    root: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Set up and start the systemd service, and join a fleet
    Install {
        #[command(flatten)]
        token: TokenSource,
        /// Make no key and start nothing: the machine joins at its next boot. For golden images
        #[arg(long)]
        defer_join: bool,
        /// Join with a new key, in place of the identity that this machine has. For a clone
        #[arg(long, conflicts_with = "defer_join")]
        new_identity: bool,
        /// How long to wait for the coordinator
        #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Undo what Muster changed, and remove the service, the binary and all state
    Uninstall {
        /// Leave managed files and the hostname as they are
        #[arg(long)]
        keep_files: bool,
    },
    /// Run in the foreground
    Run {
        #[command(flatten)]
        token: TokenSource,
    },
    /// Show the link, the resources, the checks and any upgrade
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Test each link in the chain to the coordinator, and say what to fix
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Report, but change nothing, for a while
    Pause {
        /// How long, such as 30m or 2h
        #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = pause::parse_length)]
        length: Duration,
    },
    /// End a pause
    Resume,
    /// Publish records for other nodes
    #[command(subcommand)]
    Export(Export),
}

#[derive(Args)]
struct TokenSource {
    /// A token from `muster join-token create`. --join-file and MUSTER_JOIN keep it out of the process list
    #[arg(long, value_name = "TOKEN", conflicts_with = "join_file")]
    join: Option<String>,
    /// Read the token from FILE; "-" is standard input
    #[arg(long, value_name = "FILE")]
    join_file: Option<PathBuf>,
}

/// An error that gives exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongUsage(pub String);

impl TokenSource {
    fn read(self) -> Result<Option<JoinToken>> {
        let text = match (self.join, self.join_file) {
            (Some(text), _) => Some(text),
            (None, Some(path)) => Some(read_token_file(&path)?),
            (None, None) => std::env::var(JOIN_VARIABLE).ok().filter(|text| !text.trim().is_empty()),
        };
        Ok(text.map(|text| text.parse::<JoinToken>()).transpose().map_err(|error| WrongUsage(error.to_string()))?)
    }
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
        let _ = writeln!(io::stderr(), "error: {}", printable(&format!("{error:#}")));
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
    let matches = Cli::command().version(&*version.leak()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let root = cli.root.map(std::path::absolute).transpose();
    let layout = Layout::new(root.map_err(|error| WrongUsage(format!("--root needs a directory: {error}")))?);

    let mut code = ExitCode::SUCCESS;
    let said = match cli.command {
        Command::Run { token } => return Err(relaunch(&layout, token.read()?)),
        Command::Install { token, defer_join, new_identity, timeout } => {
            install::install(&layout, token.read()?.as_ref(), defer_join, new_identity, timeout)?
        }
        Command::Uninstall { keep_files } => uninstall::uninstall(&layout, keep_files)?,
        Command::Status { json } => {
            let answer = control::ask(&layout, Ask::Status)?.map_or_else(|| status::of_stopped(&layout, &stamp), Ok)?;
            if json { serde_json::to_string_pretty(&answer.json)? } else { printable(answer.text.trim_end()) }
        }
        Command::Doctor { json } => {
            let checkup = crate::doctor::examine(&layout);
            code = ExitCode::from(u8::from(checkup.has_fault()));
            if json { serde_json::to_string_pretty(&checkup)? } else { checkup.to_string() }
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
    if said.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    match writeln!(io::stdout(), "{said}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error).context("cannot write the output"),
        _ => Ok(code),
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
