//! Runs a program with a deadline, bounded output, a clean environment and a process group of its own.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use nix::poll::{PollFd, PollFlags, poll};

use super::warden::{Warden, kill_group};
use super::{accounts, marker};
use crate::layout::Layout;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How much of the end of a program's output is kept.
const MAX_OUTPUT: usize = 32 << 10;
/// How much of that end goes into an error.
const MAX_QUOTED: usize = 1500;

pub struct Process {
    command: Command,
    timeout: Duration,
    withhold_output: bool,
    kill_leftovers: bool,
    name: String,
    max_output: usize,
    accept_any_status: bool,
    outlive_agent: bool,
    marker: Option<PathBuf>,
}

impl Process {
    pub fn new(program: &str, arguments: impl IntoIterator<Item: AsRef<OsStr>>, timeout: Duration) -> Self {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().env("PATH", search_path()).env("LANG", "C.UTF-8");
        command.envs(accounts::own_home().map(|home| ("HOME", home)));
        command.current_dir("/").stdin(Stdio::null()).process_group(0);
        let (withhold_output, kill_leftovers, accept_any_status, outlive_agent, marker) = Default::default();
        let (name, max_output) = (program.to_owned(), MAX_OUTPUT);
        Self {
            command,
            timeout,
            withhold_output,
            kill_leftovers,
            name,
            max_output,
            accept_any_status,
            outlive_agent,
            marker,
        }
    }

    /// For a command from the fleet file, which must be able to find a confined node's files.
    pub fn in_root(mut self, layout: &Layout) -> Self {
        if layout.is_confined() {
            self.command.current_dir(layout.root()).env("MUSTER_ROOT", layout.root());
        }
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Keeps the output out of the error, because it may quote a sensitive file.
    pub fn withhold_output(mut self, withhold: bool) -> Self {
        self.withhold_output = withhold;
        self
    }

    /// Nothing of its group outlives the run or the agent, so that a repeated command piles nothing up.
    pub fn kill_leftovers(mut self) -> Self {
        self.kill_leftovers = true;
        self
    }

    /// What errors call it.
    pub fn called(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    pub fn keep_output(self, max_output: usize) -> Self {
        Self { max_output, ..self }
    }

    /// Only a signal or a timeout is an error.
    pub fn accept_any_status(self) -> Self {
        Self { accept_any_status: true, ..self }
    }

    /// Gives it a file for its output. A pipe would kill it at its first word after the agent's end.
    pub fn outlive_agent(self) -> Self {
        Self { outlive_agent: true, ..self }
    }

    /// First waits for the run with this marker that an earlier agent left behind.
    pub fn never_twice_at_once(self, marker: PathBuf) -> Self {
        Self { marker: Some(marker), ..self }
    }

    /// For a caller that waits by itself.
    pub fn into_command(self) -> Command {
        self.command
    }

    /// Standard output and error together. Any status but 0 is an error that quotes them.
    pub fn run(self) -> Result<String> {
        let Self { mut command, timeout, withhold_output, kill_leftovers, name: program, max_output, .. } = self;
        self.marker.iter().for_each(|marker| marker::outwait(marker, timeout));
        let (pipe, file, writer) = if self.outlive_agent {
            let file = rustix::fs::memfd_create("output", rustix::fs::MemfdFlags::CLOEXEC)?;
            (None, Some(File::from(file.try_clone()?)), file)
        } else {
            let (reader, writer) = io::pipe()?;
            (Some(reader), None, OwnedFd::from(writer))
        };
        let spawned = command.stdout(writer.try_clone()?).stderr(writer).spawn();
        // It holds the pipe's writing end, which would keep the end of the output from ever arriving.
        drop(command);
        let mut child = spawned.with_context(|| format!("cannot run {program}"))?;
        let _warden = kill_leftovers.then(|| Warden::over(child.id()));
        self.marker.iter().for_each(|marker| marker::leave(marker, child.id()));
        let mut output = Output { pipe, tail: Vec::new(), most: max_output };
        let status = wait(&mut child, &mut output, timeout);
        self.marker.iter().for_each(|marker| _ = fs::remove_file(marker));
        if status.is_none() || kill_leftovers {
            kill_group(child.id());
            let _ = child.kill();
            let _ = child.wait();
        } else if let Some(mut pipe) = output.pipe.take() {
            // A daemon that the program started would die of SIGPIPE if nobody read its output.
            let _ = thread::Builder::new().spawn(move || io::copy(&mut pipe, &mut io::sink()));
        }

        if let Some(file) = file {
            let length = file.metadata()?.len();
            output.tail.resize(max_output.min(length as usize), 0);
            let start = length - output.tail.len() as u64;
            file.read_exact_at(&mut output.tail, start)?;
        }

        let output = String::from_utf8_lossy(&output.tail);
        let ending = match status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) if code == 0 || self.accept_any_status => return Ok(output.into_owned()),
            Some((Some(code), _)) => format!("exited with status {code}"),
            Some((None, signal)) => format!("was killed by signal {}", signal.unwrap_or_default()),
            None => format!("did not finish within {}", humantime::format_duration(timeout)),
        };
        match output.trim() {
            "" => bail!("{program} {ending}"),
            _ if withhold_output => bail!("{program} {ending} (its output is withheld, as the file is sensitive)"),
            said => {
                bail!("{program} {ending}: {}", &said[said.ceil_char_boundary(said.len().saturating_sub(MAX_QUOTED))..])
            }
        }
    }
}

