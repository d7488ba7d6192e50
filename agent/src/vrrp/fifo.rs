//! keepalived's notify FIFO, which has every transition, at once and in order.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;

use muster_shared::report::VrrpState;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};

use super::tracks::FIFO;
use crate::host::events::Readiness;

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    Entered(String, VrrpState),
    /// The instance is master, and has heard another.
    MastersMet(String),
    /// keepalived is reloading, or has died. Only a new [`Fifo`] waits for it to come back.
    Closed,
}

pub struct Fifo {
    file: fs::File,
    readiness: Readiness,
    /// The start of a line.
    partial: String,
}

impl Fifo {
    pub fn open() -> Option<Self> {
        let file = fs::File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(FIFO).ok()?;
        Some(Self { readiness: Readiness::of(file.try_clone().ok()?.into()).ok()?, file, partial: String::new() })
    }

    /// Safe to cancel.
    pub async fn wait(fifo: Option<&Self>) {
        match fifo {
            Some(fifo) => fifo.readiness.wait().await,
            None => std::future::pending().await,
        }
    }

    /// All that has happened since the last call.
    pub fn take(&mut self) -> Vec<Event> {
        let mut bytes = Vec::new();
        let is_open = self.file.read_to_end(&mut bytes).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.partial += &String::from_utf8_lossy(&bytes);
        let whole = self.partial.rfind('\n').map_or(0, |end| end + 1);
        let mut events: Vec<_> = self.partial.drain(..whole).as_str().lines().filter_map(parse).collect();
        if !is_open && self.has_lost_a_writer() {
            events.push(Event::Closed);
        }
        events
    }

    /// As opposed to never having had one.
    fn has_lost_a_writer(&self) -> bool {
        let mut asked = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
        poll(&mut asked, 0_u8).is_ok() && asked[0].revents().is_some_and(|flags| flags.contains(PollFlags::POLLHUP))
    }
}

/// From `INSTANCE "front" MASTER 245`.
fn parse(line: &str) -> Option<Event> {
    let (name, rest) = line.strip_prefix("INSTANCE \"")?.rsplit_once("\" ")?;
    let state = match rest.split(' ').next()? {
        "MASTER" => VrrpState::Master,
        "BACKUP" => VrrpState::Backup,
        "FAULT" => VrrpState::Fault,
        "STOP" | "DELETED" => VrrpState::Stopped,
        "MASTER_RX_LOWER_PRI" => return Some(Event::MastersMet(name.to_owned())),
        _ => return None,
    };
    Some(Event::Entered(name.to_owned(), state))
}
