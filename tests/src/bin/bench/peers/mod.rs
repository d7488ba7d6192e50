//! How long Muster, Ansible and Salt take to deliver a file to the same hosts.

mod ansible;
mod bare;
mod network;
mod node_exporter;
mod salt;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_shared::blob::Hash;
use muster_tests::{Agent, Build, Coordinator, run};

use ansible::Ansible;
pub use bare::Bare;
use network::HOME;
pub use network::{CONTROL, Host, with_hosts};
pub use node_exporter::NodeExporter;
pub use salt::Salt;

use crate::options::Options;
use crate::table::{Row, Table, Value};
use crate::usage::time_of;

const FLEET: &str = "name = 'bench'\n[pools.edge]\n[[files]]\npath = '/payload'\nsource = 'payload'\nmode = '0644'\n";
/// Lets what a command has left running come to its end.
const PAUSE: Duration = Duration::from_millis(500);

struct Times {
    changed: Value,
    unchanged: Value,
}

pub fn measure(build: &Build, table: &Table, options: &Options) {
    let (installed, size) = (&options.peers, options.hosts);
    let rounds = if options.thorough { 9 } else { 3 };
    // One tool at a time, so that none pays for another's daemons.
    with_hosts(size, |hosts| {
        let muster = with_muster(build, hosts);
        let ansible = {
            let ansible = Ansible::start(installed, hosts, table);
            Delivery::by_peer(hosts, "from-ansible", &|| ansible.apply()).times(rounds)
        };
        let salt = {
            let salt = Salt::start(installed, hosts, table);
            Delivery::by_peer(hosts, "from-salt", &|| salt.apply()).times(rounds)
        };

        let figure = format!("`apply --at-once` of a 1 KiB file to {size} nodes");
        let row = Row::new(format!("apply-{size}"), figure, muster.changed).faster_than_all(50.0);
        table.add(row.baseline("Ansible, tuned", ansible.changed).baseline("Salt, tuned", salt.changed));
        let figure = format!("A run that changes nothing on {size} nodes");
        let row = Row::new(format!("unchanged-{size}"), figure, muster.unchanged);
        table.add(row.baseline("Ansible, tuned", ansible.unchanged).baseline("Salt, tuned", salt.unchanged));
    });
}

fn with_muster(build: &Build, hosts: &[Host]) -> Times {
    let coordinator = Coordinator::start_with(build, CONTROL, &[]);
    let source = coordinator.write("payload", "");
    coordinator.apply(FLEET);
    let join = |host: &Host| {
        let token = coordinator.join_token("edge", &["--name", &host.name]);
        host.inside(|| Agent::start(build, &token))
    };
    let agents: Vec<Agent> = hosts.iter().map(join).collect();
    coordinator.wait_until_converged(hosts.len());
    let copies = agents.iter().map(|agent| agent.path("/payload")).collect();
    let apply = || coordinator.command(&["apply", "--at-once", "--yes", "--timeout", "2m"]);
    Delivery { source, copies, command: &apply }.times(15)
}

/// A command that should make each of `copies` equal to `source`.
pub struct Delivery<'a> {
    source: PathBuf,
    copies: Vec<PathBuf>,
    command: &'a dyn Fn() -> Command,
}

impl<'a> Delivery<'a> {
    /// `file` is the name that the peer's configuration gives the copy.
    pub fn by_peer(hosts: &[Host], file: &str, command: &'a dyn Fn() -> Command) -> Self {
        let copies = hosts.iter().map(|host| host.path(file)).collect();
        Self { source: Path::new(HOME).join("files/payload"), copies, command }
    }

    fn times(&self, rounds: usize) -> Times {
        // The warm-up opens connections and fills caches.
        self.change();
        let (changed, unchanged): (Vec<_>, Vec<_>) = (0..rounds).map(|_| (self.change(), self.repeat())).unzip();
        Times { changed: Value::times(changed), unchanged: Value::times(unchanged) }
    }

    pub fn change(&self) -> Duration {
        let line = format!("{:.63}\n", Hash::of(format!("{:?}", Instant::now()).as_bytes()));
        let content = line.repeat(16);
        assert_eq!(content.len(), 1024);
        fs::create_dir_all(self.source.parent().unwrap()).and_then(|()| fs::write(&self.source, &content)).unwrap();
        let time = self.run();
        for copy in &self.copies {
            assert!(fs::read_to_string(copy).is_ok_and(|found| found == content), "{} is not new", copy.display());
        }
        time
    }

    fn repeat(&self) -> Duration {
        let version = |copy: &PathBuf| copy.metadata().map(|found| (found.ino(), found.modified().unwrap())).unwrap();
        let versions = || self.copies.iter().map(version).collect::<Vec<_>>();
        let (before, time) = (versions(), self.run());
        assert_eq!(versions(), before, "a run with nothing to change wrote a file");
        time
    }

    fn run(&self) -> Duration {
        sleep(PAUSE);
        time_of((self.command)())
    }
}

/// Of a Python package, with Python's own.
fn version_of(installed: &Path, package: &str) -> String {
    let script = "import importlib.metadata as m, platform, sys\n\
                  print(m.version(sys.argv[1]), 'on Python', platform.python_version())";
    run(network::command(installed.join("venv/bin/python")).args(["-c", script, package])).ok()
}
