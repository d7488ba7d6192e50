//! The commands and their flags.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use muster_shared::names::{Endpoint, Name};
use muster_shared::transport::DEFAULT_PORT;

const EXIT_STATUS: &str = "Exit status: 0 done; 1 failed or timed out; 2 wrong usage or an invalid fleet file; 3 `plan --exit-code` found changes";

/// Keep a fleet of Linux machines in the state that one file describes
#[derive(Parser)]
#[command(name = "muster", after_help = EXIT_STATUS)]
pub struct Arguments {
    /// The coordinator's state directory, which then also holds its socket [default: /var/lib/muster]
    #[arg(long, global = true, env = "MUSTER_STATE_DIR", value_name = "DIR", display_order = 100)]
    pub state_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true, display_order = 101)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the coordinator; an empty state directory is set up
    Serve {
        /// The address for agents, UDP and TCP [default: port 7447 of every address]
        #[arg(long, value_name = "ADDR", env = "MUSTER_LISTEN", value_parser = listen_address)]
        listen: Option<SocketAddr>,
        /// Where agents find the coordinator; may be repeated [default: the addresses that it listens on]
        #[arg(long, value_name = "HOST:PORT", env = "MUSTER_ADVERTISE", value_delimiter = ',')]
        advertise: Vec<Endpoint>,
        #[command(flatten)]
        location: crate::store::Location,
        #[command(flatten)]
        http: crate::api::front::Options,
    },
    /// Write a commented starter fleet file
    Init {
        /// The fleet file
        #[arg(default_value = "fleet.toml")]
        fleet: PathBuf,
    },
    /// Validate a fleet file; needs no coordinator and contacts nothing
    Check {
        /// The fleet file
        #[arg(default_value = "fleet.toml")]
        fleet: PathBuf,
    },
    /// Show what applying a fleet file would change
    Plan {
        /// The fleet file
        #[arg(default_value = "fleet.toml")]
        fleet: PathBuf,
        /// Exit with 3 if there are changes
        #[arg(long)]
        exit_code: bool,
        /// Save the plan for `apply --plan`
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Show the plan, ask, carry it out, and wait for the fleet to converge
    Apply {
        /// The fleet file
        #[arg(default_value = "fleet.toml")]
        fleet: PathBuf,
        /// Apply a plan that `plan --out` saved
        #[arg(long, value_name = "FILE", conflicts_with = "fleet")]
        plan: Option<PathBuf>,
        #[command(flatten)]
        manner: Manner,
    },
    /// Apply what an earlier revision said, as a new revision
    Rollback {
        /// Its number in `muster history` [default: the last one that went out whole before the latest]
        revision: Option<u64>,
        #[command(flatten)]
        manner: Manner,
    },
    /// Show the fleet at a glance, and what is wrong with it
    Status,
    /// List the nodes
    Nodes {
        /// Only those of this pool
        #[arg(long)]
        pool: Option<Name>,
    },
    /// Look at one node, or take it out of service
    #[command(subcommand)]
    Node(super::nodes::NodeCommand),
    /// Run a command on nodes, as root
    Exec(super::tasks::Exec),
    /// List the pools, or the machines of one
    Pools {
        /// Only this one, with each of its machines
        pool: Option<Name>,
        /// Only the machines that are claimed
        #[arg(long, requires = "pool")]
        claimed: bool,
    },
    /// Show the VIPs, with their holders, peers, backends and recent transitions
    Vips {
        /// Only this one, with each of its backends
        #[arg(value_name = "VIP")]
        name: Option<String>,
    },
    /// List the revisions, and what came of each
    History,
    /// Show the audit trail
    Events {
        /// Go on printing events as they happen; with --json, one object a line
        #[arg(long, short)]
        follow: bool,
        /// Only those about this node
        #[arg(long)]
        node: Option<String>,
        /// How many of the latest to show
        #[arg(long, short = 'n', value_name = "N", default_value_t = 100)]
        limit: usize,
    },
    /// Watch or steer the rollout of the latest revision
    #[command(subcommand)]
    Rollout(super::rollouts::RolloutCommand),
    /// Let no wave begin, and no machine be claimed or released, until `thaw`
    Freeze,
    /// End a freeze
    Thaw,
    /// Make, list or revoke the tokens that machines join with
    #[command(subcommand)]
    JoinToken(super::join_tokens::JoinTokenCommand),
    /// Make, list or revoke the tokens that open the HTTP API
    #[command(subcommand)]
    ApiToken(super::api_tokens::ApiTokenCommand),
    /// Print the OpenAPI document of the HTTP API
    Openapi,
    /// Show or rotate the fleet's certificate authority
    #[command(subcommand)]
    Ca(super::ca::CaCommand),
    /// Print the nodes as a dynamic inventory for Ansible
    Inventory(super::inventory::Inventory),
    /// Test a webhook of the fleet file
    #[command(subcommand)]
    Webhook(super::webhook::WebhookCommand),
    /// List or watch the records that nodes export
    #[command(subcommand)]
    Exports(super::exports::ExportsCommand),
    /// Show a file as a node would get it from a fleet file, with secrets masked
    Render(super::render::Render),
    /// Set, list or remove secrets
    #[command(subcommand)]
    Secret(super::secrets::SecretCommand),
    /// Register or list agent binaries
    #[command(subcommand)]
    Release(super::releases::ReleaseCommand),
    /// Write the whole fleet, with its keys and secrets, to one file
    Backup {
        /// Where to write it; "-" is standard output
        file: PathBuf,
    },
    /// Set up a state directory from a backup, while no coordinator runs
    Restore(super::backup::Restore),
    /// Test each link in the chain, and say what to fix
    Doctor(crate::store::Location),
    /// Run a coordinator and three confined agents through a short tour
    Demo,
    /// Print the JSON Schema of the fleet file, for editors
    Schema,
    /// Print a script with which a shell completes commands and flags
    Completions(super::completions::Completions),
    /// Write the man pages of muster and muster-agent
    Man {
        /// Where to write them; it is made if need be
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
}

#[derive(Args, Clone)]
pub struct Manner {
    /// Do not ask; needed without a terminal
    #[arg(long, short)]
    pub yes: bool,
    /// Which nodes to wait for
    #[arg(long, value_enum, value_name = "NODES", default_value = "online")]
    pub wait: Patience,
    /// How long to wait; the rollout goes on afterwards
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// No waves and no soak; VRRP peers still go one at a time, and a restart still drains first
    #[arg(long)]
    pub at_once: bool,
    /// Allow what cannot be undone
    #[arg(long)]
    pub allow_destroy: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Patience {
    /// New machines, and nodes that are online
    Online,
    /// Offline nodes too
    All,
    /// Do not wait
    None,
}

fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let bare = || text.parse().map(|ip| SocketAddr::new(ip, DEFAULT_PORT));
    text.parse()
        .or_else(|_| bare())
        .map_err(|_| "write an IP address and a port, like 0.0.0.0:7447 or [::]:7447".to_owned())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use muster_shared::agent_arguments;

    use super::*;

    fn check(command: &clap::Command) {
        let is_a_phrase = |help: Option<String>| help.is_some_and(|help| !help.is_empty() && !help.ends_with('.'));
        assert!(is_a_phrase(command.get_about().map(ToString::to_string)), "{command} needs a help line");
        for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
            let place = format!("{} of {command}", argument.get_id());
            assert!(is_a_phrase(argument.get_help().map(ToString::to_string)), "{place} needs a help line");
            let Some(flag) = argument.get_long() else { continue };
            if let Some(variable) = argument.get_env() {
                assert_eq!(variable, &*format!("MUSTER_{}", flag.replace('-', "_").to_uppercase()), "{place}");
            }
            let takes = |name: &str| argument.get_value_names().is_some_and(|names| names[0] == name);
            assert_eq!(takes("FILE"), flag.ends_with("-file") || ["out", "plan"].contains(&flag), "{place}");
            let parses = argument.get_value_parser().type_id();
            assert_eq!(takes("DURATION"), parses == std::any::TypeId::of::<Duration>(), "{place}");
        }
        command.get_subcommands().for_each(check);
    }

    #[test]
    fn both_programs_name_and_explain_their_arguments_in_one_way() {
        for program in [Arguments::command(), agent_arguments::Arguments::command()] {
            check(&program);
            program.debug_assert();
        }
    }
}
