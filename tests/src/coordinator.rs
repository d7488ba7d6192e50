//! A real `muster serve`, and the operator's command line.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::build::{Build, open_directory};
use crate::command::{Ran, run, run_with_input};
use crate::http::Http;
use crate::ports::free_port;
use crate::process::{Process, read_log, show_log};
use crate::wait::{PATIENCE, wait_for, wait_for_some};

/// `nobody`, which has neither a home nor a login shell.
const UNPRIVILEGED: u32 = 65534;

pub struct Coordinator {
    process: Option<Process>,
    build: Build,
    directory: TempDir,
    host: String,
    port: u16,
    advertise: Vec<String>,
    /// Further options of `serve`, from its next start on.
    pub options: Vec<String>,
    /// In a lab: the control network. There the coordinator runs without root.
    network: Option<PathBuf>,
    /// Added for `serve`, from its next start on.
    pub environment: Vec<(&'static str, String)>,
    /// The host and port of `--http`.
    http: Option<(String, u16)>,
}

/// An element of `muster nodes --json`.
#[derive(Debug, Clone)]
pub struct Node {
    pub id: String,
    pub name: String,
    pub pool: String,
    pub online: bool,
    pub healthy: bool,
    pub converged: bool,
    /// Empty until the node has reported.
    pub commit: String,
    pub reason: Option<String>,
    pub json: Value,
}

impl Node {
    /// Parses the whole output of `muster nodes --json`.
    pub fn list(nodes: &Value) -> Vec<Self> {
        let node = |json: &Value| {
            let text = |field: &str| json[field].as_str().unwrap_or_default().to_owned();
            let flag = |field: &str| json[field].as_bool().unwrap_or_else(|| panic!("no boolean {field} in {json}"));
            Self {
                id: text("id"),
                name: text("name"),
                pool: text("pool"),
                online: flag("online"),
                healthy: flag("healthy"),
                converged: flag("converged"),
                commit: text("commit"),
                reason: json["reason"].as_str().map(str::to_owned),
                json: json.clone(),
            }
        };
        nodes.as_array().unwrap_or_else(|| panic!("not an array: {nodes}")).iter().map(node).collect()
    }
}

impl Coordinator {
    /// The current build, on a free port of 127.0.0.1.
    pub fn start() -> Self {
        Self::start_with(&Build::current(), "127.0.0.1", &[])
    }

    /// Listens on a free port of `host` ("127.0.0.1", "[::1]"), and passes each of `advertise` to `--advertise`.
    pub fn start_with(build: &Build, host: &str, advertise: &[&str]) -> Self {
        Self::launch(build.clone(), host, free_port(), advertise, None)
    }

    pub(crate) fn launch(build: Build, host: &str, port: u16, advertise: &[&str], network: Option<PathBuf>) -> Self {
        let mut coordinator = Self::prepare(build, host, port, advertise, network);
        coordinator.restart();
        coordinator
    }

    /// Not started yet, and with no state directory.
    pub fn new(build: &Build) -> Self {
        Self::prepare(build.clone(), "127.0.0.1", free_port(), &[], None)
    }

    fn prepare(build: Build, host: &str, port: u16, advertise: &[&str], network: Option<PathBuf>) -> Self {
        let (directory, host) = (open_directory("muster-coordinator-"), host.to_owned());
        let advertise = advertise.iter().map(|&address| address.to_owned()).collect();
        let coordinator = Self {
            process: None,
            build,
            directory,
            host,
            port,
            advertise,
            options: Vec::new(),
            network,
            environment: Vec::new(),
            http: None,
        };
        fs::create_dir(coordinator.fleet_dir()).unwrap();
        if coordinator.network.is_some() {
            fs::create_dir(coordinator.state_dir()).unwrap();
            std::os::unix::fs::chown(coordinator.state_dir(), Some(UNPRIVILEGED), Some(UNPRIVILEGED)).unwrap();
        }
        coordinator
    }

