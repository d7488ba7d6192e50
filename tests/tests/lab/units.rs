//! The coordinator as the tarball installs it, under the unit that ships with it.

use muster_tests::lab::{Host, Lab};
use muster_tests::{Build, Node, wait_for};

use crate::packages::Packages;

const UNIT: &str = "muster.service";

/// What `muster nodes` tells a member of the group `muster`.
fn nodes(host: &Host) -> Vec<Node> {
    Node::list(&host.run("runuser -u ops -- muster nodes --json").json())
}

fn wait_until_managing(host: &Host, name: &str) {
    wait_for("the node to be online", || nodes(host).iter().any(|n| n.name == name && n.online && n.converged));
}

#[test]
fn the_coordinator_serves_without_root_and_systemd_revives_it() {
    let (lab, build) = (Lab::start(2), Build::current());
    let (host, machine) = (lab.host(1), lab.host(2));
    Packages::of(&build, |package| _ = package.args(["--version", "1"])).send_to(host, "*.tar");
    host.sh("tar -xf /root/muster-1-linux-*.tar -C /usr/local --strip-components=1 --no-overwrite-dir");
    host.sh("systemd-sysusers; useradd --create-home --groups muster ops; useradd guest");
    assert_eq!(host.sh("systemd-analyze verify muster.service 2>&1"), "");

    // Once systemd calls it started, it answers: to its group, and to nobody else.
    host.sh("systemctl enable --now muster");
    assert!(nodes(host).is_empty());
    assert_eq!(host.sh(&format!("ps -o user= -p {}", host.property(UNIT, "MainPID"))), "muster");
    host.run("runuser -u guest -- muster nodes").fails(1).says("group");
    host.run("runuser -u ops -- ls /var/lib/muster").says("Permission denied");

    // From inside its sandbox it claims a machine, with a key that only the operator can read.
    let fleet = "name = 'prod'
        providers.rack = { kind = 'static', bootstrap_key = 'key' }
        pools.lb = { provider = 'rack', machines = ['10.77.0.12'], hostname = 'lb-{index}' }";
    host.write("/home/ops/fleet.toml", fleet);
    host.write("/home/ops/key", lab.private_key());
    host.sh("cd /home/ops; chown ops key; chmod 600 key; runuser -u ops -- muster apply fleet.toml --yes");
    assert_eq!(machine.hostname(), "lb-1");

    // An agent on this host comes and goes, and the one that is handed out stays.
    host.sh(
        "muster-agent uninstall; test ! -e /usr/local/bin/muster-agent -a -e /usr/local/libexec/muster/muster-agent",
    );
    host.sh("cd /usr/local/bin; rm muster; ln ../libexec/muster/* .; muster-agent uninstall; test -e muster-agent");

    // The watchdog is fed for as long as it works, and replaces it when it hangs.
    assert_ne!(host.property(UNIT, "WatchdogUSec"), "0");
    host.write("/etc/systemd/system/muster.service.d/impatient.conf", "[Service]\nWatchdogSec=10\n");
    host.sh("systemctl daemon-reload; systemctl restart muster");
    let pid = host.property(UNIT, "MainPID");
    for _ in 0..2 {
        let fed = host.property(UNIT, "WatchdogTimestampMonotonic");
        wait_for("the watchdog to be fed", || host.property(UNIT, "WatchdogTimestampMonotonic") != fed);
    }
    assert_eq!(host.property(UNIT, "MainPID"), pid);
    host.sh(&format!("kill -STOP {pid}"));
    wait_for("systemd to replace it", || host.property(UNIT, "MainPID") != pid && host.is_active(UNIT));
    wait_until_managing(host, "lb-1");

    host.lose_power();
    wait_for("the coordinator to start at boot", || host.is_active(UNIT));
    wait_until_managing(host, "lb-1");
    host.sh("systemctl stop muster");
    assert_eq!(host.property(UNIT, "Result"), "success");
}
