use std::process::ExitCode;

fn main() -> ExitCode {
    match muster_shared::stamp!("muster") {
        Ok(stamp) => muster::cli::main(stamp),
        Err(error) => {
            eprintln!("error: this program is damaged: {error}");
            ExitCode::FAILURE
        }
    }
}
