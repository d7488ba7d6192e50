use std::process::ExitCode;

use muster_shared::stamp::AGENT;

fn main() -> ExitCode {
    match muster_shared::stamp!(AGENT) {
        Ok(stamp) => muster_agent::cli::main(stamp),
        Err(error) => {
            eprintln!("error: this binary is damaged: {error}");
            ExitCode::FAILURE
        }
    }
}
