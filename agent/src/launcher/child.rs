//! The launcher's one child process.

use std::ffi::{CString, OsString};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, execv, getppid};
use serde::{Deserialize, Serialize};

use super::contract::{self, Blame, Request, Standing};
use super::slots::End;
use crate::layout::Layout;

/// The launcher's own first argument for [`exec`].
pub const EXEC: &str = "exec-slot";
/// glibc would keep a heap for each thread that ever ran, and large buffers long after they were freed, and small
/// ones in caches, where they keep their free neighbours from being joined.
const FRUGAL_MALLOC: &str = "glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=131072:\
    glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.pthread.stack_cache_size=0";
const MAX_LINE: usize = 64 << 10;

/// What [`exec`] says in place of the agent.
#[derive(Serialize, Deserialize)]
struct ExecFailure {
    errno: i32,
}

pub struct Child {
    process: std::process::Child,
    /// `None` once the child has closed its end.
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    exec_failure: Option<Errno>,
}

impl Child {
    pub fn spawn(layout: &Layout, binary: &Path) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut command = Command::new(contract::OWN_BINARY);
        command.arg0("muster-agent").arg(EXEC).arg(std::process::id().to_string()).arg(binary);
        command.args(contract::arguments_for(layout)).stdin(OwnedFd::from(theirs));
        // What the agent runs must not speak to systemd in the service's name.
        for variable in ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"] {
            command.env_remove(variable);
        }
        if std::env::var_os("GLIBC_TUNABLES").is_none() {
            command.env("GLIBC_TUNABLES", FRUGAL_MALLOC);
        }
        Ok(Self { process: command.spawn()?, socket: Some(ours), unread: Vec::new(), exec_failure: None })
    }

    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(AsFd::as_fd)
    }

    pub fn tell(&mut self, standing: &Standing) {
        // A child that does not read is judged by its silence.
        let _ = self.socket.as_mut().map(|socket| socket.write_all(&contract::line(standing)));
    }

    /// What the child has said since the last call. It never blocks.
    pub fn requests(&mut self) -> Vec<Request> {
        let mut buffer = [0; 4096];
        match self.socket.as_mut().map(|socket| socket.read(&mut buffer)) {
            Some(Ok(count @ 1..)) => self.unread.extend(&buffer[..count]),
            Some(Err(error)) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            _ => self.socket = None,
        }
        let mut requests = Vec::new();
        while let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
            let line: Vec<u8> = self.unread.drain(..=end).collect();
            if let Ok(request) = serde_json::from_slice(&line) {
                requests.push(request);
            } else if let Ok(ExecFailure { errno }) = serde_json::from_slice(&line) {
                self.exec_failure = Some(Errno::from_raw(errno));
            }
        }
        if self.unread.len() > MAX_LINE {
            self.unread.clear();
        }
        requests
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }

    /// How a child ended that [`Self::has_exited`].
    pub fn end(&mut self) -> End {
        match (self.exec_failure, self.process.wait()) {
            (Some(Errno::ENOENT), _) => {
                End::Unstartable(Blame::Binary, "this machine lacks its dynamic loader; use a static build".to_owned())
            }
            (Some(errno @ (Errno::ENOEXEC | Errno::ELIBBAD)), _) => {
                End::Unstartable(Blame::Binary, errno.desc().to_owned())
            }
            (Some(Errno::EACCES), _) => {
                End::Unstartable(Blame::Machine, "permission denied; is the state directory mounted noexec?".to_owned())
            }
            (Some(errno), _) => End::Unstartable(Blame::Machine, errno.desc().to_owned()),
            (None, Ok(status)) => End::Exited(match status.signal().map(Signal::try_from) {
                Some(signal) => format!("was killed by {}", signal.map_or("a signal", Signal::as_str)),
                None => format!("exited with status {}", status.code().unwrap_or_default()),
            }),
            (None, Err(error)) => End::Exited(format!("was lost: {error}")),
        }
    }

    pub fn ask_to_stop(&mut self) {
        // Until it is reaped, its ID cannot belong to anybody else.
        if !self.has_exited() {
            let _ = kill(Pid::from_raw(self.process.id().cast_signed()), Signal::SIGTERM);
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The step between the launcher and an agent. It ties the process to the launcher's life with the launcher's own
/// code, so that even a candidate that hangs at its first instruction is never left behind.
pub fn exec(arguments: &[OsString]) -> Result<ExitCode> {
    let ([launcher, binary], rest) = arguments.split_first_chunk().context("only the launcher uses this command")?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(launcher.to_str() == Some(&getppid().to_string()), "the launcher is gone");
    SigSet::empty().thread_set_mask()?;

    let words = ["muster-agent", contract::LAUNCHED].map(str::as_bytes).into_iter();
    let words =
        words.chain(rest.iter().map(|word| word.as_bytes())).map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let Err(errno) = execv(&CString::new(binary.as_bytes())?, &words);
    nix::unistd::write(io::stdin(), &contract::line(&ExecFailure { errno: errno as i32 }))?;
    Ok(ExitCode::FAILURE)
}
