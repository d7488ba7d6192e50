//! A real firewall rule cuts a node off, and the node saves itself.

use muster_tests::lab::{CONTROL, CONTROL_V6, COORDINATOR_PORT, Lab};
use muster_tests::{Build, wait_for};

use crate::host_resources::join;

fn fleet(rule: &str, confirm_timeout: &str) -> String {
    format!(
        "name = 'test'
[rollout]
soak = '0s'
confirm_timeout = '{confirm_timeout}'
[pools.edge]
[[files]]
path = '/etc/nftables.conf'
reload = ['nftables.service']
content = '''
flush ruleset
table inet filter {{
  chain output {{
    type filter hook output priority 0
    {rule}
  }}
}}
'''"
    )
}

#[test]
fn a_firewall_rule_or_a_file_that_cuts_the_node_off_is_undone_also_across_a_reboot() {
    let (lab, build) = (Lab::start(1), Build::current());
    let (coordinator, host) = (lab.coordinator(&build), lab.host(1));
    host.sh("systemctl enable --now nftables");
    coordinator.apply(&fleet("counter", "60s"));
    join(&coordinator, host, "edge");
    coordinator.wait_until_converged(1);

    // Muster's table lets the link through, but knows nothing of a tunnel that carries it.
    let tunnel = |remote: &str, to: &str| {
        format!(
            "ip link add tunnel up type vxlan id 1 dstport 4789 remote {remote}
             ip rule add ipproto 17 {to} {COORDINATOR_PORT} table 7; ip route add default dev tunnel table 7
             sysctl net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.tunnel.rp_filter=0"
        )
    };
    lab.sh(&tunnel(&host.address(), "sport"));
    host.sh(&format!("{}; ip -6 route add prohibit {CONTROL_V6}", tunnel(CONTROL, "dport")));
    let with_firewall = |rule| format!("{}\n[[firewall]]\n{rule}", fleet("counter", "3s"));
    coordinator.try_apply(&with_firewall("port = 80"), &[]).fails(1).says("edge-1").says("cut this node off");
    assert!(!host.sh("nft list tables").contains("muster"));
    coordinator.apply(&with_firewall("port = 4789\nprotocol = 'udp'"));
    coordinator.apply(&fleet("counter", "60s"));
    lab.sh("ip link delete tunnel");
    host.sh("ip link delete tunnel");
    let rule = format!("meta l4proto {{ tcp, udp }} th dport {COORDINATOR_PORT} drop");
    let is_cut_off = || host.sh("nft list ruleset").contains("drop");

    coordinator.try_apply(&fleet(&rule, "3s"), &[]).fails(1).says("edge-1").says("cut this node off");
    assert!(!is_cut_off());

    coordinator.try_apply(&fleet(&format!("{rule} comment again"), "15s"), &["--wait", "none"]).ok();
    wait_for("the rule to be in force", is_cut_off);
    host.reboot();
    assert!(is_cut_off());
    wait_for("the node to undo the rule", || !is_cut_off());
    wait_for("the link", || host.run("muster-agent status --json").json()["connected"] == true);
}