    /// Starts it again on the same state and port, after stopping it if it runs. Returns once it answers.
    pub fn restart(&mut self) {
        if self.process.is_some() {
            self.stop();
        }
        let mut serve = Command::new(self.build.coordinator());
        if let Some(network) = &self.network {
            self.build = self.build.for_any_user();
            serve = Command::new("nsenter");
            serve.arg(format!("--net={}", network.display()));
            serve.args([format!("--setuid={UNPRIVILEGED}"), format!("--setgid={UNPRIVILEGED}")]);
            serve.arg(self.build.coordinator()).env("HOME", "/nonexistent").env("SHELL", "/usr/sbin/nologin");
        }
        serve.arg("serve").arg("--state-dir").arg(self.state_dir()).current_dir("/").envs(self.environment.clone());
        serve.args(&self.options);
        serve.args(self.http.iter().map(|(host, port)| format!("--http={host}:{port}")));
        serve.args(["--listen", &self.address()]).args(self.advertise.iter().flat_map(|a| ["--advertise", a]));
        let mut process = Process::spawn(without_outer_settings(&mut serve), &self.directory.path().join("log"));
        wait_for("the coordinator to answer", || {
            assert_eq!(process.exit_status(), None, "the coordinator exited");
            self.run(&["status", "--json"]).stdout.starts_with('{')
        });
        self.process = Some(process);
    }

    /// The current build, with `--http` on a free port of 127.0.0.1.
    pub fn start_with_http() -> Self {
        let mut coordinator = Self::new(&Build::current());
        coordinator.serve_http("127.0.0.1");
        coordinator
    }

    /// Starts or restarts it with `--http` on a free port of `host`, which it keeps through restarts.
    pub fn serve_http(&mut self, host: &str) {
        self.http = Some((host.to_owned(), free_port()));
        self.restart();
    }

    /// With no slash at its end.
    pub fn http_url(&self) -> String {
        let log = self.log();
        let (_, rest) = log.rsplit_once("the API are on ").expect("the coordinator has no --http");
        rest.split(['\n', ' ', '"']).next().unwrap().replace("0.0.0.0", "127.0.0.1")
    }

    /// `muster api-token create NAME --role ROLE`.
    #[track_caller]
    pub fn api_token(&self, name: &str, role: &str) -> String {
        self.run(&["api-token", "create", name, "--role", role]).ok()
    }

    /// A client for its `--http` on loopback.
    pub fn http(&self, token: Option<&str>) -> Http {
        Http::new(&self.http_url(), token)
    }

    /// `muster ARGUMENTS` as from another machine, not yet run.
    pub fn remote(&self, token: &str, arguments: &[&str]) -> Command {
        let mut command = self.command(arguments);
        command.env_remove("MUSTER_STATE_DIR").env("MUSTER_SERVER", self.http_url()).env("MUSTER_TOKEN", token);
        command
    }

    /// Restarts it as another build.
    pub fn replace_with(&mut self, build: &Build) {
        // The old build's files stay until it has stopped.
        let _old = std::mem::replace(&mut self.build, build.clone());
        self.restart();
    }

