//! One node's nftables table. It only filters what comes in, so whatever the node dials, its link too, gets answers.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use muster_shared::desired::FIREWALL_TABLE;
use muster_shared::names::Name;

use super::Site;
use crate::fleet::host::{Rule, Source, Verdict};

const USUAL_SSH_PORT: u16 = 22;
/// Protocols go by number: not every machine has /etc/protocols. 51 is AH, which VRRP may be wrapped in.
const ALWAYS: [&str; 8] = [
    r#"ct state established,related accept comment "open flows, and the agent's link""#,
    r#"iif "lo" accept"#,
    "icmp type { echo-request, destination-unreachable, time-exceeded, parameter-problem } accept",
    "icmpv6 type { echo-request, destination-unreachable, packet-too-big, time-exceeded, parameter-problem } accept",
    r#"icmpv6 type { 130-136, 143 } accept comment "neighbours, routers and multicast listeners""#,
    r#"meta nfproto ipv4 udp sport 67 udp dport 68 accept comment "DHCP""#,
    r#"ip6 daddr fe80::/10 udp dport 546 accept comment "DHCPv6""#,
    r#"meta l4proto { 2, 51, 112 } accept comment "VRRP, with IGMP and AH""#,
];

#[derive(Clone, Copy)]
struct Family {
    keyword: &'static str,
    version: u8,
}

const FAMILIES: [Family; 2] = [Family { keyword: "ip", version: 4 }, Family { keyword: "ip6", version: 6 }];

impl Family {
    fn has(self, address: IpAddr) -> bool {
        address.is_ipv4() == (self.version == 4)
    }
}

/// `None` for a node that no entry selects.
pub fn ruleset(site: &Site<'_>) -> Option<String> {
    let rules: Vec<_> = site.fleet.host.firewall.iter().filter(|rule| (site.is_selected)(&rule.select)).collect();
    rules.first()?;
    let mut chain = Chain { lines: ALWAYS.map(str::to_owned).into(), pools: BTreeSet::new() };

    // People log in at the usual port, and so may the coordinator, through one that is forwarded to it.
    let names_ssh =
        |rule: &&Rule| rule.protocols.contains("tcp") && rule.ports.contains(&(USUAL_SSH_PORT, USUAL_SSH_PORT));
    // A rule that keeps some away from it says nothing about the others.
    let decides =
        |rule: &Rule| rule.verdict == Verdict::Accept || (rule.sources.is_empty() && rule.interface.is_none());
    let is_decided = site.ssh_port == Some(USUAL_SSH_PORT) || rules.iter().copied().filter(names_ssh).any(decides);
    let (naming, rest) = rules.split_at(rules.iter().rposition(names_ssh).map_or(0, |last| last + 1));
    let open = |port| format!("tcp dport {port} accept comment \"SSH\"");
    let usual = (!is_decided).then(|| open(USUAL_SSH_PORT));
    chain.lines.extend(site.ssh_port.map(open));
    chain.lines.extend(usual.clone().filter(|_| naming.is_empty()));
    chain.admit_vips(site);
    naming.iter().for_each(|rule| chain.add(rule));
    chain.lines.extend(usual.filter(|_| !naming.is_empty()));
    rest.iter().for_each(|rule| chain.add(rule));

    let mut text = format!("table inet {FIREWALL_TABLE} {{\n");
    for pool in &chain.pools {
        let addresses = (site.addresses_of)(pool);
        for family in FAMILIES {
            text += &format!("  set pool_{pool}_v{0} {{\n    type ipv{0}_addr\n", family.version);
            let elements: String =
                addresses.iter().filter(|address| family.has(**address)).map(|one| format!("      {one},\n")).collect();
            if !elements.is_empty() {
                text += &format!("    elements = {{\n{elements}    }}\n");
            }
            text += "  }\n";
        }
    }
    // Rules that only forbid are a list of exceptions to an open door.
    let policy = if rules.iter().any(|rule| rule.verdict == Verdict::Accept) { "drop" } else { "accept" };
    text += &format!("  chain input {{\n    type filter hook input priority 0; policy {policy};\n");
    text.extend(chain.lines.iter().map(|line| format!("    {line}\n")));
    Some(text + "  }\n}\n")
}

