//! The agent's end of the socket to its launcher.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};

use crate::launcher::contract::{self, Request, Standing};

/// Its calls block on purpose: nothing else may start between asking for a switch and making it.
pub struct Tether(UnixStream);

impl Tether {
    /// Takes over standard input, so that nothing the agent runs inherits the socket.
    pub fn take() -> Result<(Self, Standing)> {
        let tether = Self(std::io::stdin().as_fd().try_clone_to_owned()?.into());
        nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
        let standing = tether.hear().context("only the launcher starts the agent this way; use `muster-agent run`")?;
        Ok((tether, standing))
    }

    pub fn say(&self, request: &Request) -> Result<()> {
        (&self.0).write_all(&contract::line(request)).context("the launcher is gone")
    }

    pub fn ask(&self, request: &Request) -> Result<Standing> {
        self.say(request)?;
        self.hear().context("the launcher does not answer")
    }

    fn hear(&self) -> Result<Standing> {
        // The launcher never sends two lines unasked, so no buffer need outlive the call.
        let mut line = String::new();
        BufReader::new(&self.0).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}
