//! One host of a lab: its commands, its files and its cable.

mod cgroup;
mod power;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::registry;
use crate::command::{Ran, run, run_with_input};
use crate::process::{read_log, show_log};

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

    fn directory(&self) -> PathBuf {
        registry::directory(&self.lab).join(format!("host-{}", self.number))
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory().join(name)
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
