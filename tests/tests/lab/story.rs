//! From bare machines to a fleet that holds a VIP and upgrades itself, with the agent as it is released.

use std::process::Command;

use muster_tests::lab::{Host, Lab};
use muster_tests::{Build, Candidate, Coordinator, run, wait_for, wait_for_some};

const VIP: &str = "10.77.0.100";
const FLEET: &str = include_str!("../../src/lab/fleet.toml");
const KEEPALIVED: &str = include_str!("../../src/lab/keepalived.conf.j2");

/// Applies a fleet of two VRRP peers, and returns their hosts, the master first.
fn start_pair<'a>(lab: &'a Lab, coordinator: &Coordinator, fleet: &str) -> [&'a Host; 2] {
    coordinator.write("keepalived.conf.j2", KEEPALIVED);
    coordinator.apply(fleet);
    elected(lab, coordinator)
}

/// Waits until one of the first two hosts holds the VIP and `muster vips` agrees. The master comes first.
fn elected<'a>(lab: &'a Lab, coordinator: &Coordinator) -> [&'a Host; 2] {
    wait_for_some("one master and one backup", || {
        let vips = coordinator.run(&["vips", "--json"]).json();
        let is = |host: &Host, state: &str| {
            let mut peers = vips[0]["peers"].as_array().into_iter().flatten();
            host.holds(VIP) == (state == "master") && peers.any(|p| p["node"] == host.hostname() && p["state"] == state)
        };
        let orders = [[lab.host(1), lab.host(2)], [lab.host(2), lab.host(1)]];
        orders.into_iter().find(|[master, backup]| is(master, "master") && is(backup, "backup"))
    })
}

/// A service behind the VIP that names the host which answers.
fn serve_hostname(host: &Host) {
    let config = "frontend name\n mode http\n timeout client 5s\n bind :80\n \
                  http-request return content-type text/plain lf-string %[hostname]\n";
    host.write("/etc/haproxy/haproxy.cfg", config);
    host.sh("systemctl enable --now haproxy");
}

fn wait_until_vip_leads_to(lab: &Lab, host: &Host) {
    let (name, fetch) = (
        host.hostname(),
        format!("timeout 2 bash -c 'exec 3<>/dev/tcp/{VIP}/80; printf \"GET / HTTP/1.0\\r\\n\\r\\n\" >&3; cat <&3'"),
    );
    wait_for(&format!("the VIP to lead to {name}"), || lab.run(&fetch).stdout.ends_with(&name));
}

fn wait_until_all_run(coordinator: &Coordinator, commit: &str) {
    wait_for(&format!("both agents to run {commit}"), || {
        coordinator.nodes().iter().filter(|node| node.online && node.converged && node.commit == commit).count() == 2
    });
}

/// When the agent's youngest process started, in clock ticks. All hosts share one clock.
fn agent_started(host: &Host) -> u64 {
    let launcher = host.property("muster-agent", "MainPID");
    host.sh(&format!("cut -d ' ' -f 22 /proc/$(pgrep --newest --parent {launcher})/stat")).parse().unwrap()
}

#[test]
fn the_released_agent_is_static_and_at_most_6_mb() {
    let release = Build::release("first");
    let headers = run(Command::new("readelf").args(["--program-headers", "--dynamic"]).arg(release.agent())).ok();
    assert!(headers.contains("LOAD") && !headers.contains("INTERP") && !headers.contains("NEEDED"), "{headers}");
    let size = release.agent().metadata().unwrap().len();
    assert!(size <= 6_000_000, "it has {size} bytes");
}

