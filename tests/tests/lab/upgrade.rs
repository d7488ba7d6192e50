//! Upgrade under fire, where it takes systemd or a real disk.

use muster_tests::lab::Lab;
use muster_tests::{Build, Candidate, wait_for};

const UNIT: &str = "muster-agent";
const FLEET: &str = "name = 'test'\n[rollout]\nsoak = '0s'\n[pools.edge]\n";

#[test]
fn an_upgrade_gets_through_a_full_disk_a_stopped_service_and_a_power_failure() {
    let (lab, build) = (Lab::start(1), Build::current());
    let (coordinator, host) = (lab.coordinator(&build), lab.host(1));
    coordinator.apply(FLEET);
    host.upload(&build.agent(), "/root/muster-agent");
    let room = 2 * build.agent().metadata().unwrap().len();
    host.sh(&format!("mkdir /var/lib/muster-agent; mount -t tmpfs -o size={room} small /var/lib/muster-agent"));
    host.sh(&format!("/root/muster-agent install --join {}", coordinator.join_token("edge", &["--name", "edge-1"])));
    coordinator.wait_until_converged(1);
    let status = || host.run("muster-agent status --json").json();
    let roll_out = |candidate: Candidate| {
        coordinator.try_apply(&format!("{FLEET}{}", candidate.add_to(&coordinator, "10m")), &["--wait", "none"]).ok();
    };
    let wait_until_on = |commit: &str| {
        wait_for(&format!("agent {commit} to be kept"), || {
            let status = status();
            assert!(status["upgrade"]["failed"].is_null(), "{status}");
            status["running"] == true && status["commit"] == commit && status["upgrade"]["on_trial"] == false
        });
    };

    // Room for the desired state, but not for the binary.
    let launcher = host.property(UNIT, "MainPID");
    host.sh(&format!("head -c {} /dev/zero >/var/lib/muster-agent/filler", room - (1 << 20)));
    roll_out(Candidate::good("roomy"));
    coordinator.wait_for_node("edge-1", "name the full disk", |node| {
        node.reason.as_ref().is_some_and(|why| why.contains("no space"))
    });
    host.sh("rm /var/lib/muster-agent/filler");
    wait_until_on("roomy");
    assert_eq!(host.property(UNIT, "MainPID"), launcher, "systemd saw no restart");
    coordinator.wait_until_converged(1);

    // No room for anything: the agent still starts, and says why it does not take the new state.
    host.run("cat /dev/zero >/var/lib/muster-agent/filler").fails(1);
    host.sh("systemctl restart muster-agent");
    let candidate = Candidate::faulty("waits");
    let wanted = format!("{FLEET}{}", candidate.add_to(&coordinator, "10m"));
    wait_for("the link", || status()["connected"] == true);
    coordinator.try_apply(&wanted, &[]).fails(1).says("No space left on device");

    // Onto a disk that outlasts a power failure.
    host.sh("systemctl stop muster-agent; cd /var/lib; rm muster-agent/filler
             cp -a muster-agent moved; umount muster-agent; rmdir muster-agent; mv moved muster-agent; systemctl start muster-agent");
    roll_out(candidate);
    let candidate_runs =
        || host.run("grep -qa '^waits$' /proc/$(pgrep -P $(systemctl show -P MainPID muster-agent))/exe").succeeded();
    for interruption in ["systemctl restart muster-agent", "systemctl stop muster-agent; systemctl start muster-agent"]
    {
        wait_for("the candidate to run", candidate_runs);
        host.sh(interruption);
    }
    wait_for("the candidate to run", candidate_runs);
    host.power_off();
    host.boot();
    wait_for("the trial to go on", candidate_runs);
    host.write("/go", "");
    wait_for("a working agent", || status()["connected"] == true);
    // The coordinator may have taken the rollout back from a node that was silent for so long.
    coordinator.apply(&wanted);
    wait_until_on("waits");
}
