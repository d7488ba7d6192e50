//! The commands and flags of `muster-agent`.
//!
//! The agent has no room for what makes man pages and completions, so `muster` makes them from these same types.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

pub const LONGEST_PAUSE: Duration = Duration::from_secs(366 * 86_400);

/// Keep this machine in the state that its fleet's coordinator asks for
#[derive(Parser)]
#[command(name = "muster-agent")]
pub struct Arguments {
    /// Manage and store everything under DIR, and touch no system service
    #[arg(long, global = true, value_name = "DIR", display_order = 100)]
    pub root: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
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
        #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = length_of_pause)]
        length: Duration,
    },
    /// End a pause
    Resume,
    /// Publish records for other nodes
    #[command(subcommand)]
    Export(Export),
}

#[derive(Args)]
pub struct TokenSource {
    /// A token from `muster join-token create`. --join-file and MUSTER_JOIN keep it out of the process list
    #[arg(long, value_name = "TOKEN", conflicts_with = "join_file")]
    pub join: Option<String>,
    /// Read the token from FILE; "-" is standard input
    #[arg(long, value_name = "FILE")]
    pub join_file: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Export {
    /// Publish a record, or change it
    Set {
        /// What sort of record it is, in one word
        kind: String,
        /// Its name among this node's records of that kind
        name: String,
        /// Its text; "-" reads standard input, less its last newline
        #[arg(allow_hyphen_values = true)]
        value: String,
    },
    /// Withdraw a record
    Remove {
        /// The record's kind
        kind: String,
        /// The record's name
        name: String,
    },
    /// Replace all records of these kinds in one step, with a JSON array of {kind, name, value} on standard input
    Replace {
        /// The kinds to replace
        #[arg(value_name = "KIND", required = true)]
        kinds: Vec<String>,
    },
    /// Show what this node exports, the fleet file's entries included
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

fn length_of_pause(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(length) if !(Duration::from_secs(1)..=LONGEST_PAUSE).contains(&length) => {
            Err("a pause lasts from a second to a year".to_owned())
        }
        parsed => parsed.map_err(|error| error.to_string()),
    }
}