#[test]
fn bare_machines_become_a_fleet_that_keeps_its_vip_and_upgrades_itself() {
    let (first, second) = (Build::release("first"), Build::release("second"));
    let lab = Lab::start(3);
    let mut coordinator = lab.coordinator(&first);
    let spare = lab.host(3).footprint();

    // One apply: two of three machines are claimed, named and configured, and hold the VIP.
    let [master, backup] = start_pair(&lab, &coordinator, FLEET);
    for (host, name) in [(lab.host(1), "lb-1"), (lab.host(2), "lb-2")] {
        assert!(host.is_active("muster-agent") && host.is_active("keepalived"));
        assert_eq!((host.hostname().as_str(), host.sh("cat /etc/hostname").as_str()), (name, name));
        assert_eq!(host.read("/etc/motd").unwrap(), "Managed by Muster.\n");
        serve_hostname(host);
    }
    assert_eq!(lab.host(3).footprint(), spare);
    coordinator.run(&["plan", "fleet.toml", "--exit-code"]).ok();
    wait_until_vip_leads_to(&lab, master);

    // The master's cable is cut.
    master.cut();
    wait_until_vip_leads_to(&lab, backup);
    coordinator.wait_for_node(&master.hostname(), "show as offline", |node| !node.online);
    master.mend();
    wait_until_all_run(&coordinator, "first");
    let [master, backup] = elected(&lab, &coordinator);
    // After two masters have met, the client may still remember the loser's hardware address.
    lab.sh("ip neighbour flush all");
    wait_until_vip_leads_to(&lab, master);

    // A newer coordinator takes over. The agents follow, the master last, and nothing that they manage notices.
    let services = || [master, backup].map(|host| ["keepalived", "haproxy"].map(|unit| host.property(unit, "MainPID")));
    let (before, client) = (services(), lab.probe(&format!("{VIP}:80")));
    coordinator.replace_with(&second);
    wait_until_all_run(&coordinator, "second");
    wait_for("the rollout to end", || coordinator.status()["rollout"]["state"] == "done");
    assert!(agent_started(backup) < agent_started(master));

    // A build that crashes is rolled back on the backup, and never reaches the master.
    let (wanting_it, untouched) = (Candidate::faulty("exits").add_to(&coordinator, "60s"), agent_started(master));
    coordinator.try_apply(&format!("{FLEET}\n{wanting_it}"), &[]).fails(1).says(&backup.hostname()).says("exited");
    coordinator.wait_for_node(&backup.hostname(), "run the last good build", |n| n.online && n.commit == "second");
    coordinator.apply(FLEET);
    wait_until_all_run(&coordinator, "second");
    assert_eq!(agent_started(master), untouched);

    let attempts = client.stop();
    assert!(attempts.answered > 0 && attempts.failed == 0, "{attempts:?}");
    assert_eq!((services(), elected(&lab, &coordinator)), (before, [master, backup]));

    // With the coordinator down, a host reboots. It comes back as it was, enforces its files and takes the VIP.
    coordinator.kill();
    let name = backup.hostname();
    backup.reboot();
    assert_eq!(backup.hostname(), name);
    backup.write("/etc/motd", "changed by hand");
    wait_for("the file to be put back", || backup.read("/etc/motd").unwrap() == "Managed by Muster.\n");
    master.power_off();
    wait_until_vip_leads_to(&lab, backup);

    master.boot();
    coordinator.restart();
    wait_until_all_run(&coordinator, "second");
}

#[test]
fn a_change_reaches_vrrp_peers_one_at_a_time_and_the_master_last() {
    let lab = Lab::start(2);
    let coordinator = lab.coordinator(&Build::current());
    // One wave for everybody, so that only VRRP can keep the two apart.
    let fleet = |version: u32| {
        format!(
            "{FLEET}
             [rollout]
             waves = ['100%']
             soak = '1s'
             [[files]]
             path = '/etc/service.conf'
             content = 'version {version}'
             on_change = ['sh', '-c', 'date +%s%N >/run/began; sleep 2; date +%s%N >/run/ended']"
        )
    };
    let time = |host: &Host, event: &str| host.sh(&format!("cat /run/{event}")).parse::<u64>().unwrap();

    let [master, backup] = start_pair(&lab, &coordinator, &fleet(1));
    coordinator.apply(&fleet(2));
    assert!(time(backup, "ended") < time(master, "began"));

    // The order follows the VIP, not the names.
    master.sh("systemctl stop keepalived");
    wait_for("the backup to take over", || backup.holds(VIP));
    master.sh("systemctl start keepalived");
    assert_eq!(elected(&lab, &coordinator), [backup, master]);
    coordinator.apply(&fleet(3));
    assert!(time(master, "ended") < time(backup, "began"));
    assert_eq!(backup.read("/etc/service.conf").unwrap(), "version 3");
}
