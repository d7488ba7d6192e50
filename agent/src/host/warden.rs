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

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read};
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_command_and_its_children_end_when_the_agent_does() {
        let mut command =
            Process::new("sh", ["-c", "(sleep 60; echo child) & echo begun; wait; echo leader"], Duration::MAX)
                .into_command();
        let mut leader = command.stdout(Stdio::piped()).spawn().unwrap();
        let (mut output, mut said) = (BufReader::new(leader.stdout.take().unwrap()), String::new());
        output.read_line(&mut said).unwrap();
        let mut warden = Warden::over(leader.id());

        // All that the warden's shell sees of a killed agent.
        drop(warden.shell.as_mut().unwrap().stdin.take());
        output.read_to_string(&mut said).unwrap();
        drop(warden);
        assert_eq!((said.as_str(), leader.wait().unwrap().signal()), ("begun\n", Some(9)));
    }
}