struct Output {
    /// `None` once every writer has closed it.
    pipe: Option<PipeReader>,
    tail: Vec<u8>,
    most: usize,
}

impl Output {
    /// Waits up to `millis` for output, and says whether there was any.
    fn collect(&mut self, millis: u16) -> bool {
        let Some(pipe) = &mut self.pipe else {
            thread::sleep(Duration::from_millis(millis.into()));
            return false;
        };
        if poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], millis) != Ok(1) {
            return false;
        }
        let mut chunk = [0; 8 << 10];
        let Ok(count @ 1..) = pipe.read(&mut chunk) else {
            self.pipe = None;
            return true;
        };
        self.tail.extend(&chunk[..count]);
        self.tail.drain(..self.tail.len().saturating_sub(self.most));
        true
    }
}

/// `None` if the time ran out.
fn wait(child: &mut Child, output: &mut Output, timeout: Duration) -> Option<ExitStatus> {
    let began = Instant::now();
    let mut pause = 1;
    while began.elapsed() < timeout {
        pause = if output.collect(pause) { 1 } else { (pause * 2).min(50) };
        if let Some(status) = child.try_wait().ok()? {
            // Enough to empty the pipe, but not to be held by a descendant that goes on writing.
            (0..16).take_while(|_| output.collect(0)).count();
            return Some(status);
        }
    }
    None
}

fn search_path() -> String {
    match env::var("PATH") {
        Ok(own) if !own.is_empty() => format!("{own}:{SYSTEM_PATH}"),
        _ => SYSTEM_PATH.to_owned(),
    }
}

pub fn is_installed(program: &str) -> bool {
    env::split_paths(&search_path()).any(|directory| directory.join(program).is_file())
}

/// Whether this error from [`Process::run`] means that there is no such program.
pub fn is_missing(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal;
    use nix::unistd::Pid;

    use super::*;

    fn shell(script: &str, seconds: u64) -> Process {
        Process::new("sh", ["-c", script], Duration::from_secs(seconds))
    }

    #[test]
    fn a_failure_quotes_the_program_unless_that_could_leak() {
        let error = shell("echo out; echo err >&2; exit 3", 60).run().unwrap_err();
        assert_eq!(error.to_string(), "sh exited with status 3: out\nerr");
        let error = shell("echo hunter2; exit 3", 60).withhold_output(true).run().unwrap_err();
        assert!(!format!("{error:#}").contains("hunter2"));
        assert!(is_missing(&Process::new("no-such-program", [""; 0], Duration::MAX).run().unwrap_err()));
    }

    #[test]
    fn a_program_sees_nothing_of_the_agents_environment() {
        let output = Process::new("env", [""; 0], Duration::MAX).run().unwrap();
        let names: Vec<_> = output.lines().filter_map(|line| Some(line.split_once('=')?.0)).collect();
        assert_eq!(names, ["HOME", "LANG", "PATH"]);
    }

    #[test]
    fn endless_output_is_cut_to_its_end() {
        let output = shell("yes | head -c 3000000; echo end", 60).run().unwrap();
        assert!(output.len() == MAX_OUTPUT && output.ends_with("y\nend\n"));
    }

    #[test]
    fn a_timeout_kills_the_whole_group() {
        let error = shell("sleep 600 & echo $!; wait", 2).run().unwrap_err().to_string();
        let pid = error.strip_prefix("sh did not finish within 2s: ").unwrap();
        let began = Instant::now();
        while std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty()) {
            assert!(began.elapsed() < Duration::from_secs(30), "sleep survived");
            thread::sleep(Duration::from_millis(10));
        }
    }

    #[test]
    fn a_daemon_that_keeps_the_pipe_open_is_not_waited_for() {
        let pid = shell("sleep 600 & echo $!", 60).run().unwrap();
        nix::sys::signal::kill(Pid::from_raw(pid.trim().parse().unwrap()), Signal::SIGKILL).unwrap();
    }
}
