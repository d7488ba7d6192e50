//! The Debian packages through their whole life, beside the SSH installer and self-upgrade.

use std::process::Command;
use std::time::{Duration, Instant};

use muster_tests::lab::{Host, Lab};
use muster_tests::{Build, Node, repository, run, wait_for, wait_for_some};
use tempfile::TempDir;

use crate::site::VIP;

const AGENT: &str = "muster-agent";
const HEAD: &str = "name = 'prod'
    rollout.soak = '0s'
    providers.rack = { kind = 'static', bootstrap_key = 'key' }\n";
const POOL: &str = "
    pools.lb = { provider = 'rack', machines = ['10.77.0.11', '10.77.0.12'], hostname = 'lb-{index}' }
    vips.front = { pool = 'lb', address = '10.77.0.100/24', advert_interval = '1s' }
    files = [{ path = '/etc/motd', content = 'managed' }]\n";
/// As /etc/default/muster advises.
const SERVE_HTTPS: &str = r"
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=muster \
        -addext subjectAltName=IP:10.77.0.11 -keyout /root/key.pem -out /root/cert.pem
    install -D -m 640 -g muster -t /etc/muster /root/key.pem /root/cert.pem
    sed -i -E 's/^#(MUSTER_HTTP|MUSTER_TLS)/\1/' /etc/default/muster
    systemctl restart muster";

/// What `scripts/package` makes of a build.
pub struct Packages(TempDir);

impl Packages {
    pub fn of(build: &Build, adjust: impl FnOnce(&mut Command)) -> Self {
        let output = tempfile::tempdir().unwrap();
        let mut package = Command::new(repository().join("scripts/package"));
        package.arg("--from").arg(build.agent().with_file_name("")).arg("--output").arg(output.path());
        adjust(package.arg("--uncompressed"));
        run(&mut package).ok();
        Self(output)
    }

    /// Copies the files that match a pattern of the shell into the host's /root, and gives their paths there.
    pub fn send_to(&self, host: &Host, pattern: &str) -> String {
        let names = run(Command::new("sh").args(["-c", &format!("ls {pattern}")]).current_dir(&self.0)).ok();
        let send = |name: &str| {
            host.upload(&self.0.path().join(name), &format!("/root/{name}"));
            format!("/root/{name}")
        };
        Vec::from_iter(names.lines().map(send)).join(" ")
    }

    /// Gives what apt says. It refuses a version that sorts before the installed one.
    #[track_caller]
    fn install(&self, host: &Host, pattern: &str) -> String {
        host.sh(&format!("apt-get install --yes {} 2>&1", self.send_to(host, pattern)))
    }
}

/// The current code as two commits in a row of a repository of their own, from which the versions are made.
fn two_releases() -> [(String, Packages); 2] {
    let history = tempfile::tempdir().unwrap();
    let git = |script: &str| run(Command::new("sh").args(["-ec", script]).env("GIT_DIR", history.path())).ok();
    git("git init --quiet --bare; git config user.name test; git config user.email test@muster.invalid");
    let old = git("git commit-tree -m old $(git mktree)");
    let new = git(&format!("git commit-tree -m new -p {old} $(git mktree)"));
    let package = |commit: String| {
        let packages = Packages::of(&Build::of_commit(&commit), |package| _ = package.env("GIT_DIR", history.path()));
        (commit, packages)
    };
    std::thread::scope(|scope| {
        [old, new].map(|commit| scope.spawn(|| package(commit))).map(|made| made.join().unwrap())
    })
}

fn apply(control: &Host, fleet: &str) {
    control.write("/root/fleet.toml", format!("{HEAD}{fleet}"));
    control.sh("muster apply /root/fleet.toml --yes");
}

/// The IDs of both nodes, once they run this commit.
#[track_caller]
fn wait_until_on(control: &Host, commit: &str) -> Vec<String> {
    wait_for_some(&format!("both nodes to run {commit}"), || {
        let nodes = Node::list(&control.run("muster nodes --json").json());
        let settled = nodes.into_iter().filter(|node| node.online && node.converged && node.commit == commit);
        Some(Vec::from_iter(settled.map(|node| node.id))).filter(|ids| ids.len() == 2)
    })
}

#[track_caller]
fn assert_runs(host: &Host, launcher: &str, agent: &str) {
    host.run(&format!("/proc/{}/exe --version", host.property(AGENT, "MainPID"))).says(launcher);
    let status = || Some(host.run("muster-agent status --json").json()).filter(|status| status["running"] == true);
    assert_eq!(wait_for_some("the agent", status)["commit"], agent);
}

#[track_caller]
fn assert_only_the_package_provides_the_agent(host: &Host) {
    assert_eq!(
        host.sh("dpkg --verify muster-agent; find /usr/local/bin /etc/systemd -name 'muster-agent*' -type f"),
        ""
    );
    host.run("muster-agent doctor").says("its service starts at boot");
}

