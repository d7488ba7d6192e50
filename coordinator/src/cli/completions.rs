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
    let mut program = with_hints(program.version(env!("CARGO_PKG_VERSION")));
    let rest = if matches!(shell, Shell::Fish) { fish_operands(&program) } else { String::new() };
    let shell = match shell {
        Shell::Bash => clap_complete::Shell::Bash,
        Shell::Zsh => clap_complete::Shell::Zsh,
        Shell::Fish => clap_complete::Shell::Fish,
    };
    let (name, mut script) = (program.get_name().to_owned(), Vec::new());
    // It would panic at a failed write, so it is not given standard output.
    clap_complete::generate(shell, &mut program, name, &mut script);
    // For bash it spells the hyphen of a program's name in two ways, and then no case of the script matches.
    stdout::write(String::from_utf8_lossy(&script).replace("muster__subcmd__agent", "muster__agent").as_bytes());
    stdout::write(rest.as_bytes());
}

/// The script for fish knows only of flags, and would offer files after every command.
fn fish_operands(program: &Command) -> String {
    fn takes_a_path(command: &Command) -> bool {
        let is_path = |operand: &Arg| matches!(operand.get_value_hint(), ValueHint::FilePath | ValueHint::DirPath);
        command.get_positionals().any(is_path) || command.get_subcommands().any(takes_a_path)
    }
    let name = program.get_name();
    let line = |command: &Command| {
        let words = command.get_positionals().flat_map(Arg::get_possible_values);
        let words = Vec::from_iter(words.map(|word| word.get_name().to_owned())).join(" ");
        let condition = format!("__fish_{}_using_subcommand {}", name.replace('-', "_"), command.get_name());
        format!("complete -c {name} -n '{condition}' -f -a '{words}'\n")
    };
    program.get_subcommands().filter(|command| !takes_a_path(command)).map(line).collect()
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
