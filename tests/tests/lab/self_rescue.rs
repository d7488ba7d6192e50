//! A real firewall rule cuts a node off, and the node saves itself.

use muster_tests::lab::{COORDINATOR_PORT, Lab};
use muster_tests::{Build, wait_for};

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
fn a_firewall_rule_that_cuts_the_node_off_is_undone_also_across_a_reboot() {
    let (lab, build) = (Lab::start(1), Build::current());
    let (coordinator, host) = (lab.coordinator(&build), lab.host(1));
    host.sh("systemctl enable --now nftables");
    coordinator.apply(&fleet("counter", "60s"));
    host.upload(&build.agent(), "/root/muster-agent");
    host.sh(&format!("/root/muster-agent install --join {}", coordinator.join_token("edge", &["--name", "edge-1"])));
    coordinator.wait_until_converged(1);
    let rule = format!("udp dport {COORDINATOR_PORT} drop");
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
