//! The coordinator's SSH layer against real sshd on awkward machines.
//!
//! A script stands in for the agent, to record how it is called. `static_pools` runs the real one.

use std::fs;
use std::path::PathBuf;

use muster::providers::ssh::{AgentState, HostKeys, Inspection, Login, MaintenanceKey, Marker, Ssh, SshError};
use muster_shared::blob::Hash;
use muster_shared::token::{JoinToken, Secret};
use muster_tests::Build;
use muster_tests::lab::{Host, Lab};
use tempfile::TempDir;

const MARKER: &str = "/etc/muster/claim.json";
const AGENT: &str = r#"#!/bin/sh
echo "$*" >>/run/calls
case $1 in
install) cat >/run/token; ps -eww -o args e >/run/processes; mkdir -p /var/lib/muster-agent; cp "$0" /usr/local/bin/ ;;
uninstall) rm -rf /usr/local/bin/muster-agent /var/lib/muster-agent ;;
esac
"#;

/// A fleet's hand on the lab's machines.
struct Fleet<'a> {
    lab: &'a Lab,
    ssh: Ssh,
    key: MaintenanceKey,
    marker: Marker,
    directory: TempDir,
}

impl<'a> Fleet<'a> {
    fn new(lab: &'a Lab, name: &str) -> Self {
        let (directory, key) = (tempfile::tempdir().unwrap(), MaintenanceKey::generate(name).unwrap());
        let ssh = Ssh::new(directory.path().join("odd %h 'name'"), key.clone()).unwrap();
        let node = "0123456789ab".parse().unwrap();
        let marker = Marker { fleet: name.parse().unwrap(), ca: Hash::of(name.as_bytes()), node };
        fs::write(directory.path().join("agent"), AGENT).unwrap();
        Self { lab, ssh, key, marker, directory }
    }

    fn agent(&self) -> PathBuf {
        self.directory.path().join("agent")
    }

    fn token(&self) -> JoinToken {
        JoinToken { addresses: vec!["10.77.0.1:7447".parse().unwrap()], ca: self.marker.ca, secret: Secret([7; 16]) }
    }

    fn finish<T: Send>(&self, work: impl Future<Output = T> + Send) -> T {
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let result = self.lab.inside(|| runtime().block_on(work));
        let scratch = fs::read_dir(self.directory.path().join("odd %h 'name'")).unwrap();
        assert_eq!(scratch.count(), 0, "a private key was left on disk");
        result
    }

    fn inspect(&self, login: &Login) -> Result<Inspection, SshError> {
        self.finish(self.ssh.inspect(login))
    }

    fn install(&self, login: &Login) -> Result<(), SshError> {
        self.finish(self.ssh.install(login, &self.marker, &self.agent(), &self.token()))
    }

    fn release(&self, login: &Login) -> Result<(), SshError> {
        self.finish(self.ssh.release(login, &self.marker, Some(&self.agent()), false))
    }
}

fn login(lab: &Lab, user: &str, host: &Host) -> Login {
    Login {
        host: host.address(),
        port: 22,
        user: user.to_owned(),
        jump: None,
        host_keys: HostKeys::default(),
        bootstrap_key: Some(lab.private_key()),
        authorized_keys_path: None,
    }
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, SshError>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)) && !message.contains('\n'), "{message}");
}

