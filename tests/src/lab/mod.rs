//! Real Debian hosts on one machine, each with systemd as PID 1, sshd, keepalived and a network stack of its own.
//!
//! The hosts and the control network share one bridge, which has no route out. All of this needs root.

mod client;
mod host;
mod image;
mod masters;
mod probe;
mod registry;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sched::{CloneFlags, setns};

pub use client::{Client, Pace, Tally};
pub use host::Host;
pub use masters::{Masters, Reign};
pub use probe::{Attempts, Probe};
pub use registry::{MAX_HOSTS, remove_leftovers};

use crate::build::Build;
use crate::command::{Ran, run};
use crate::coordinator::Coordinator;
use registry::Reservation;

/// The control network's addresses. Host N has 10.77.0.(10 + N) and fd77::(10 + N); from .100 on, all are free.
pub const CONTROL: &str = "10.77.0.1";
pub const CONTROL_V6: &str = "fd77::1";
pub const COORDINATOR_PORT: u16 = 7447;

/// Dropping it takes everything down. Declare it before the coordinator, so that it is dropped last.
pub struct Lab {
    hosts: Vec<Host>,
    reservation: Reservation,
}

impl Lab {
    /// Boots `count` hosts, and returns when each accepts SSH. Waits first while other labs hold too many.
    pub fn start(count: usize) -> Self {
        assert!(nix::unistd::geteuid().is_root(), "the lab needs root; scripts/test and scripts/lab use sudo for it");
        let image = image::get_or_build();
        let reservation = Reservation::wait_for(count);
        let hosts = (1..=count).map(|number| Host::of(reservation.name(), number)).collect();
        let lab = Self { hosts, reservation };

        generate_key(&lab.key_file());
        run(Command::new("ip").args(["netns", "add", lab.name()])).ok();
        lab.sh(&format!(
            "ip link set lo up
             ip link add br0 address 02:77:00:00:00:01 type bridge mcast_snooping 0
             ip address add {CONTROL}/24 dev br0
             ip address add {CONTROL_V6}/64 dev br0 nodad
             ip link set br0 up"
        ));
        for host in &lab.hosts {
            host.create(&image, &lab.public_key());
            host.power_on();
        }
        lab.hosts.iter().for_each(Host::wait_until_up);
        lab
    }

    pub fn name(&self) -> &str {
        self.reservation.name()
    }

    /// Hosts count from 1.
    pub fn host(&self, number: usize) -> &Host {
        &self.hosts[number - 1]
    }

    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// The private key with which root can log in to every host.
    pub fn key_file(&self) -> PathBuf {
        registry::directory(self.name()).join("key")
    }

    pub fn private_key(&self) -> String {
        fs::read_to_string(self.key_file()).unwrap()
    }

    pub fn public_key(&self) -> String {
        fs::read_to_string(self.key_file().with_extension("pub")).unwrap().trim().to_owned()
    }

    /// A coordinator on the control network, run as `nobody`. Its fleet directory has the lab's key as `bootstrap`.
    pub fn coordinator(&self, build: &Build) -> Coordinator {
        let advertise = [format!("{CONTROL}:{COORDINATOR_PORT}"), format!("[{CONTROL_V6}]:{COORDINATOR_PORT}")];
        let advertise = advertise.each_ref().map(String::as_str);
        let coordinator =
            Coordinator::launch(build.clone(), "[::]", COORDINATOR_PORT, &advertise, Some(self.network()));
        coordinator.write("bootstrap", self.private_key());
        coordinator
    }

    /// A program on the control network, not yet run.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.network().display())).arg(program);
        command
    }

    /// Runs a shell script on the control network.
    #[track_caller]
    pub fn run(&self, script: &str) -> Ran {
        run(self.command("sh").args(["-ec", script]))
    }

    /// [`Self::run`], expecting success. Gives the output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).ok()
    }

    /// Runs `work` on a thread whose sockets and child processes are on the control network.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let entered = || {
            enter(&self.network());
            work()
        };
        std::thread::scope(|scope| scope.spawn(entered).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Starts connecting to a TCP address from the control network, again and again.
    pub fn probe(&self, address: &str) -> Probe {
        Probe::start(self.network(), address.parse().unwrap())
    }

    /// Starts sending HTTP requests to an address from the control network.
    pub fn client(&self, address: &str, pace: Pace) -> Client {
        Client::start(self.network(), address.parse().unwrap(), pace)
    }

    /// Starts watching which hosts have an IP address.
    pub fn masters(&self, address: &str) -> Masters {
        Masters::start(self.hosts.clone(), address.parse().unwrap())
    }

    fn network(&self) -> PathBuf {
        registry::network(self.name())
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.hosts.iter().for_each(Host::show_logs);
        }
    }
}

/// Moves the calling thread into a network namespace.
fn enter(network: &Path) {
    setns(fs::File::open(network).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
}

fn generate_key(path: &Path) {
    run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f"]).arg(path)).ok();
}
