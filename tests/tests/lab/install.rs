//! `muster-agent install` and `uninstall`, and the unit, under real systemd.

use muster_tests::lab::{CONTROL_V6, COORDINATOR_PORT, Lab};
use muster_tests::{Build, wait_for, wait_for_some};

const UNIT: &str = "muster-agent";
const FLEET: &str = "name = 'test'
[pools.edge]
[[files]]
path = '/etc/motd'
content = 'hello'
on_change = ['sh', '-c', 'setsid sleep 9999 </dev/null >/dev/null 2>&1 & echo $! >/run/daemon.pid']
";

#[test]
fn an_image_joins_at_first_boot_is_watched_by_systemd_and_uninstalls_cleanly() {
    let (lab, build) = (Lab::start(1), Build::current());
    let (coordinator, host) = (lab.coordinator(&build), lab.host(1));
    coordinator.apply(FLEET);
    host.write("/etc/motd", "the original");
    host.upload(&build.agent(), "/root/upload/muster-agent");
    let install = |token: &str, options: &str| {
        host.run(&format!("MUSTER_JOIN={token} /root/upload/muster-agent install {options}"))
    };

    // A refused token fails the install with the reason, and the service does not spin.
    let mut token: muster_shared::token::JoinToken = coordinator.join_token("edge", &[]).parse().unwrap();
    token.secret.0[0] ^= 1;
    install(&token.reveal(), "").fails(1).says("the coordinator refused the join token");
    wait_for("the service to end", || host.property(UNIT, "ActiveState") == "failed");
    assert_eq!(host.property(UNIT, "NRestarts"), "0");
    host.sh("systemd-analyze verify /etc/systemd/system/muster-agent.service 2>&1 | (! grep muster)");

    // With no coordinator at the address, the service is ready all the same, and the install names the cause.
    token.addresses = vec![format!("[{CONTROL_V6}]:{}", COORDINATOR_PORT + 1).parse().unwrap()];
    install(&token.reveal(), "--timeout 8s").fails(1).says("keeps trying").says("no answer");
    assert!(host.is_active(UNIT));
    host.sh("muster-agent uninstall");

    install(&coordinator.join_token("edge", &["--name", "edge-1"]), "--defer-join").ok();
    assert!(!host.is_active(UNIT) && coordinator.nodes().is_empty());
    assert!(host.read("/var/lib/muster-agent/join.json").unwrap().contains(r#""key":"""#));
    host.reboot();
    coordinator.wait_until_converged(1);
    host.run("setpriv --reuid 65534 muster-agent status").fails(1).says("try sudo");

    // What the agent started outlives the service, and the identity outlives a reinstall.
    let daemon = wait_for_some("the daemon", || host.read("/run/daemon.pid"));
    host.sh("systemctl stop muster-agent; rm /usr/local/bin/muster-agent");
    host.run("pgrep -x muster-agent").fails(1);
    install("", "").says("as edge-1 of fleet test");
    host.sh(&format!("kill -0 {daemon}"));

    // A stuck agent starves the watchdog, and systemd replaces both processes.
    host.write("/etc/systemd/system/muster-agent.service.d/quick.conf", "[Service]\nWatchdogSec=9\n");
    host.sh("systemctl daemon-reload; systemctl restart muster-agent");
    let agent_pid = || host.run("muster-agent status --json").json()["pid"].as_u64();
    let stuck = wait_for_some("the agent", agent_pid);
    host.sh(&format!("kill -STOP {stuck}"));
    wait_for("the watchdog", || {
        host.journal(UNIT).contains("Watchdog timeout") && !host.exists(&format!("/proc/{stuck}"))
    });
    assert_ne!(wait_for_some("another agent", agent_pid), stuck);

    host.sh("systemctl stop muster-agent; /root/upload/muster-agent uninstall; /root/upload/muster-agent uninstall");
    assert_eq!((host.read("/etc/motd").unwrap().as_str(), host.hostname().as_str()), ("the original", "unnamed-1"));
    assert!(!host.exists("/usr/local/bin/muster-agent") && !host.exists("/var/lib/muster-agent"));
    assert_eq!(host.property(UNIT, "LoadState"), "not-found");
}
