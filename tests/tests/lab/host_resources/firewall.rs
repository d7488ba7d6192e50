//! The firewall, sysctls and services: in force, through drift and a reboot, and gone again.

use muster_tests::lab::{Host, Lab};
use muster_tests::{Build, wait_for, wait_within};

use super::{fleet, join};

const ENTRIES: &str = r#"
[[files]]
path = "/etc/systemd/system/ports.service"
restart = "ports"
content = """
[Service]
ExecStart=python3 -c "import socket, time; \
  s = [socket.create_server(('::', p), family=10, dualstack_ipv6=True) for p in range(81, 85)]; time.sleep(999)"
[Install]
WantedBy=multi-user.target
"""
[[services]]
name = "ports"
[[services]]
name = "haproxy"
state = "stopped"
[[sysctls]]
values = { net.ipv4.tcp_rmem = [4096, 50000, 600000] }
[[firewall]]
port = 81
[[firewall]]
port = 82
from = "lb"
[[firewall]]
ports = "83-83"
protocol = ["tcp", "udp"]
from = ["10.77.0.0/29", "fd77::1"]
interface = "eth*"
[[firewall]]
protocol = ["gre", 4]
action = "reject"
"#;

/// The ports that answer, of those on which something listens.
fn open(run: impl Fn(&str) -> String, address: &str) -> String {
    let each = format!("timeout 1 bash -c \"</dev/tcp/{address}/$port\" && echo $port");
    run(&format!("echo $({{ for port in 22 81 82 83 84; do {each} & done; wait; }} | sort)"))
}

fn rmem(host: &Host) -> String {
    host.sh("echo $(cat /proc/sys/net/ipv4/tcp_rmem)")
}

#[test]
fn the_firewall_admits_pools_and_holds_through_a_flush_and_a_reboot_with_no_agent() {
    let lab = Lab::start(2);
    let (coordinator, web, lb) = (lab.coordinator(&Build::current()), lab.host(1), lab.host(2));
    web.sh("systemctl enable --now nftables; systemctl enable haproxy; systemctl start haproxy; ip link add eth0.5 type veth");
    let (tables, before) = (web.sh("nft list ruleset"), rmem(web));
    let selected = ENTRIES.replace("]]\n", "]]\npools = 'web'\n");
    let with = |more: &str| fleet(&format!("{selected}[[sysctls]]\npools = 'web'\n{more}"));
    let dotted = "name = 'net.ipv4.conf.eth0.5.arp_ignore'\nvalue = 2";
    coordinator.apply(&with(dotted));
    join(&coordinator, web, "web");
    coordinator.wait_until_converged(1);
    let from_control = |address: &str| open(|script| lab.sh(script), address);
    let from_lb = |address: &str| open(|script| lb.sh(script), address);
    assert_eq!([from_control(&web.address()), from_control(&web.address_v6())], ["22 81 83"; 2]);
    assert_eq!(from_lb(&web.address()), "22 81");
    assert_eq!(web.sh("cat /proc/sys/net/ipv4/conf/eth0.5/arp_ignore"), "2");
    assert!(!web.is_active("haproxy") && web.property("haproxy", "UnitFileState") == "enabled");

    join(&coordinator, lb, "lb");
    wait_for("the newcomer to be let in", || from_lb(&web.address()) == "22 81 82");
    assert_eq!(from_lb(&web.address_v6()), "22 81 82");

    let ruleset = web.sh("nft list table inet muster");
    for tampering in ["systemctl reload nftables", "nft insert rule inet muster input accept"] {
        web.sh(tampering);
        let is_back = || (web.run("nft list table inet muster").stdout.trim() == ruleset).then_some(());
        wait_within(std::time::Duration::from_secs(20), "the table to be back before any sweep", is_back);
    }
    let with_unknown = with("values = { net.ipv4.no_such = 1, net.ipv4.tcp_wmem = 5000 }");
    coordinator.try_apply(&with_unknown, &[]).fails(1).says("this kernel has no net.ipv4.no_such");
    coordinator.apply(&with("values = {}"));
    assert_eq!(web.sh("cat /proc/sys/net/ipv4/conf/eth0.5/arp_ignore"), "0");

    web.sh("systemctl disable muster-agent");
    web.reboot();
    wait_for("the service to start at boot", || from_control(&web.address()) == "22 81 83");
    assert_eq!((web.sh("nft list table inet muster"), rmem(web)), (ruleset, "4096 50000 600000".to_owned()));
    web.sh("systemctl start haproxy; systemctl stop ports; systemctl start muster-agent");
    wait_for("the services to be put right", || web.is_active("ports") && !web.is_active("haproxy"));

    coordinator.wait_until_converged(2);
    coordinator.apply(&fleet(""));
    assert_eq!((web.sh("nft list ruleset"), rmem(web)), (tables, before));
    assert!(web.is_active("haproxy") && !web.is_active("ports"));
    assert_eq!(web.sh("find /etc -name 'ports.service' -o -name '*muster*' ! -name 'muster-agent*'"), "");
}
