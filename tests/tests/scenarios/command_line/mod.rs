//! What both programs owe to shells, terminals, pipes and log collectors.

mod colour;
mod logs;
mod output;
mod pages;

use std::process::Command;

/// A line of `sh` on a terminal of its own, with all that appears there as its standard output.
pub fn on_terminal(line: &str) -> Command {
    let mut script = Command::new("script");
    script.args(["--quiet", "--return", "--command", &format!("stty cols 120 rows 40; {line}"), "/dev/null"]);
    script.env("SHELL", "/bin/sh").env("TERM", "xterm").env_remove("NO_COLOR");
    script
}
