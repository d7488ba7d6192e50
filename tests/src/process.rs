//! Programs that keep running, each with all that it starts.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use crate::wait::{PATIENCE, poll, wait_for, wait_for_some};

/// A program in a process group of its own. It is killed when this is dropped, and when the test process dies.
pub struct Process {
    child: Child,
    /// Founds the group, and kills it when its input ends. While it is not reaped, the group's ID cannot be reused.
    keeper: Option<Child>,
}

impl Process {
    /// Both outputs are appended to `log`.
    #[track_caller]
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let mut keeper = Command::new("sh");
        keeper.args(["-c", "trap '' HUP INT TERM; read -r _; kill -KILL 0"]).process_group(0);
        let keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let keeper = Some(keeper.unwrap());
        let log = File::options().create(true).append(true).open(log).unwrap();
        command.process_group(keeper.as_ref().unwrap().id() as i32);
        match command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn() {
            Ok(child) => Self { child, keeper },
            Err(error) => panic!("cannot run {:?}: {error}", command.get_program()),
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// The program first, then its living descendants.
    pub fn family(&self) -> Vec<Pid> {
        let all = living();
        let mut family: Vec<Pid> = all.iter().map(|entry| entry.pid).filter(|&pid| pid == self.pid()).collect();
        let mut next = 0;
        while let Some(&parent) = family.get(next) {
            family.extend(all.iter().filter(|entry| entry.parent == parent).map(|entry| entry.pid));
            next += 1;
        }
        family
    }

    /// SIGSTOP to the program and its descendants. Returns once none of their threads runs.
    #[track_caller]
    pub fn suspend(&self) {
        for pid in self.family() {
            let _ = kill(pid, Signal::SIGSTOP);
            // The kernel tells one thread, and the others go on until that one has had a processor.
            wait_for("the process to stop", || is_suspended(pid));
        }
    }

    pub fn wake(&self) {
        for pid in self.family() {
            let _ = kill(pid, Signal::SIGCONT);
        }
    }

    /// How the program ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for_some("the process to exit", || self.exit_status())
    }

    /// SIGTERM to the program alone, then waits for it.
    #[track_caller]
    pub fn stop(&mut self) -> ExitStatus {
        if self.exit_status().is_none() {
            kill(self.pid(), Signal::SIGTERM).unwrap();
        }
        self.wait()
    }

    /// SIGKILL to everything at once. Returns when all of it has let go of its files and ports.
    pub fn kill(&mut self) {
        let Some(mut keeper) = self.keeper.take() else { return };
        let group = Pid::from_raw(keeper.id() as i32);
        // A descendant may have left the group.
        let family = if self.exit_status().is_none() { self.family() } else { Vec::new() };
        let _ = killpg(group, Signal::SIGKILL);
        for &pid in &family {
            let _ = kill(pid, Signal::SIGKILL);
        }
        let _ = self.child.wait();
        let is_ours = |entry: &Entry| entry.group == group || family.contains(&entry.pid);
        poll(PATIENCE, || (!living().iter().any(is_ours)).then_some(()));
        let _ = keeper.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A row of the process table.
pub(crate) struct Entry {
    pub pid: Pid,
    pub name: String,
    pub parent: Pid,
    pub group: Pid,
}

impl Entry {
    /// `None` for a process that is gone, or only waits to be reaped.
    pub fn of(pid: Pid) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        let (state, threads) = (*fields.first()?, *fields.get(17)?);
        let id = |index: usize| fields.get(index)?.parse().ok().map(Pid::from_raw);
        let entry = Self { pid, name: name.to_owned(), parent: id(1)?, group: id(2)? };
        // The first thread shows as a zombie while others still hold the files.
        (state != "Z" || threads != "1").then_some(entry)
    }
}

/// Or gone.
fn is_suspended(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    stats.all(|stat| stat.rsplit_once(") ").is_none_or(|(_, rest)| rest.starts_with(['T', 'Z', 'X'])))
}

pub(crate) fn living() -> Vec<Entry> {
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.map(Pid::from_raw).filter_map(Entry::of).collect()
}

/// Prints the end of a log, for a test that has failed.
pub(crate) fn show_log(title: &str, log: &str) {
    let lines: Vec<&str> = log.lines().collect();
    let (earlier, last) = lines.split_at(lines.len().saturating_sub(80));
    // A backtrace, or a second panic, would push the cause out of the last lines.
    let panic = earlier.iter().position(|line| line.contains("panicked at")).map_or(&[][..], |at| &lines[at..at + 2]);
    eprintln!("──── {title}\n{}", [panic, last].concat().join("\n"));
}

pub(crate) fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
