//! Ansible, and an sshd on each host.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_tests::run;

use super::network::{self, Daemon, HOME, Host, config};
use crate::table::Table;

pub struct Ansible {
    installed: PathBuf,
    _servers: Vec<Daemon>,
}

impl Ansible {
    pub fn start(installed: &Path, hosts: &[Host], table: &Table) -> Self {
        let home = Path::new(HOME);
        let public_key = generate_key(&home.join("key"));
        let (mut inventory, mut known_hosts, mut servers) = (String::new(), String::new(), Vec::new());
        for host in hosts {
            inventory += &format!("{}\n", host.name);
            known_hosts += &format!("{} {}", host.name, generate_key(&host.path("host_key")));
            fs::write(host.path("authorized_keys"), &public_key).unwrap();
            let mut server = host.start("sshd.log", &mut sshd(installed));
            server.wait_for("sshd to listen", || TcpStream::connect((host.name.as_str(), 22)).is_ok());
            servers.push(server);
        }
        // Naming the interpreter spares each run the search for one. This is the one that Salt runs on.
        let python = installed.join("venv/bin/python").canonicalize().unwrap();
        inventory += &format!("[all:vars]\nansible_python_interpreter='{}'\n", python.display());
        fs::write(home.join("inventory"), inventory).unwrap();
        fs::write(home.join("known_hosts"), known_hosts).unwrap();
        table.version("ansible-core", &super::version_of(installed, "ansible-core"));
        Self { installed: installed.to_owned(), _servers: servers }
    }

    pub fn apply(&self) -> Command {
        let mut command = network::command(self.installed.join("venv/bin/ansible-playbook"));
        command.env("ANSIBLE_CONFIG", config("ansible.cfg")).arg(config("playbook.yml"));
        command
    }
}

fn sshd(installed: &Path) -> Command {
    let mut command = network::command(installed.join("debian/usr/sbin/sshd"));
    command.args(["-D", "-e", "-f"]).arg(config("sshd_config"));
    // Newer versions are several programs, and would look for the others where they are installed.
    for (option, program) in [("SshdSessionPath", "sshd-session"), ("SshdAuthPath", "sshd-auth")] {
        let program = installed.join("debian/usr/lib/openssh").join(program);
        command.args(program.exists().then(|| format!("-o{option}={}", program.display())));
    }
    command
}

/// Gives the public key's line.
fn generate_key(path: &Path) -> String {
    run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-C", "bench", "-f"]).arg(path)).ok();
    fs::read_to_string(path.with_extension("pub")).unwrap()
}
