//! Sees to it that a command's process group ends, also if the agent is killed and its time limit with it.

use std::process::{Child, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::process::Process;

/// Kills the group when it is dropped, or when the agent ends.
pub struct Warden {
    leader: u32,
    /// It waits for the end of a pipe that only the agent holds. A machine may have no shell.
    shell: Option<Child>,
}

impl Warden {
    pub fn over(leader: u32) -> Self {
        let script = format!("trap '' HUP INT TERM; read -r _; kill -9 -{leader}");
        let mut shell = Process::new("sh", ["-c", &script], Duration::MAX).into_command();
        Self { leader, shell: shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok() }
    }
}

impl Drop for Warden {
    fn drop(&mut self) {
        kill_group(self.leader);
        if let Some(shell) = &mut self.shell {
            let _ = shell.kill().and_then(|()| shell.wait());
        }
    }
}

pub fn kill_group(leader: u32) {
    let _ = killpg(Pid::from_raw(leader.cast_signed()), Signal::SIGKILL);
}
