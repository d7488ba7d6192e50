//! The commands and their flags.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use muster_shared::names::{Endpoint, Hostname, Name};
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
    Node(NodeCommand),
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
    Rollout(RolloutCommand),
    /// Let no wave begin, and no machine be claimed or released, until `thaw`
    Freeze,
    /// End a freeze
    Thaw,
    /// Make, list or revoke the tokens that machines join with
    #[command(subcommand)]
    JoinToken(TokenCommand),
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
    Render(super::exports::Render),
    /// Set, list or remove secrets
    #[command(subcommand)]
    Secret(super::secrets::SecretCommand),
    /// Register or list agent binaries
    #[command(subcommand)]
    Release(ReleaseCommand),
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

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Show all that is known of a node, with diffs if it only reports
    Show {
        /// The node's name
        name: String,
    },
    /// Show the end of its journal
    Logs(super::tasks::Logs),
    /// Let in a node whose token requires approval
    Approve {
        /// The node's name
        name: String,
    },
    /// Move its VIPs away, take it out of all backends, and wait for its connections to end
    Drain(super::upkeep::OneNode),
    /// End a drain
    Undrain(super::upkeep::OneNode),
    /// Drain it, reboot it, and wait for a new boot ID and for health
    Reboot(super::upkeep::Reboot),
    /// Bring up another machine in its pool, then drain this one and let it go
    Replace(super::upkeep::Replace),
    /// Shut a node out at once; it puts back what was there before Muster
    Remove {
        /// The node's name
        name: String,
        /// Leave its files, hostname and keepalived as they are
        #[arg(long)]
        keep_files: bool,
        /// Allow its machine to be deleted, if it is a cloud's; such a node is drained first
        #[arg(long)]
        allow_destroy: bool,
    },
    /// Stop trying to clean the machine of a node that has left, because it is gone for good
    Forget {
        /// The machine's address, or the name that its node had
        machine: String,
    },
}

#[derive(Subcommand)]
pub enum RolloutCommand {
    /// Show where it stands, and what it waits for
    Status,
    /// Begin no further wave
    Pause,
    /// Let a paused rollout go on, or try a halted or aborted one again
    Resume,
    /// Stop it, and take the nodes that it has reached back
    Abort,
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token
    Create {
        /// The pool to join, which must have no provider unless a node is replaced
        #[arg(long)]
        pool: Name,
        /// How long it is valid
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
        ttl: Duration,
        /// How many machines can join with it
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
        uses: u32,
        /// Give the node this hostname
        #[arg(long)]
        name: Option<Hostname>,
        /// The node gets nothing before `muster node approve`
        #[arg(long)]
        approve: bool,
        /// For a reinstalled machine: it becomes the node NAME, whose old key is then shut out
        #[arg(long, requires = "name", conflicts_with = "approve")]
        replace: bool,
    },
    /// List the tokens that can still be used
    List,
    /// Make a token useless; nodes that have joined with it stay
    Revoke {
        /// Its ID in `muster join-token list`
        id: String,
    },
}

#[derive(Subcommand)]
pub enum ReleaseCommand {
    /// Register an agent binary; its commit and architecture are read from it
    Add {
        /// A build of muster-agent
        binary: PathBuf,
    },
    /// List the agent binaries that the coordinator has
    List,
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