#[test]
fn packages_install_upgrade_and_go_without_overruling_the_coordinator_or_dropping_a_vip() {
    let [(old, old_packages), (new, new_packages)] = two_releases();
    let lab = Lab::start(2);
    let (control, other) = (lab.host(1), lab.host(2));
    lab.hosts().iter().for_each(|host| host.write("/etc/motd", "original"));

    // The coordinator starts at once, and the agent waits for a token.
    assert!(old_packages.install(control, "*.deb").contains("to join a fleet"));
    assert!(control.is_active("muster") && !control.is_active(AGENT));
    control.sh("cd /usr/share; test -s muster/fleet.schema.json; ls muster/*.yml doc/muster/examples/ha-web/fleet.toml
        for name in muster muster-agent; do ls man/man1/$name.1.gz; bash -n bash-completion/completions/$name; done");
    control.sh(SERVE_HTTPS);
    let token = control.sh("muster api-token create test --role read");
    other.write("/root/cert.pem", control.read("/root/cert.pem").unwrap());
    let get = |path: &str| {
        other.sh(&format!(
            "curl -fsS --cacert /root/cert.pem -H 'Authorization: Bearer {token}' https://10.77.0.11:7448{path}"
        ))
    };
    assert!(get("/v1/nodes").starts_with("[]"));

    // The installer uses the package where there is one, and the control host is a node like the other.
    control.write("/root/key", lab.private_key());
    apply(control, POOL);
    let ids = wait_until_on(control, &old);
    assert_only_the_package_provides_the_agent(control);
    assert!(other.exists("/usr/local/bin/muster-agent"));
    let holder = elected(&lab);
    let masters = lab.masters(VIP);
    let keepalived = || Vec::from_iter(lab.hosts().iter().map(|host| host.property("keepalived", "MainPID")));
    let before = keepalived();

    // A newer package, over an older one or over the installer's files, renews the launcher and nothing else. No
    // coordinator is there to put a wrong agent right.
    control.sh("systemctl stop muster");
    for host in lab.hosts() {
        new_packages.install(host, "muster-agent_*.deb");
        assert_runs(host, &new, &old);
    }
    control.sh("systemctl start muster");

    // The agents follow the coordinator's package, and then the fleet file, and leave their own package alone.
    new_packages.install(control, "muster_*.deb");
    assert_eq!(wait_until_on(control, &new), ids);
    assert!(get("/v1/nodes").contains(&new));
    apply(control, &format!("{POOL}agent.commit = '{old}'"));
    wait_until_on(control, &old);
    for host in lab.hosts() {
        assert_runs(host, &new, &old);
        assert_only_the_package_provides_the_agent(host);
    }

    // A node whose package is purged keeps serving, and keeps what it takes to come back or to be undone.
    other.run("dpkg --purge muster-agent").fails(0).says("still a node").says("keeping /var/lib/muster-agent");
    assert!(!other.is_active(AGENT) && other.read("/etc/motd").unwrap() == "managed");
    other.sh("dpkg --install /root/muster-agent_*.deb; muster-agent install");
    assert_eq!(wait_until_on(control, &old), ids);
    assert_eq!((masters.holders(), keepalived()), (vec![holder], before));

    // A machine that is given back has its own files again, and whole packages.
    apply(control, "");
    for host in lab.hosts() {
        wait_for("the machine to be released", || !host.exists("/etc/muster/claim.json"));
        assert_eq!(host.read("/etc/motd").unwrap(), "original");
        assert_eq!(host.sh("dpkg --verify muster-agent; systemctl show -P UnitFileState muster-agent"), "disabled");
        host.sh("dpkg --purge muster-agent");
    }
    assert_eq!(control.sh("dpkg --verify muster | awk '{print $NF}'"), "/etc/default/muster");

    control.run("dpkg --purge muster").fails(0).says("keeping /var/lib/muster, which holds the fleet's CA");
    let left = |host: &Host| host.sh("find /etc /usr /var/lib -name 'muster*' -prune -print | sort");
    assert_eq!((left(control), left(other)), ("/etc/muster\n/var/lib/muster".to_owned(), String::new()));
    control.run("pgrep muster").fails(1);

    // Installed again, it knows its fleet.
    control.sh("dpkg --install /root/muster_*+2.*.deb");
    assert_eq!(control.run("muster status --json").json()["fleet"], "prod");
}

/// Peers that start together can each have the VIP for a moment, so this waits for one that outlasts an advert.
fn elected(lab: &Lab) -> usize {
    let (mut last, mut since) = (Vec::new(), Instant::now());
    wait_for_some("a lasting holder", || {
        let holders = Vec::from_iter((1..=lab.hosts().len()).filter(|&number| lab.host(number).holds(VIP)));
        if holders != last {
            (last, since) = (holders, Instant::now());
        }
        (last.len() == 1 && since.elapsed() > Duration::from_millis(1500)).then(|| last[0])
    })
}