struct Chain<'a> {
    lines: Vec<String>,
    /// Those that the lines name.
    pools: BTreeSet<&'a Name>,
}

impl<'a> Chain<'a> {
    fn admit_vips(&mut self, site: &Site<'a>) {
        for (name, vip) in &site.fleet.vips {
            let own = || vip.ips().map(IpNet::from).collect();
            let services = vip.services.values();
            if vip.pool == *site.pool && !vip.services.is_empty() {
                let ports = ports(services.clone().map(|service| (service.port, service.port)).collect());
                // A cloud may choose the address, and then it is not known here.
                let places = if vip.addresses.is_empty() { vec![String::new()] } else { networks("daddr", own()) };
                self.push(places, &format!("tcp dport {ports} accept comment \"VIP {name}\""));
            }
            let served = services.filter(|service| (site.is_selected)(&service.backends));
            let wanted = served.flat_map(|service| [Some(service.backend_port), service.check.port]).flatten();
            let wanted: BTreeSet<_> = wanted.map(|port| (port, port)).collect();
            if !wanted.is_empty() {
                let balancers = [self.pool(&vip.pool), networks("saddr", own())].concat();
                self.push(balancers, &format!("tcp dport {} accept comment \"balancers of {name}\"", ports(wanted)));
            }
        }
    }

    fn add(&mut self, rule: &'a Rule) {
        let (mut origins, mut plain) = (Vec::from_iter(rule.sources.is_empty().then(String::new)), Vec::new());
        for source in &rule.sources {
            match source {
                Source::Network(network) => plain.push(*network),
                Source::Pool(pool) => origins.extend(self.pool(pool)),
            }
        }
        origins.extend(networks("saddr", plain));
        let verdict = match rule.verdict {
            Verdict::Accept => "accept",
            Verdict::Drop => "drop",
            Verdict::Reject => "reject",
        };
        let interface = rule.interface.as_ref().map_or(String::new(), |name| format!("iifname \"{name}\" "));
        if rule.protocols.is_empty() {
            self.push(origins.clone(), &format!("{interface}{verdict}"));
        }
        for protocol in &rule.protocols {
            let what = match protocol.as_str() {
                _ if !rule.ports.is_empty() => format!("{protocol} dport {}", ports(rule.ports.clone())),
                other => format!("meta l4proto {other}"),
            };
            self.push(origins.clone(), &format!("{interface}{what} {verdict}"));
        }
    }

    fn pool(&mut self, pool: &'a Name) -> Vec<String> {
        self.pools.insert(pool);
        FAMILIES.map(|Family { keyword, version }| format!("{keyword} saddr @pool_{pool}_v{version} ")).into()
    }

    fn push(&mut self, beginnings: Vec<String>, rest: &str) {
        self.lines.extend(beginnings.into_iter().map(|beginning| beginning + rest));
    }
}

/// A match for each family that is among them.
fn networks(direction: &str, all: Vec<IpNet>) -> Vec<String> {
    // nft refuses a set whose elements overlap.
    let all = IpNet::aggregate(&all);
    let of = |family: Family| {
        let own: Vec<_> = all.iter().filter(|network| family.has(network.addr())).map(IpNet::to_string).collect();
        (!own.is_empty()).then(|| format!("{} {direction} {} ", family.keyword, set(&own)))
    };
    FAMILIES.into_iter().filter_map(of).collect()
}

fn ports(ranges: BTreeSet<(u16, u16)>) -> String {
    let mut apart: Vec<(u16, u16)> = Vec::new();
    for (first, last) in ranges {
        match apart.last_mut() {
            Some((_, end)) if first <= *end => *end = last.max(*end),
            _ => apart.push((first, last)),
        }
    }
    let show = |(first, last): (u16, u16)| if first == last { first.to_string() } else { format!("{first}-{last}") };
    set(&apart.into_iter().map(show).collect::<Vec<_>>())
}

fn set(elements: &[String]) -> String {
    match elements {
        [only] => only.clone(),
        _ => format!("{{ {} }}", elements.join(", ")),
    }
}