#[test]
fn an_awkward_machine_is_claimed_and_given_back_as_it_was() {
    let lab = Lab::start(1);
    let (host, mut fleet) = (lab.host(1), Fleet::new(&lab, "prod"));
    host.add_sudo_user("deploy", "/bin/tcsh");
    host.write("/home/deploy/.cshrc", "echo noise; printf 'no newline'; sh -c 'echo more >&2'\n");
    host.write("/etc/banner", "Permission denied (publickey). Host key verification failed.\n");
    host.write("/etc/ssh/sshd_config.d/banner.conf", "Banner /etc/banner\n");
    host.sh("systemctl restart ssh; mount -t tmpfs -o noexec tmpfs /tmp; chmod 640 /home/deploy/.ssh/authorized_keys");
    let before = host.footprint();
    host.sh("truncate -s -1 /home/deploy/.ssh/authorized_keys");
    let from_windows = lab.private_key().trim_end().replace('\n', "\r\n");
    let first = Login { host: host.address_v6(), bootstrap_key: Some(from_windows), ..login(&lab, "deploy", host) };

    let untouched = host.footprint();
    let seen = fleet.inspect(&first).unwrap();
    assert_eq!((&seen.marker, seen.has_identity, seen.agent), (&None, false, AgentState::Missing));
    assert_eq!((seen.hostname.as_str(), seen.arch.as_str()), ("unnamed-1", std::env::consts::ARCH));
    assert_eq!(seen.host_keys, HostKeys { machine: Some(host.host_key()), jump: None });
    assert_eq!(host.footprint(), untouched);

    fleet.install(&first).unwrap();
    let token = fleet.token().reveal();
    assert_eq!(host.read("/run/token").unwrap().trim(), token);
    let processes = host.read("/run/processes").unwrap();
    assert!(processes.contains("install --join-file -") && !processes.contains(&token), "{processes}");
    assert!(!host.sh("journalctl").contains(&token));

    // From here on the maintenance key alone gets in, and the fleet may change its name.
    let later = Login { bootstrap_key: None, host_keys: seen.host_keys, ..first };
    assert_eq!(fleet.inspect(&later).unwrap().marker.as_ref(), Some(&fleet.marker));
    fleet.marker.fleet = "renamed".parse().unwrap();
    fleet.install(&later).unwrap();
    let keys = format!("{}\n{} (added by Muster)\n", lab.public_key(), fleet.key.public);
    assert_eq!(host.read("/home/deploy/.ssh/authorized_keys"), Some(keys));

    host.sh("rm /usr/local/bin/muster-agent /run/calls");
    assert_fails(fleet.finish(fleet.ssh.release(&later, &fleet.marker, None, true)), &["its agent is gone"]);
    fleet.finish(fleet.ssh.release(&later, &fleet.marker, Some(&fleet.agent()), true)).unwrap();
    assert!(host.read("/run/calls").unwrap().ends_with("uninstall --keep-files\n"));
    assert_eq!(host.footprint(), before);
    assert_fails(fleet.inspect(&later), &["login denied", "give the provider a bootstrap_key"]);
    fleet.release(&login(&lab, "deploy", host)).unwrap();
    assert_eq!(host.footprint(), before);
}

#[test]
fn a_machine_that_cannot_be_had_is_left_untouched() {
    let lab = Lab::start(1);
    let (host, ours, theirs) = (lab.host(1), Fleet::new(&lab, "ours"), Fleet::new(&lab, "theirs"));
    let root = login(&lab, "root", host);
    let bare = host.footprint();

    let mut other_architecture = fs::read("/bin/true").unwrap();
    other_architecture[0x12] = 0x16;
    fs::write(ours.agent(), other_architecture).unwrap();
    assert_fails(ours.install(&root), &["cannot run there", "Exec format error", "static build"]);
    fs::copy(Build::current().agent(), ours.agent()).unwrap();
    assert_fails(host.without_libgcc(|| ours.install(&root)), &["cannot run there", "libgcc_s.so.1", "static build"]);
    fs::write(ours.agent(), AGENT).unwrap();
    host.sh("mv /run/systemd/system /run/systemd/hidden");
    assert_fails(ours.install(&root), &["cannot run there", "does not run systemd"]);
    host.sh("mv /run/systemd/hidden /run/systemd/system");
    assert_eq!(host.footprint(), bare);

    for damage in ["touch", "mkdir", "mkfifo", "ln -s nowhere", "truncate -s 1G", "echo '{\"format\":2}' >"] {
        host.sh(&format!("mkdir /etc/muster; {damage} {MARKER}"));
        assert!(matches!(ours.inspect(&root), Err(SshError::MarkerUnreadable(_))), "{damage}");
        assert!(matches!(ours.install(&root), Err(SshError::MarkerUnreadable(_))), "{damage}");
        assert!(matches!(ours.release(&root), Err(SshError::MarkerUnreadable(_))), "{damage}");
        host.sh("rm -r /etc/muster");
        assert_eq!(host.footprint(), bare, "{damage}");
    }

    let [first, second] = std::thread::scope(|scope| {
        [&ours, &theirs].map(|fleet| scope.spawn(|| fleet.install(&root))).map(|claim| claim.join().unwrap())
    });
    let (winner, loser, refusal) = if first.is_ok() { (&ours, &theirs, second) } else { (&theirs, &ours, first) };
    assert_eq!(refusal, Err(SshError::Taken(winner.marker.clone())));
    assert!(!host.read("/root/.ssh/authorized_keys").unwrap().contains(&loser.key.public));
    let claimed = host.footprint();
    assert_eq!(loser.release(&root), Err(SshError::Taken(winner.marker.clone())));
    assert_eq!(host.footprint(), claimed);
    winner.release(&root).unwrap();
    assert_eq!(host.footprint(), bare);
}

