//! Standard output, whose reader may leave and whose disk may fill.
//!
//! Neither stops a command midway, since an apply is worth finishing. A full disk is reported at the end.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;

use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::Notify;

/// Nothing is written after it, so that the output is cut short and has no gap.
static FAILURE: OnceLock<io::Error> = OnceLock::new();
static CLOSED: Notify = Notify::const_new();

pub fn write(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    if !has_failed()
        && let Err(error) = stdout.write_all(bytes).and_then(|()| stdout.flush())
    {
        let _ = FAILURE.set(error);
        CLOSED.notify_one();
    }
}

pub fn has_failed() -> bool {
    FAILURE.get().is_some()
}

/// A reader that has had enough, as `head` does, is no error.
pub fn check() -> Result<()> {
    match FAILURE.get() {
        Some(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!("cannot write the output: {error}"),
        _ => Ok(()),
    }
}

/// For work that has no end of its own. It stops as soon as nobody reads, even if it has nothing to print just then.
pub async fn while_read(work: impl Future<Output = Result<()>>) -> Result<()> {
    std::thread::spawn(|| {
        let stdout = io::stdout();
        // Asked for no event, it wakes only for an error or a hang-up.
        let wait = || poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], PollTimeout::NONE);
        if std::iter::repeat_with(wait).find(|woken| *woken != Err(Errno::EINTR)) == Some(Ok(1)) {
            CLOSED.notify_one();
        }
    });
    tokio::select! {
        result = work => result,
        () = CLOSED.notified() => Ok(()),
    }
}

/// For a long stream of bytes, which is to stop at the first failure.
pub struct Stream;

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write(bytes);
        self.flush().map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        FAILURE.get().map_or(Ok(()), |error| Err(error.kind().into()))
    }
}
