use std::collections::BTreeSet;

use super::*;
use crate::plan::preview::host::{attributes, text};

/// For a node with the tags "x" and "y", where only the pool lb has nodes.
fn rendered(text: &str, pool: &str, ssh_port: Option<u16>) -> Vec<Resource> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("name = 'a'\n{text}\n[pools.lb]\n[pools.web]")).unwrap();
    let (fleet, pool) = (crate::fleet::load(file.path()).unwrap().fleet, pool.parse().unwrap());
    let tags = BTreeSet::from(["x", "y"].map(|tag| tag.parse().unwrap()));
    let addresses = ["10.0.0.1", "fd00::1"].map(|address| address.parse().unwrap());
    render(&Site {
        fleet: &fleet,
        pool: &pool,
        is_selected: &|select| select.selects(&pool, &tags, &"node".parse().unwrap()),
        addresses_of: &|pool| if pool.as_str() == "lb" { addresses.into() } else { Vec::new() },
        ssh_port,
    })
}

/// The policy, and the rules that follow those which every node has.
fn chain(fleet: &str, pool: &str, ssh_port: Option<u16>) -> Vec<String> {
    let resources = rendered(fleet, pool, ssh_port);
    let ruleset = text(&resources[0]).unwrap();
    let policy = ruleset.split_once("policy ").unwrap().1.split(';').take(1);
    let rules = ruleset.lines().skip_while(|line| !line.contains("VRRP")).skip(1).map(str::trim);
    policy.chain(rules.filter(|line| *line != "}")).map(str::to_owned).collect()
}

#[test]
fn entries_add_up_on_a_node_and_hold_what_they_disagree_on() {
    let fleet = "packages = [{ names = ['a', 'b'] }, { name = 'b=2', tags = 'x' }, { name = 'c', pools = 'lb' }]
        services = [{ name = 's', state = 'stopped' }, { name = 's', enabled = false, tags = 'y' }]
        sysctls = [{ name = 'a.b', value = 1, tags = 'x' }, { name = 'a.b', value = 2, tags = 'y' }]";
    let [packages, service, sysctl] = &rendered(fleet, "web", None)[..] else { panic!() };
    let shown = |resource| Vec::from_iter(attributes(resource).into_iter().map(|(name, is)| format!("{name}: {is}")));
    assert_eq!(
        shown(packages),
        ["a: present", "b: pinned to 2", "then: one transaction, which cannot be undone in full"]
    );
    assert_eq!(shown(service), ["at boot: disabled", "state: stopped"]);
    let reason = "one entry wants a.b to be 1, and another 2".to_owned();
    assert_eq!(*sysctl, Resource::Held { key: "sysctl:a.b".into(), reason });
}

#[test]
fn rules_keep_their_order_and_an_empty_pool_admits_nobody() {
    let fleet = "firewall = [
        { from = ['10.1.0.0/16', '10.1.2.3', 'fd00::/8'], action = 'reject' },
        { ports = [53, '50-60', 853], protocol = ['udp', 'tcp'], interface = 'wg*' },
        { port = 9100, from = { pools = 'web' } },
        { port = 1, pools = 'lb' },
    ]";
    let expected = [
        "drop",
        "tcp dport 2222 accept comment \"SSH\"",
        "tcp dport 22 accept comment \"SSH\"",
        "ip saddr 10.1.0.0/16 reject",
        "ip6 saddr fd00::/8 reject",
        "iifname \"wg*\" tcp dport { 50-60, 853 } accept",
        "iifname \"wg*\" udp dport { 50-60, 853 } accept",
        "ip saddr @pool_web_v4 tcp dport 9100 accept",
        "ip6 saddr @pool_web_v6 tcp dport 9100 accept",
    ];
    assert_eq!(chain(fleet, "web", Some(2222)), expected);
    assert_eq!(rendered("firewall = [{ port = 1, pools = 'lb' }]", "web", Some(22)), []);
}

#[test]
fn ssh_closes_only_by_name_and_never_to_the_coordinator() {
    let (ssh, closing) = ("tcp dport 22 accept comment \"SSH\"", "firewall = [{ port = 22, action = 'drop' }]");
    assert_eq!(chain("firewall = [{ action = 'drop' }]", "web", None), ["accept", ssh, "drop"]);
    assert_eq!(chain(closing, "web", None), ["accept", "tcp dport 22 drop"]);
    assert_eq!(chain(closing, "web", Some(22)), ["accept", ssh, "tcp dport 22 drop"]);
    let banning = "firewall = [{ port = 22, from = '10.0.0.9', action = 'drop' }, { port = 80 }]";
    assert_eq!(
        chain(banning, "web", None),
        ["drop", "ip saddr 10.0.0.9/32 tcp dport 22 drop", ssh, "tcp dport 80 accept"]
    );
    let only = "firewall = [{ port = 22, from = '10.0.0.9' }]";
    assert_eq!(chain(only, "web", None), ["drop", "ip saddr 10.0.0.9/32 tcp dport 22 accept"]);
    assert_eq!(chain("firewall = [{ ports = '1-1024', from = 'lb' }]", "web", None)[..2], ["drop", ssh]);
}

#[test]
fn only_what_may_stop_a_service_counts_as_a_restart() {
    let (packages, services) = ("packages = [{ names = 'a' }]", "services = [{ name = 'a' }]");
    for (old, new, expected) in [
        (packages, "packages = [{ names = ['a', 'b'] }]", false),
        (packages, "packages = [{ names = ['a', 'b=2'] }]", true),
        (packages, "", true),
        ("", services, false),
        (services, "services = [{ name = 'a', state = 'running', enabled = false }]", false),
        (services, "services = [{ name = 'a', state = 'stopped' }]", true),
        (services, "", true),
    ] {
        let [before, after] = [old, new].map(|fleet| rendered(fleet, "web", None));
        assert_eq!(restarts(&(before.first(), after.first())), expected, "{old} to {new}");
    }
}

#[test]
fn a_vip_opens_its_ports_on_its_pool_and_lets_that_reach_the_backends() {
    let fleet = "firewall = [{ action = 'drop' }]
        [vips.front]\npool = 'lb'\naddress = '10.0.0.100/24'
        [vips.front.services.https]\nport = 443\nbackends = { pools = ['web'], port = 8443 }\ncheck = { port = 9 }";
    assert_eq!(
        chain(fleet, "lb", None)[2..],
        ["ip daddr 10.0.0.100/32 tcp dport 443 accept comment \"VIP front\"", "drop"]
    );
    let from = |source| format!("{source} tcp dport {{ 9, 8443 }} accept comment \"balancers of front\"");
    let expected = ["ip saddr @pool_lb_v4", "ip6 saddr @pool_lb_v6", "ip saddr 10.0.0.100/32"].map(from);
    assert_eq!(chain(fleet, "web", None)[2..5], expected);
}