#[test]
fn the_maintenance_key_goes_where_sshd_looks_and_nowhere_else() {
    let lab = Lab::start(1);
    let (host, fleet) = (lab.host(1), Fleet::new(&lab, "prod"));
    host.add_sudo_user("deploy", "/bin/sh");
    host.write("/etc/ssh/sshd_config.d/keys.conf", "AuthorizedKeysFile .ssh/authorized_keys /etc/ssh/keys/%u\n");
    host.sh("systemctl restart ssh; mkdir /etc/private; echo secret >/etc/private/file");
    let with_path = |path: &str| Login { authorized_keys_path: Some(path.to_owned()), ..login(&lab, "deploy", host) };

    host.sh(
        "cd /home/deploy; sudo -u deploy ln -s /etc/private/file file; sudo -u deploy ln -s /etc/private directory",
    );
    for planted in ["file", "~/directory/file", "%h/directory/new"] {
        assert_fails(fleet.install(&with_path(planted)), &["cannot add the maintenance key", "Permission denied"]);
        assert_eq!(host.sh("cat /etc/private/*"), "secret");
    }

    fleet.install(&with_path("/etc/ssh/keys/%u")).unwrap();
    assert_eq!(host.sh("stat -c '%U %a' /etc/ssh/keys/deploy"), "root 644");
    fleet.release(&Login { bootstrap_key: None, ..with_path("/etc/ssh/keys/%u") }).unwrap();
    assert_eq!(host.read("/etc/ssh/keys/deploy").unwrap(), "");

    fleet.install(&with_path("it's $(new)/keys")).unwrap();
    assert_eq!(host.sh("stat -c '%U %a' /home/deploy/it* /home/deploy/it*/keys"), "deploy 700\ndeploy 600");
    fleet.release(&with_path("it's $(new)/keys")).unwrap();

    // An operator who put the key there has no other way in.
    host.write("/root/.ssh/authorized_keys", format!("{}\n", fleet.key.public));
    let (root, before) = (Login { bootstrap_key: None, ..login(&lab, "root", host) }, host.footprint());
    fleet.install(&root).and_then(|()| fleet.release(&root)).unwrap();
    assert_eq!(host.footprint(), before);
}

#[test]
fn a_login_that_fails_names_the_hop_and_the_cause() {
    let lab = Lab::start(2);
    let (host, bastion, fleet) = (lab.host(1), lab.host(2), Fleet::new(&lab, "prod"));
    let direct = login(&lab, "root", host);
    let through = |jump: &str| Login { jump: Some(jump.parse().unwrap()), ..direct.clone() };
    let jumping = through(&format!("[{}]", bastion.address_v6()));
    let pinning = |machine: &Host, jump: &Host| Login {
        host_keys: HostKeys { machine: Some(machine.host_key()), jump: Some(jump.host_key()) },
        ..jumping.clone()
    };

    assert_eq!(fleet.inspect(&jumping).unwrap().host_keys, pinning(host, bastion).host_keys);
    fleet.inspect(&Login { host: host.address_v6(), ..pinning(host, bastion) }).unwrap();
    assert_fails(fleet.install(&pinning(bastion, bastion)), &["host key changed: the machine", "SHA256:"]);
    assert_fails(fleet.install(&pinning(host, host)), &["host key changed: the jump host"]);

    assert_fails(fleet.inspect(&Login { port: 23, ..direct.clone() }), &["unreachable", "Connection refused"]);
    assert_fails(fleet.inspect(&Login { port: 23, ..jumping.clone() }), &["unreachable", "jump host", "refused"]);
    assert_fails(fleet.inspect(&through("10.77.0.12:23")), &["unreachable", "jump host", "Connection refused"]);
    assert_fails(fleet.inspect(&through("nobody@10.77.0.12")), &["denied: the jump host", "does not let nobody in"]);

    let with_key = |key: String| Login { bootstrap_key: Some(key), ..direct.clone() };
    let locked = bastion.sh("ssh-keygen -q -t ed25519 -N passphrase -f /run/key; cat /run/key");
    assert_fails(fleet.inspect(&with_key(locked)), &["login denied", "has a passphrase"]);
    assert_fails(fleet.inspect(&with_key(lab.public_key())), &["login denied", "not a private SSH key"]);
    let stranger = MaintenanceKey::generate("stranger").unwrap();
    assert_fails(fleet.inspect(&with_key(stranger.private)), &["login denied", "takes neither"]);

    host.add_sudo_user("guest", "/bin/sh");
    host.sh("rm /etc/sudoers.d/guest");
    assert_fails(fleet.inspect(&login(&lab, "guest", host)), &["login denied", "passwordless sudo"]);
    assert!(!host.exists(MARKER));
}
