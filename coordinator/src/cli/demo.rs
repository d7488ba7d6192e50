//! `muster demo`: a real coordinator and three real confined agents, on loopback and in a temporary directory.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use super::client::Client;
use super::output::say;
use super::stdout;
use crate::api::views::{NodeView, StatusView};

const FLEET: &str = include_str!("../../../examples/demo/fleet.toml");
const MOTD: &str = include_str!("../../../examples/demo/motd.j2");
const MACHINES: [&str; 3] = ["machine-a", "machine-b", "machine-c"];

struct Demo {
    directory: PathBuf,
    muster: PathBuf,
    agent: PathBuf,
    /// The coordinator comes first.
    processes: Vec<Child>,
}

pub async fn run() -> Result<()> {
    let agent = crate::daemon::agent_path()?;
    ensure!(agent.exists(), "the demo needs {}; `cargo build` makes both programs", agent.display());
    let directory = tempfile::Builder::new().prefix("muster-demo-").tempdir()?;
    let mut demo =
        Demo { directory: directory.path().to_owned(), muster: std::env::current_exe()?, agent, processes: Vec::new() };
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let result = tokio::select! {
        result = stdout::while_read(demo.tour()) => result,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    };
    let result = result.map_err(|error| error.context(demo.logs()));
    demo.stop().await;
    directory.close().context("cannot remove the demo's directory")?;
    say("\nThe demo has stopped, and its files are removed.");
    result
}

async fn until(what: &str, holds: impl AsyncFn() -> bool) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds().await {
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
}

impl Demo {
    async fn tour(&mut self) -> Result<()> {
        let (state, fleet) = (self.directory.join("state"), self.directory.join("fleet.toml"));
        fs::write(&fleet, FLEET)?;
        fs::write(self.directory.join("motd.j2"), MOTD)?;

        let serve = ["serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"];
        say(format!("1. A coordinator starts on an empty directory.\n\n$ muster {} &", serve.join(" ")));
        self.start("coordinator", self.command(&self.muster, &serve))?;
        let answers =
            async || async { Client::local(Some(&state))?.get::<StatusView>(&["status"]).await }.await.is_ok();
        until("the coordinator", answers).await?;
        let client = Client::local(Some(&state))?;

        say(format!("\n2. One file describes the fleet.\n\n$ cat fleet.toml motd.j2\n{FLEET}\n{MOTD}"));
        self.muster(&["apply", "fleet.toml", "--yes"]).await?;

        say("\n3. Three agents join with a token. Each is confined to a directory, which stands in for its machine.\n");
        say("$ export MUSTER_JOIN=$(muster join-token create --pool web --uses 3)");
        let token = self.output_of(&["join-token", "create", "--pool", "web", "--uses", "3"]).await?;
        for (count, machine) in (1..).zip(MACHINES) {
            say(format!("$ muster-agent run --root {machine} &"));
            fs::create_dir(self.directory.join(machine))?;
            let mut agent = self.command(&self.agent, &["run", "--root", machine]);
            agent.env("MUSTER_JOIN", &token);
            self.start(machine, agent)?;
            let converged = |nodes: Vec<NodeView>| nodes.iter().filter(|node| node.converged).count() == count;
            until("the agents to converge", async || client.get(&["nodes"]).await.is_ok_and(converged)).await?;
        }
        // The others hear of a new member a moment after it has converged.
        let motd = self.directory.join("machine-a/etc/motd");
        until("the list of members", async || fs::read_to_string(&motd).is_ok_and(|text| text.contains("web-3")))
            .await?;
        say("\nThey have their names, and their files:\n");
        self.cat(&["machine-c/etc/hostname", "machine-a/etc/motd"])?;

        say("\n4. A file that is changed by hand is put back.\n\n$ echo oops > machine-a/etc/motd");
        let wanted = fs::read(&motd)?;
        fs::write(&motd, "oops\n")?;
        let spoiled = Instant::now();
        until("the file to be put back", async || fs::read(&motd).is_ok_and(|found| found == wanted)).await?;
        let took = spoiled.elapsed().as_millis();
        self.cat(&["machine-a/etc/motd"])?;
        say(format!(
            "\nThat took {took} ms.\n\n5. A change to the fleet file is shown first, and goes out in waves.\n"
        ));
        say("$ sed -i s/Welcome/Grüezi/ fleet.toml");
        fs::write(&fleet, FLEET.replace("Welcome", "Grüezi"))?;
        self.muster(&["apply", "fleet.toml", "--yes"]).await?;

        say("\n6. The fleet.\n");
        self.muster(&["nodes"]).await?;
        self.invite().await
    }

