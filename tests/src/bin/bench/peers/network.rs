//! Light hosts: plain processes in network, mount and hostname namespaces, on a bridge with no route out.
//!
//! No namespace has a name, so each goes with its last process. All of this needs root.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_tests::{Process, repository, run};
use nix::sched::{CloneFlags, setns, unshare};
use tempfile::TempDir;

pub const CONTROL: &str = "10.78.0.1";
/// Where each host, and the control host, sees a directory of its own. It is root's home too.
pub const HOME: &str = "/run/host";

pub struct Host {
    pub name: String,
    directory: PathBuf,
    namespaces: [File; 3],
}

/// Runs `work` on the control host: a thread whose sockets and child processes are on the hosts' network.
pub fn with_hosts(count: u8, work: impl FnOnce(&[Host]) + Send) {
    assert!(nix::unistd::geteuid().is_root(), "light hosts need root; scripts/bench uses sudo for them");
    let directory = tempfile::Builder::new().prefix("muster-bench-").tempdir().unwrap();
    on_a_thread(|| {
        become_control(&directory, count);
        let hosts: Vec<Host> = (1..=count).map(|number| Host::create(directory.path(), number)).collect();
        work(&hosts);
    });
}

fn become_control(directory: &TempDir, count: u8) {
    let directory = directory.path();
    let names: String = (1..=count).map(|number| format!("{} {}\n", address(number), name(number))).collect();
    let etc = [
        ("hosts", format!("127.0.0.1 localhost\n{CONTROL} control\n{names}")),
        // Nothing asks the DNS.
        ("nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files\n".to_owned()),
        ("passwd", format!("root:*:0:0::{HOME}:/bin/sh\nsshd:*:100:65534::/run/sshd:/usr/sbin/nologin\n")),
        ("shadow", "root:*:::::::\n".to_owned()),
    ];
    leave_namespaces("control");
    // A new /run hides the sockets of this machine's services.
    sh(&format!(
        "mount --make-rprivate /
         mount -t tmpfs -o mode=755 tmpfs /run
         mkdir {HOME} /run/sshd
         ip link set lo up
         ip link add br0 type bridge
         ip address add {CONTROL}/24 dev br0
         ip link set br0 up"
    ));
    for (file, content) in etc {
        fs::write(directory.join(file), content).unwrap();
        bind(&directory.join(file), &format!("/etc/{file}"));
    }
    make_home(&directory.join("control"));
}

impl Host {
    fn create(parent: &Path, number: u8) -> Self {
        let (name, directory) = (name(number), parent.join(name(number)));
        let namespaces = on_a_thread(|| {
            leave_namespaces(&name);
            make_home(&directory);
            ["net", "uts", "mnt"].map(|kind| File::open(format!("/proc/thread-self/ns/{kind}")).unwrap())
        });
        let network = format!("/proc/{}/fd/{}", std::process::id(), namespaces[0].as_raw_fd());
        sh(&format!("ip link add {name} up master br0 type veth peer name eth0 netns {network}"));
        let host = Self { name, directory, namespaces };
        host.inside(|| {
            sh(&format!("ip link set lo up; ip address add {}/24 dev eth0; ip link set eth0 up", address(number)))
        });
        host
    }

    /// Runs `work` on a thread whose sockets and child processes are on this host.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_a_thread(|| {
            unshare(CloneFlags::CLONE_FS).unwrap();
            self.namespaces.iter().for_each(|namespace| setns(namespace, CloneFlags::empty()).unwrap());
            work()
        })
    }

    /// Where a file of its home really lies.
    pub fn path(&self, file: &str) -> PathBuf {
        self.directory.join(file)
    }

    pub fn start(&self, log: &str, command: &mut Command) -> Daemon {
        self.inside(|| Daemon::start(command, self.path(log)))
    }
}

/// A process that shows its log if the benchmark fails.
pub struct Daemon {
    pub process: Process,
    log: PathBuf,
}

impl Daemon {
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        Self { process: Process::spawn(command, &log), log }
    }

    /// Waits until `condition` holds, and gives up at once if the process has ended.
    pub fn wait_for(&mut self, what: &str, mut condition: impl FnMut() -> bool) {
        muster_tests::wait_for(what, || {
            assert_eq!(self.process.exit_status(), None, "it exited while waiting for {what}");
            condition()
        });
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("──── {}\n{}", self.log.display(), lines[lines.len().saturating_sub(20)..].join("\n"));
        }
    }
}

/// A peer's program, with none of the user's settings. It runs in [`HOME`].
pub fn command(program: PathBuf) -> Command {
    assert!(program.exists(), "{} is missing; scripts/bench-peers installs it", program.display());
    let mut command = Command::new(program);
    command.env_clear().envs([("HOME", HOME), ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"), ("LANG", "C.UTF-8")]);
    command.current_dir(HOME);
    command
}

/// The peers' configuration is the same on every host.
pub fn config(file: &str) -> PathBuf {
    repository().join("tests/src/bin/bench/peers/config").join(file)
}

fn name(number: u8) -> String {
    format!("host-{number}")
}

fn address(number: u8) -> String {
    format!("10.78.0.{}", 10 + number)
}

fn leave_namespaces(hostname: &str) {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS).unwrap();
    nix::unistd::sethostname(hostname).unwrap();
}

fn make_home(directory: &Path) {
    fs::create_dir(directory).unwrap();
    bind(directory, HOME);
}

fn bind(from: &Path, to: &str) {
    run(Command::new("mount").arg("--bind").arg(from).arg(to)).ok();
}

fn sh(script: &str) {
    run(Command::new("sh").args(["-ec", script])).ok();
}

fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
