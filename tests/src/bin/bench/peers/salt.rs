//! A salt-master on the control host, and a salt-minion on each host.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_tests::run;
use nix::unistd::Pid;
use serde_json::Value;

use super::network::{self, CONTROL, Daemon, HOME, Host, config};
use crate::table::Table;

pub struct Salt {
    installed: PathBuf,
    minions: Vec<Daemon>,
    _master: Daemon,
}

impl Salt {
    /// Returns once every minion answers.
    pub fn start(installed: &Path, hosts: &[Host], table: &Table) -> Self {
        let home = Path::new(HOME);
        for directory in ["salt", "files"] {
            fs::create_dir_all(home.join(directory)).unwrap();
        }
        fs::copy(config("salt-master.yml"), home.join("salt/master")).unwrap();
        fs::copy(config("payload.sls"), home.join("files/payload.sls")).unwrap();
        let mut master = Daemon::start(&mut command(installed, "salt-master"), home.join("master.log"));
        let listens = |port: u16| TcpStream::connect((CONTROL, port)).is_ok();
        master.wait_for("salt-master to listen", || listens(4505) && listens(4506));

        let start = |host: &Host| {
            fs::create_dir(host.path("salt")).unwrap();
            fs::copy(config("salt-minion.yml"), host.path("salt/minion")).unwrap();
            host.start("minion.log", &mut command(installed, "salt-minion"))
        };
        let mut minions: Vec<Daemon> = hosts.iter().map(start).collect();
        for (minion, host) in minions.iter_mut().zip(hosts) {
            let key = home.join("salt/etc/salt/pki/master/minions").join(&host.name);
            minion.wait_for("its key to be accepted", || key.exists());
        }
        master.wait_for("every minion to answer", || {
            let ping = run(command(installed, "salt").args(["--out=json", "--static", "*", "test.ping"]));
            let answers: Value = serde_json::from_str(&ping.stdout).unwrap_or_default();
            hosts.iter().all(|host| answers[&host.name] == true)
        });
        table.version("Salt", &super::version_of(installed, "salt"));
        Self { installed: installed.to_owned(), minions, _master: master }
    }

    pub fn apply(&self) -> Command {
        let mut command = command(&self.installed, "salt");
        // After the timeout, 5 s by default, it would ask each minion in another job whether it is still at work.
        command.args(["--timeout=120", "*", "state.apply", "payload"]);
        command
    }

    /// The processes of the first host's minion.
    pub fn minion(&self) -> Vec<Pid> {
        self.minions[0].process.family()
    }
}

fn command(installed: &Path, program: &str) -> Command {
    let mut command = network::command(installed.join("venv/bin").join(program));
    command.arg(format!("--config-dir={HOME}/salt"));
    command
}
