//! A release with a fault, for upgrade tests. Restamp it: the beginning of its commit chooses the fault.
//!
//! | Commit | What it does |
//! |---|---|
//! | `exits` | Exits at once. |
//! | `hangs` | Never says a word. |
//! | `never-connects` | Shows its launcher life, and does nothing else. |
//! | `crashes-later` | Is the real agent, and crashes whenever its trial is over and `/crash` exists on the node. |
//! | `waits` | Is `never-connects` until `/go` exists on the node, and then the real agent. |

use std::process::ExitCode;
use std::thread::{sleep, spawn};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use muster_agent::control::{self, Ask};
use muster_agent::launcher::contract::{self, Request};
use muster_shared::stamp::{self, Stamp};

static STAMP: [u8; stamp::LENGTH] =
    stamp::encode([stamp::AGENT, "faulty", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH]);

const TICK: Duration = Duration::from_millis(50);

fn main() -> Result<ExitCode> {
    let (stamp, _) = Stamp::find(std::hint::black_box(&STAMP))?;
    let arguments: Vec<_> = std::env::args_os().skip(2).collect();
    let layout = contract::layout_of(&arguments).context("only a launcher runs this")?;
    let is = |fault| stamp.commit.as_str().starts_with(fault);

    if is("exits") {
        return Ok(ExitCode::FAILURE);
    } else if is("hangs") {
        loop {
            std::thread::park();
        }
    } else if is("never-connects") || is("waits") {
        while !(is("waits") && layout.locate("/go").exists()) {
            nix::unistd::write(std::io::stdin(), &contract::line(&Request::Alive))?;
            sleep(TICK);
        }
    } else if is("crashes-later") {
        let is_kept = |answer: control::Answer| answer.json["upgrade"]["on_trial"] == false;
        spawn(move || {
            while !(layout.locate("/crash").exists()
                && control::ask(&layout, Ask::Status).ok().flatten().is_some_and(is_kept))
            {
                sleep(TICK);
            }
            std::process::exit(101);
        });
    } else {
        bail!("the commit {} names no fault", stamp.commit);
    }
    Ok(muster_agent::cli::main(stamp))
}
