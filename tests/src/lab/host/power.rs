//! Making a host, switching it on and off, and removing it.

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Host, cgroup};
use crate::command::run;
use crate::lab::generate_key;
use crate::process::{living, read_log};
use crate::wait::{PATIENCE, poll, wait_for};

impl Host {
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

    pub(in crate::lab) fn power_on(&self) {
        File::create_new(self.file("powered")).expect("the host is already on");
        let log = File::options().create(true).append(true).open(self.file("log")).unwrap();
        let mut power = Command::new("setsid");
        power.args(["--fork", "sh", "-c", include_str!("power.sh"), "power", &self.lab, &self.number.to_string()]);
        power.current_dir(self.directory()).env_remove("NOTIFY_SOCKET");
        assert!(power.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).status().unwrap().success());
    }

    pub(in crate::lab) fn wait_until_up(&self) {
        wait_for(&format!("host {} to start sshd", self.number), || {
            assert!(self.file("powered").exists(), "host {} halted: {}", self.number, read_log(&self.file("log")));
            let systemctl = self.command_if_on("systemctl");
            systemctl.is_some_and(|mut systemctl| run(systemctl.args(["is-active", "ssh.service"])).succeeded())
        });
    }

    /// The host's PID 1.
    pub(super) fn init(&self) -> Option<Pid> {
        let nspawn = Pid::from_raw(fs::read_to_string(self.file("nspawn.pid")).ok()?.trim().parse().ok()?);
        let is_init = |name: &str| matches!(name, "systemd" | "systemd-shutdow");
        living().into_iter().find(|entry| entry.parent == nspawn && is_init(&entry.name)).map(|entry| entry.pid)
    }

    pub(in crate::lab) fn create(&self, image: &Path, root_key: &str) {
        fs::DirBuilder::new().mode(0o700).create(self.directory()).unwrap();
        fs::write(self.file("cgroups"), cgroup::paths_for(&format!("{}-{}", self.lab, self.number))).unwrap();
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
    pub(in crate::lab) fn destroy(&self) -> bool {
        if !self.directory().exists() {
            return true;
        }
        let groups = fs::read_to_string(self.file("cgroups")).unwrap_or_default();
        let emptied = poll(PATIENCE, || groups.lines().all(|group| cgroup::remove(Path::new(group))).then_some(()));
        let _ = run(Command::new("ip").args(["netns", "delete", &format!("{}-{}", self.lab, self.number)]));
        let _ = run(Command::new("umount").arg("--lazy").arg(self.file("root")));
        emptied.is_some() && fs::remove_dir_all(self.directory()).is_ok()
    }
}
