//! A real agent, confined to a directory.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use muster_agent::layout::STATE_DIR;
use muster_shared::desired::Release;
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::build::Build;
use crate::command::{Ran, run};
use crate::coordinator::{Coordinator, without_outer_settings};
use crate::process::{Process, read_log, show_log};
use crate::wait::wait_for;

/// `muster-agent run --root DIR`: a launcher and its child. Paths are given as the node sees them, like "/etc/motd".
pub struct Agent {
    process: Option<Process>,
    build: Build,
    directory: TempDir,
    token: Option<String>,
    /// Added for `run`, from its next start on.
    pub environment: Vec<(&'static str, String)>,
}

impl Agent {
    /// Joins `pool` under `name`, with the coordinator's own build, and returns once the node is online and converged.
    #[track_caller]
    pub fn join(coordinator: &Coordinator, pool: &str, name: &str) -> Self {
        let agent = Self::start(coordinator.build(), &coordinator.join_token(pool, &["--name", name]));
        coordinator.wait_for_node(name, "join and converge", |node| node.online && node.converged);
        agent
    }

    /// Starts with a join token, and waits for nothing.
    pub fn start(build: &Build, token: &str) -> Self {
        let mut agent = Self::new(build);
        agent.restart_with(token);
        agent
    }

    /// An empty machine whose agent does not run yet, for a test that puts files there first.
    pub fn new(build: &Build) -> Self {
        let directory = tempfile::Builder::new().prefix("muster-agent-").tempdir().unwrap();
        fs::create_dir(directory.path().join("root")).unwrap();
        Self { process: None, build: build.clone(), directory, token: None, environment: Vec::new() }
    }

    /// [`Self::restart`], with this token in `MUSTER_JOIN` from now on.
    pub fn restart_with(&mut self, token: &str) {
        self.token = Some(token.to_owned());
        self.restart();
    }

    /// Later starts have no token.
    pub fn forget_token(&mut self) {
        self.token = None;
    }

    /// Starts it on the same root, after stopping it if it runs.
    pub fn restart(&mut self) {
        self.restart_with_options(&[]);
    }

    /// The same, with these further options of `run`.
    pub fn restart_with_options(&mut self, options: &[&str]) {
        if self.process.is_some() {
            self.stop();
        }
        let mut command = self.command(&["run"]);
        command.args(options);
        command.envs(self.token.as_ref().map(|token| ("MUSTER_JOIN", token))).envs(self.environment.clone());
        self.process = Some(Process::spawn(&mut command, &self.directory.path().join("log")));
    }

    /// Restarts it with another build as the installed binary, as a package upgrade would.
    pub fn replace_with(&mut self, build: &Build) {
        // The old build's files stay until it has stopped.
        let _old = std::mem::replace(&mut self.build, build.clone());
        self.restart();
    }

    /// SIGTERM to the launcher, and waits for its exit.
    pub fn stop(&mut self) -> ExitStatus {
        self.process.take().expect("the agent is not running").stop()
    }

    /// `kill -9` of all its processes at once, as in a power failure.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Waits until it exits by itself.
    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        self.process.take().expect("the agent is not running").wait()
    }

    /// SIGSTOP to all its processes, until [`Self::wake`].
    pub fn suspend(&self) {
        self.process.as_ref().expect("the agent is not running").suspend();
    }

    pub fn wake(&self) {
        self.process.as_ref().expect("the agent is not running").wake();
    }

    /// The launcher, then its descendants. Empty if it does not run.
    pub fn pids(&self) -> Vec<Pid> {
        self.process.as_ref().map(Process::family).unwrap_or_default()
    }

    /// `muster-agent ARGUMENTS --root DIR`, not yet run.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.build.agent());
        without_outer_settings(&mut command).args(arguments).arg("--root").arg(self.root());
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    /// All that it has logged, through every restart.
    pub fn log(&self) -> String {
        read_log(&self.directory.path().join("log"))
    }

    pub fn root(&self) -> PathBuf {
        self.directory.path().join("root")
    }

    /// Where a path of the node really lies.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.root().join(path.strip_prefix("/").unwrap_or(path))
    }

    /// `None` if there is no such file.
    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        match fs::read(self.path(&path)) {
            Ok(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => panic!("cannot read {}: {error}", path.as_ref().display()),
        }
    }

    /// Writes in place, as an editor would, and makes the parent directories.
    #[track_caller]
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, content)).unwrap();
    }

    /// Waits until the launcher runs this candidate.
    #[track_caller]
    pub fn wait_for_trial(&self, release: &Release) {
        let slot = self.path(format!("{STATE_DIR}/slots/{}", release.binary.unwrap().hash));
        let runs_it = |pid: &Pid| fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|path| path == slot);
        wait_for("the candidate to run", || self.pids().iter().any(runs_it));
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let name = fs::read_to_string(self.path("/etc/hostname")).unwrap_or("an unnamed node".to_owned());
            show_log(&format!("the log of the agent on {}", name.trim()), &self.log());
        }
    }
}
