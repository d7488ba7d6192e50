//! One host of a lab.

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{generate_key, registry};
use crate::command::{Ran, run, run_with_input};
use crate::process::{living, read_log, show_log};
use crate::wait::{PATIENCE, poll, wait_for};

/// It begins as `unnamed-N`, with keepalived and HAProxy installed but not enabled.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    lab: String,
    number: usize,
}

impl Host {
    /// A host of a lab that is running, perhaps in another process.
    pub fn of(lab: &str, number: usize) -> Self {
        Self { lab: lab.to_owned(), number }
    }

    pub fn address(&self) -> String {
        format!("10.77.0.{}", 10 + self.number)
    }

    pub fn address_v6(&self) -> String {
        format!("fd77::{}", 10 + self.number)
    }

    /// A program as root inside the host, not yet run.
    #[track_caller]
    pub fn command(&self, program: &str) -> Command {
        self.command_if_on(program).unwrap_or_else(|| panic!("host {} is not running", self.number))
    }

    fn command_if_on(&self, program: &str) -> Option<Command> {
        let mut command = Command::new("nsenter");
        command.args(["--all", "--target", &self.init()?.to_string(), "env", "-i", "HOME=/root"]);
        command.args(["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", program]);
        Some(command)
    }

    /// Runs a shell script as root inside the host. It stops at the first command that fails.
    #[track_caller]
    pub fn run(&self, script: &str) -> Ran {
        run(self.command("sh").args(["-ec", script]))
    }