    /// SIGTERM, and waits for the exit.
    pub fn stop(&mut self) -> ExitStatus {
        self.process.take().expect("the coordinator is not running").stop()
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// SIGSTOP: it keeps its port and says nothing, until [`Self::wake`].
    pub fn suspend(&self) {
        self.running().suspend();
    }

    pub fn wake(&self) {
        self.running().wake();
    }

    fn running(&self) -> &Process {
        self.process.as_ref().expect("the coordinator is not running")
    }

    pub fn pid(&self) -> Pid {
        self.running().pid()
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Where it listens, whatever it advertises.
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn build(&self) -> &Build {
        &self.build
    }

    pub fn state_dir(&self) -> PathBuf {
        self.directory.path().join("state")
    }

    /// The operator's directory, in which `fleet.toml` lies and commands run.
    pub fn fleet_dir(&self) -> PathBuf {
        self.directory.path().join("fleet")
    }

    /// All that it has logged, through every restart.
    pub fn log(&self) -> String {
        read_log(&self.directory.path().join("log"))
    }

    /// `muster ARGUMENTS`, not yet run.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.build.coordinator());
        without_outer_settings(&mut command).env("MUSTER_STATE_DIR", self.state_dir());
        command.args(arguments).current_dir(self.fleet_dir());
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    /// Writes a file in the operator's directory.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.fleet_dir().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, content)).unwrap();
        path
    }

    /// Writes `fleet.toml`, applies it, and expects success. Gives what `apply` printed.
    #[track_caller]
    pub fn apply(&self, fleet: &str) -> String {
        self.try_apply(fleet, &[]).ok()
    }

    /// Writes `fleet.toml` and runs `apply --yes` with these further options.
    #[track_caller]
    pub fn try_apply(&self, fleet: &str, options: &[&str]) -> Ran {
        self.write("fleet.toml", fleet);
        let mut apply = self.command(&["apply", "fleet.toml", "--yes"]);
        if !options.contains(&"--timeout") {
            apply.args(["--timeout", &format!("{}s", PATIENCE.as_secs())]);
        }
        run(apply.args(options))
    }

    #[track_caller]
    pub fn set_secret(&self, name: &str, value: &str) {
        run_with_input(&mut self.command(&["secret", "set", name]), value).ok();
    }

    /// `muster join-token create --pool POOL` with these further options.
    #[track_caller]
    pub fn join_token(&self, pool: &str, options: &[&str]) -> String {
        run(self.command(&["join-token", "create", "--pool", pool]).args(options)).ok()
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.run(&["status", "--json"]).json()
    }

    #[track_caller]
    pub fn nodes(&self) -> Vec<Node> {
        Node::list(&self.run(&["nodes", "--json"]).json())
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> Option<Node> {
        self.nodes().into_iter().find(|node| node.name == name)
    }

    /// `muster node show NAME --json`.
    #[track_caller]
    pub fn show(&self, name: &str) -> Value {
        self.run(&["node", "show", name, "--json"]).json()
    }

    /// `what` completes "NAME to ...".
    #[track_caller]
    pub fn wait_for_node(&self, name: &str, what: &str, condition: impl Fn(&Node) -> bool) -> Node {
        wait_for_some(&format!("{name} to {what}"), || self.node(name).filter(&condition))
    }

    /// Waits until there are exactly `count` nodes, all online and converged.
    #[track_caller]
    pub fn wait_until_converged(&self, count: usize) -> Vec<Node> {
        let are_converged = |nodes: &Vec<Node>| nodes.len() == count && nodes.iter().all(|n| n.online && n.converged);
        wait_for_some(&format!("{count} nodes to converge"), || Some(self.nodes()).filter(are_converged))
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            show_log("the coordinator's log", &self.log());
            if self.process.is_some() {
                self.wake();
                let listed = self.run(&["nodes", "--json"]);
                let nodes = serde_json::from_str::<Vec<Value>>(&listed.stdout);
                let lines = nodes.map(|nodes| nodes.iter().map(|node| format!("{node}\n")).collect());
                show_log("muster nodes --json", &lines.unwrap_or(listed.stderr));
            }
        }
    }
}

/// A developer's own settings must never point a test at a real fleet, or at the service manager of their session.
pub(crate) fn without_outer_settings(command: &mut Command) -> &mut Command {
    let settings = ["MUSTER_SERVER", "MUSTER_TOKEN", "MUSTER_CA_FILE", "MUSTER_STATE_DIR", "MUSTER_JOIN"];
    let of_serve = ["MUSTER_LISTEN", "MUSTER_ADVERTISE", "MUSTER_STORE"];
    let of_http = ["MUSTER_HTTP", "MUSTER_HTTP_NAME", "MUSTER_TLS_CERT_FILE", "MUSTER_TLS_KEY_FILE"];
    let of_session = ["NOTIFY_SOCKET", "WATCHDOG_USEC", "JOURNAL_STREAM", "SUDO_USER"];
    settings
        .iter()
        .chain(&of_serve)
        .chain(&of_http)
        .chain(&of_session)
        .fold(command, |command, name| command.env_remove(name))
}
