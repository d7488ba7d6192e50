//! `[[firewall]]`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::super::reader::{Item, Table};
use super::super::selector::Selectable;
use super::is_word;
use crate::fleet::host::{Rule, Source, Verdict};

const WITH_PORTS: [(&str, u8); 3] = [("tcp", 6), ("udp", 17), ("sctp", 132)];
const WITHOUT_PORTS: [(&str, u8); 2] = [("gre", 47), ("esp", 50)];

pub fn rule(table: &Table<'_>, selectable: &Selectable<'_>) -> Option<Rule> {
    let select = selectable.selector(table);
    let given = |key| table.get(key).map(|item| item.several()).unwrap_or_default();
    let [port, ports, protocols, from] = ["port", "ports", "protocol", "from"].map(given);
    let (action, interface) = (table.get("action"), table.get("interface"));
    let has_ports = table.get("port").or(table.get("ports")).is_some();
    if !has_ports && table.get("protocol").or(table.get("from")).is_none() && interface.is_none() && action.is_none() {
        return table.item().fail("this rule would let everything in", "give `ports` or `from`, or else `action`");
    }
    let mut protocols: BTreeSet<_> = protocols.iter().filter_map(|item| protocol(item, has_ports)).collect();
    if has_ports && protocols.is_empty() {
        protocols.insert("tcp".to_owned());
    }
    let verdicts = [("accept", Verdict::Accept), ("drop", Verdict::Drop), ("reject", Verdict::Reject)];
    Some(Rule {
        select,
        verdict: action.and_then(|item| item.one_of(&verdicts)).unwrap_or(Verdict::Accept),
        protocols,
        ports: port.iter().chain(&ports).filter_map(range).collect(),
        sources: from.iter().filter_map(|item| sources(item, selectable)).flatten().collect(),
        interface: interface.and_then(|item| match item.text()? {
            name if name.len() <= 15 && is_word(name.strip_suffix('*').unwrap_or(name), "-_.") => Some(name.to_owned()),
            name => item.fail(format!("{name:?} is not an interface"), "write it like \"eth1\" or \"wg*\""),
        }),
    })
}

/// By name before ports. Otherwise by number, since nft looks names up in /etc/protocols, which may be missing.
fn protocol(item: &Item<'_>, has_ports: bool) -> Option<String> {
    let number = match item.raw().is_integer() {
        true => item.number(0..=u8::MAX)?,
        false => item.one_of(&[&WITH_PORTS[..], &WITHOUT_PORTS].concat())?,
    };
    match WITH_PORTS.iter().find(|(_, known)| *known == number) {
        _ if !has_ports => Some(number.to_string()),
        Some((name, _)) => Some((*name).to_owned()),
        None => item.fail("only \"tcp\", \"udp\" and \"sctp\" go with ports", "give this one an entry of its own"),
    }
}

fn range(item: &Item<'_>) -> Option<(u16, u16)> {
    let Some(text) = item.raw().as_str() else { return item.port().map(|port| (port, port)) };
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Some((first, last)),
        _ => item.fail(format!("{text:?} is no port or range of ports"), "write it like 443 or \"8000-8100\""),
    }
}

fn sources(item: &Item<'_>, selectable: &Selectable<'_>) -> Option<Vec<Source>> {
    if item.raw().is_table() {
        let pools = item.table()?.require("pools", "[\"lb\"]")?.several();
        return Some(pools.iter().filter_map(|item| selectable.pool(item)).map(Source::Pool).collect());
    }
    let text = item.text()?;
    let source = match text.parse::<IpNet>().ok().or(text.parse::<IpAddr>().ok().map(IpNet::from)) {
        Some(network) if network != network.trunc() => {
            let help = format!("write \"{}\" for the one, or \"{}\" for the other", network.addr(), network.trunc());
            return item.fail(format!("{network} could mean one address or its network"), help);
        }
        Some(network) => Source::Network(network),
        None if text.contains([':', '/', '.']) && !selectable.pools.contains_key(text) => {
            return item.fail(format!("{text:?} is no address, network or pool"), "write it like \"10.0.0.0/8\"");
        }
        None => Source::Pool(selectable.pool(item)?),
    };
    Some(vec![source])
}