    async fn invite(&self) -> Result<()> {
        if !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
            say(
                "\nTo keep playing with this fleet, run `muster demo` on a terminal: there it stays up, with its dashboard.",
            );
            return Ok(());
        }
        let quoted = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
        let programs = quoted(self.muster.parent().unwrap_or(Path::new(".")));
        let dashboard = self.dashboard().await?;
        say(format!(
            "\nThe fleet stays up until you press Ctrl-C. Watch it in a browser on this machine:\n
  {dashboard}\n
To keep playing with it, in another terminal:\n
  cd {}
  export MUSTER_STATE_DIR=$PWD/state PATH={programs}:$PATH
  muster status
  muster node show web-1
  muster-agent status --root machine-a
  $EDITOR fleet.toml && muster apply
  muster rollback
  muster events",
            quoted(&self.directory)
        ));
        std::future::pending().await
    }

    /// A link that signs in. It is only printed: a browser's command line would show the token to other users.
    async fn dashboard(&self) -> Result<String> {
        // The system chose the port, and only the log tells which.
        let log = fs::read_to_string(self.directory.join("coordinator.log"))?;
        let url = log.split_whitespace().find(|word| word.starts_with("http://127.0.0.1:"));
        let url = url.context("the coordinator's log does not name its HTTP port")?;
        let token = self.output_of(&["api-token", "create", "dashboard", "--role", "read"]).await?;
        Ok(format!("{url}/#token={token}"))
    }

    async fn output_of(&self, arguments: &[&str]) -> Result<String> {
        let output = self.command(&self.muster, arguments).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    fn command(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&self.directory).stdin(Stdio::null()).kill_on_drop(true);
        // The operator's own settings could lead to a real fleet.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"MUSTER_")) {
            command.env_remove(name);
        }
        command.env("MUSTER_STATE_DIR", self.directory.join("state")).env_remove("NOTIFY_SOCKET");
        command
    }

    fn start(&mut self, name: &str, mut command: Command) -> Result<()> {
        let log = File::create(self.directory.join(format!("{name}.log")))?;
        // In groups of their own, so that Ctrl-C reaches only the demo, which stops them in order.
        self.processes.push(command.stdout(log.try_clone()?).stderr(log).process_group(0).spawn()?);
        Ok(())
    }

    async fn muster(&self, arguments: &[&str]) -> Result<()> {
        say(format!("$ muster {}", arguments.join(" ")));
        if !self.command(&self.muster, arguments).status().await?.success() {
            bail!("`muster {}` failed", arguments.join(" "));
        }
        Ok(())
    }

    fn cat(&self, paths: &[&str]) -> Result<()> {
        for path in paths {
            say(format!("$ cat {path}\n{}", fs::read_to_string(self.directory.join(path))?.trim_end()));
        }
        Ok(())
    }

    fn logs(&self) -> String {
        let log = |name: &str| {
            Some(format!("--- {name}\n{}", fs::read_to_string(self.directory.join(format!("{name}.log"))).ok()?))
        };
        format!(
            "the demo failed\n{}---",
            ["coordinator"].into_iter().chain(MACHINES).filter_map(log).collect::<String>()
        )
    }

    async fn stop(&mut self) {
        for mut process in self.processes.drain(..).rev() {
            if let Some(pid) = process.id() {
                let _ = kill(Pid::from_raw(pid as i32), Signal::SIGTERM);
            }
            if tokio::time::timeout(Duration::from_secs(10), process.wait()).await.is_err() {
                let _ = process.kill().await;
            }
        }
    }
}