    /// [`Self::run`], expecting success. Gives the output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).ok()
    }

    /// `None` if there is no such file.
    #[track_caller]
    pub fn read(&self, path: &str) -> Option<String> {
        let ran = run(self.command("cat").arg(path));
        assert!(ran.succeeded() || ran.stderr.contains("No such file"), "expected success of {ran}");
        ran.succeeded().then_some(ran.stdout)
    }

    /// Writes in place, and makes the parent directories.
    #[track_caller]
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let script = r#"mkdir -p "$(dirname "$0")" && cat >"$0""#;
        run_with_input(self.command("sh").args(["-c", script, path]), content).ok();
    }

    /// Copies a program of this machine into the host, in place of any that is there.
    #[track_caller]
    pub fn upload(&self, program: &Path, path: &str) {
        self.write(&format!("{path}.upload"), fs::read(program).unwrap());
        run(self.command("sh").args(["-c", r#"chmod 755 "$0.upload" && mv "$0.upload" "$0""#, path])).ok();
    }

    #[track_caller]
    pub fn exists(&self, path: &str) -> bool {
        run(self.command("stat").arg(path)).succeeded()
    }

    #[track_caller]
    pub fn hostname(&self) -> String {
        self.sh("uname -n")
    }

    #[track_caller]
    pub fn is_active(&self, unit: &str) -> bool {
        run(self.command("systemctl").args(["is-active", unit])).succeeded()
    }

    /// One property of a unit, like "MainPID".
    #[track_caller]
    pub fn property(&self, unit: &str, name: &str) -> String {
        run(self.command("systemctl").args(["show", "--value", "-p", name, unit])).ok()
    }

    #[track_caller]
    pub fn journal(&self, unit: &str) -> String {
        run(self.command("journalctl").args(["--no-pager", "-o", "cat", "-u", unit])).ok()
    }

    /// Whether it has this IP address now.
    #[track_caller]
    pub fn holds(&self, address: &str) -> bool {
        self.sh("ip -o address").contains(&format!(" {address}/"))
    }

    /// "type base64".
    #[track_caller]
    pub fn host_key(&self) -> String {
        self.sh("cut -d ' ' -f 1,2 /etc/ssh/ssh_host_ed25519_key.pub")
    }

    /// Adds a user with the lab's key and passwordless sudo.
    #[track_caller]
    pub fn add_sudo_user(&self, user: &str, shell: &str) {
        self.sh(&format!(
            "useradd --create-home --shell {shell} --password '*' {user}
             cp -r /root/.ssh /home/{user}/ && chown -R {user}: /home/{user}
             echo '{user} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/{user}"
        ));
    }

    /// Installs the coordinator's agent as a service. It joins in its own time.
    #[track_caller]
    pub fn join(&self, coordinator: &crate::Coordinator, pool: &str, name: &str) {
        self.upload(&coordinator.build().agent(), "/root/muster-agent");
        self.sh(&format!("/root/muster-agent install --join {}", coordinator.join_token(pool, &["--name", name])));
    }

    /// Meanwhile the host cannot run an agent that is not static, as cargo builds it by default.
    #[track_caller]
    pub fn without_libgcc<T>(&self, work: impl FnOnce() -> T) -> T {
        let library = self.sh("ls /usr/lib/*/libgcc_s.so.1");
        self.sh(&format!("mv {library} /root/libgcc"));
        let result = work();
        self.sh(&format!("mv /root/libgcc {library}"));
        result
    }

    /// Every file in the places that a claim touches, with its owner, mode and checksum.
    #[track_caller]
    pub fn footprint(&self) -> String {
        self.sh(r"cd /
            find etc/muster* etc/ssh etc/systemd/system etc/hostname etc/hosts usr/local/bin var/lib/muster* \
                root/.ssh home/*/.ssh run/muster-claim* -printf '%p %u %m\n' -type f -exec cksum {} + 2>/dev/null | sort")
    }

    /// Cuts it off behind the switch: its link stays up, and nothing gets through. That lasts through a reboot.
    pub fn cut(&self) {
        fs::write(self.file("cut"), "").unwrap();
        self.set_port(&["nomaster"]);
    }

    pub fn mend(&self) {
        let _ = fs::remove_file(self.file("cut"));
        self.set_port(&["master", "br0"]);
    }

    pub(super) fn is_cut(&self) -> bool {
        self.file("cut").exists()
    }

    /// Each boot has a new one.
    pub(super) fn network(&self) -> PathBuf {
        registry::network(&format!("{}-{}", self.lab, self.number))
    }

    fn set_port(&self, setting: &[&str]) {
        let port = format!("port{}", self.number);
        let ran = run(Command::new("ip").args(["-n", &self.lab, "link", "set", &port]).args(setting));
        assert!(ran.succeeded() || self.init().is_none(), "expected success of {ran}");
    }

    /// An orderly reboot. Returns when it is up again.
    pub fn reboot(&self) {
        let before = self.init();
        // The reboot may kill the command that asked for it.
        let _ = self.run("systemctl reboot");
        wait_for(&format!("host {} to go down", self.number), || self.init() != before);
        self.wait_until_up();
    }

    /// SIGKILL of every process at once. What they wrote stays, synced or not.
    pub fn power_off(&self) {
        wait_for(&format!("host {} to lose power", self.number), || {
            if let Some(init) = self.init() {
                let _ = kill(init, Signal::SIGKILL);
            }
            !self.file("powered").exists()
        });
    }

    /// Starts a host that is off. Returns when it is up.
    pub fn boot(&self) {
        self.power_on();
        self.wait_until_up();
    }

    /// [`Self::power_off`], then [`Self::boot`].
    pub fn lose_power(&self) {
        self.power_off();
        self.boot();
    }

    pub(super) fn power_on(&self) {
        File::create_new(self.file("powered")).expect("the host is already on");
        let log = File::options().create(true).append(true).open(self.file("log")).unwrap();
        let mut power = Command::new("setsid");
        power.args(["--fork", "sh", "-c", include_str!("power.sh"), "power", &self.lab, &self.number.to_string()]);
        power.current_dir(self.directory()).env_remove("NOTIFY_SOCKET");
        assert!(power.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).status().unwrap().success());
    }

    pub(super) fn wait_until_up(&self) {
        wait_for(&format!("host {} to start sshd", self.number), || {
            assert!(self.file("powered").exists(), "host {} halted: {}", self.number, read_log(&self.file("log")));
            let systemctl = self.command_if_on("systemctl");
            systemctl.is_some_and(|mut systemctl| run(systemctl.args(["is-active", "ssh.service"])).succeeded())
        });
    }

    fn directory(&self) -> PathBuf {
        registry::directory(&self.lab).join(format!("host-{}", self.number))
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory().join(name)
    }

    /// The host's PID 1.
    fn init(&self) -> Option<Pid> {
        let nspawn = Pid::from_raw(fs::read_to_string(self.file("nspawn.pid")).ok()?.trim().parse().ok()?);
        let is_init = |name: &str| matches!(name, "systemd" | "systemd-shutdow");
        living().into_iter().find(|entry| entry.parent == nspawn && is_init(&entry.name)).map(|entry| entry.pid)
    }

    pub(super) fn create(&self, image: &Path, root_key: &str) {
        fs::DirBuilder::new().mode(0o700).create(self.directory()).unwrap();
        fs::write(self.file("cgroups"), cgroups_for(&format!("{}-{}", self.lab, self.number))).unwrap();
        generate_key(&self.file("ssh_host_ed25519_key"));
        // With `volatile`, a sync in a host does not wait for all else that this machine has written.
        let script = r#"
            umask 022
            mkdir upper work root
            mount -t overlay overlay -o "lowerdir=$1,upperdir=$PWD/upper,workdir=$PWD/work,volatile" "$PWD/root"
            cd root
            echo "$2" >etc/hostname
            printf '127.0.0.1\tlocalhost\n127.0.1.1\t%s\n::1\tlocalhost ip6-localhost\n' "$2" >etc/hosts
            rm -f etc/machine-id etc/resolv.conf etc/ssh/ssh_host_* etc/systemd/system/timers.target.wants/*
            touch etc/machine-id etc/resolv.conf
            mv ../ssh_host_* etc/ssh/
            mkdir -p -m 700 root/.ssh
            (umask 077 && echo "$3" >root/.ssh/authorized_keys)
            systemctl --quiet --root . disable haproxy keepalived
        "#;
        let mut create = Command::new("sh");
        create.args(["-ec", script, "create"]).arg(image).args([&format!("unnamed-{}", self.number), root_key]);
        run(create.current_dir(self.directory())).ok();
    }

    /// Removes whatever there is of this host, and says whether all is gone.
    pub(super) fn destroy(&self) -> bool {
        if !self.directory().exists() {
            return true;
        }
        let groups = fs::read_to_string(self.file("cgroups")).unwrap_or_default();
        let emptied = poll(PATIENCE, || groups.lines().all(|group| remove_cgroup(Path::new(group))).then_some(()));
        let _ = run(Command::new("ip").args(["netns", "delete", &format!("{}-{}", self.lab, self.number)]));
        let _ = run(Command::new("umount").arg("--lazy").arg(self.file("root")));
        emptied.is_some() && fs::remove_dir_all(self.directory()).is_ok()
    }

    pub(super) fn show_logs(&self) {
        let units = ["-u", "muster*", "-u", "keepalived", "-u", "haproxy"];
        let log = match self.command_if_on("journalctl") {
            Some(mut journalctl) => run(journalctl.args(["--no-pager", "-o", "short-precise"]).args(units)).stdout,
            None => read_log(&self.file("log")),
        };
        show_log(&format!("the log of host {}", self.number), &log);
    }
}

/// One line for each hierarchy in which a host's systemd needs a cgroup of its own, below this process's.
fn cgroups_for(name: &str) -> String {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let is_unified = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    let below = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let hierarchy = match controllers {
            "" if is_unified => "/sys/fs/cgroup",
            "" => "/sys/fs/cgroup/unified",
            "name=systemd" if !is_unified => "/sys/fs/cgroup/systemd",
            _ => return None,
        };
        Path::new(hierarchy).exists().then(|| format!("{hierarchy}{}/{name}\n", path.trim_end_matches('/')))
    };
    own.lines().filter_map(below).collect()
}

/// Kills what runs in a cgroup and below it, and says whether it is gone. Dying takes a moment, so call it again.
fn remove_cgroup(group: &Path) -> bool {
    let pids = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    for pid in pids.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid > 1) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    for child in fs::read_dir(group).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir()) {
        remove_cgroup(&child.path());
    }
    fs::remove_dir(group).is_ok() || !group.exists()
}
