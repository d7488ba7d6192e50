//! `muster completions`.

use clap::{Arg, Args, Command, CommandFactory, ValueEnum, ValueHint};
use muster_shared::agent_arguments;

use super::arguments::Arguments;
use super::stdout;

#[derive(Args)]
pub struct Completions {
    /// The shell that is to read the script
    shell: Shell,
    /// Print the script for muster-agent
    #[arg(long)]
    agent: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

pub fn print(Completions { shell, agent }: Completions) {
    let program = if agent { agent_arguments::Arguments::command() } else { Arguments::command() };
    let shell = match shell {
        Shell::Bash => clap_complete::Shell::Bash,
        Shell::Zsh => clap_complete::Shell::Zsh,
        Shell::Fish => clap_complete::Shell::Fish,
    };
    let (name, mut script) = (program.get_name().to_owned(), Vec::new());
    // It would panic at a failed write, so it is not given standard output.
    clap_complete::generate(shell, &mut with_hints(program.version(env!("CARGO_PKG_VERSION"))), name, &mut script);
    // For bash it spells the hyphen of a program's name in two ways, and then no case of the script matches.
    stdout::write(String::from_utf8_lossy(&script).replace("muster__subcmd__agent", "muster__agent").as_bytes());
}

/// Without a hint, a shell offers files for a pool's name or a duration.
fn with_hints(command: Command) -> Command {
    let hint = |argument: Arg| match argument.get_value_names().and_then(|names| names.first()).map(|n| n.as_str()) {
        _ if !argument.get_action().takes_values() => argument,
        Some("DIR") => argument.value_hint(ValueHint::DirPath),
        Some("FILE" | "FLEET" | "BINARY") => argument.value_hint(ValueHint::FilePath),
        _ => argument.value_hint(ValueHint::Other),
    };
    command.mut_args(hint).mut_subcommands(with_hints)
}
