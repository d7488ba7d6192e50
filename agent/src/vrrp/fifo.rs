//! keepalived's notify FIFO, which has every transition, at once and in order.

use std::fs;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use muster_shared::report::VrrpState;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};

use crate::host::events::Readiness;

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    Entered(String, VrrpState),
    /// The instance is master, and has heard another.
    MastersMet(String),
    /// keepalived is reloading, or has died.
    Closed,
}

pub struct Fifo {
    path: PathBuf,
    file: fs::File,
    readiness: Readiness,
}

impl Fifo {
    pub fn open(path: &Path) -> Option<Self> {
        let file = fs::File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path).ok()?;
        Some(Self { path: path.to_owned(), readiness: Readiness::of(file.try_clone().ok()?.into()).ok()?, file })
    }

    /// Safe to cancel.
    pub async fn wait(fifo: Option<&Self>) {
        match fifo {
            Some(fifo) => fifo.readiness.wait().await,
            None => std::future::pending().await,
        }
    }

    /// All that has happened since the last call. keepalived writes each line in one piece.
    pub fn take(fifo: &mut Option<Self>) -> Vec<Event> {
        // A reader that has once seen the writer go stays ready for ever, even if the writer is back by now.
        let fresh = fifo.as_ref().and_then(|fifo| Self::open(&fifo.path));
        let Some(mut used) = std::mem::replace(fifo, fresh) else { return Vec::new() };
        let mut bytes = Vec::new();
        let _ = used.file.read_to_end(&mut bytes);
        let closed = used.has_lost_a_writer().then_some(Event::Closed);
        String::from_utf8_lossy(&bytes).lines().filter_map(parse).chain(closed).collect()
    }

    /// As opposed to never having had one.
    fn has_lost_a_writer(&self) -> bool {
        let mut asked = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
        poll(&mut asked, 0_u8).is_ok() && asked[0].revents().is_some_and(|flags| flags.contains(PollFlags::POLLHUP))
    }
}

/// From `INSTANCE "front" MASTER 245`.
pub(crate) fn parse(line: &str) -> Option<Event> {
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[tokio::test]
    async fn a_reload_that_is_over_before_it_is_read_leaves_the_reader_asleep() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("fifo");
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let keepalived = || fs::File::options().read(true).write(true).open(&path).unwrap();
        let mut fifo = Fifo::open(&path);
        drop(keepalived());
        Fifo::wait(fifo.as_ref()).await;

        let mut reloaded = keepalived();
        assert_eq!(Fifo::take(&mut fifo), []);
        let woken = tokio::time::timeout(std::time::Duration::from_millis(20), Fifo::wait(fifo.as_ref())).await;
        assert!(woken.is_err());

        reloaded.write_all(b"INSTANCE \"front\" MASTER 245\n").unwrap();
        Fifo::wait(fifo.as_ref()).await;
        assert_eq!(Fifo::take(&mut fifo), [Event::Entered("front".into(), VrrpState::Master)]);
        drop(reloaded);
        Fifo::wait(fifo.as_ref()).await;
        assert_eq!(Fifo::take(&mut fifo), [Event::Closed]);
    }
}
