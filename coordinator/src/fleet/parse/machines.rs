//! Machines that are reached over SSH, and how to log in to them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use muster_shared::names::{Account, Endpoint};

use super::reader::{Item, Table};
use super::sources::Sources;
use super::values::tags;
use crate::fleet::{Access, Machine};
use crate::providers::ssh::Jump;

/// How to log in, with no address yet.
pub fn access(table: &Table<'_>, sources: &mut Sources) -> Access {
    let bootstrap_key = table.require("bootstrap_key", "\"path/to/private-key\"");
    Access {
        host: String::new(),
        port: table.read("port", Item::port).unwrap_or(22),
        user: table.read("user", user).unwrap_or_else(|| "root".to_owned()),
        host_key: None,
        jump: table.read("ssh_jump", |item| item.parse::<Jump>().and(item.text()).map(str::to_owned)),
        jump_host_key: table.read("ssh_jump_host_key", host_key),
        bootstrap_key: bootstrap_key.and_then(|item| sources.private_key(&item)),
        authorized_keys_path: table.read("authorized_keys_path", |item| item.text().map(str::to_owned)),
        join_address: table.read("join_address", Item::parse),
    }
}

fn user(item: &Item<'_>) -> Option<String> {
    item.parse::<Account>().map(|user| user.to_string())
}

fn host_key(item: &Item<'_>) -> Option<String> {
    let words: Vec<_> = item.text()?.split_whitespace().collect();
    let made_of = |word: &str, extra: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c));
    // A line of known_hosts has a name before the key, and a .pub file has a comment after it.
    let key =
        words.windows(2).find(|pair| pair[1].starts_with("AAAA") && made_of(pair[0], "-@.") && made_of(pair[1], "+/="));
    key.map(|pair| pair.join(" ")).or_else(|| {
        item.fail("this is not a host key", "paste the line in the machine's /etc/ssh/ssh_host_ed25519_key.pub")
    })
}

pub fn machine(item: &Item<'_>, common: &Access) -> Option<Machine> {
    let mut machine = Machine { access: common.clone(), zone: None, tags: BTreeSet::new() };
    let address = if item.raw().is_table() {
        let table = item.table()?;
        machine.access.port = table.read("port", Item::port).unwrap_or(common.port);
        machine.access.user = table.read("user", user).unwrap_or_else(|| common.user.clone());
        machine.access.host_key = table.read("host_key", host_key);
        machine.zone = table.read("zone", Item::parse);
        machine.tags = tags(&table);
        table.require("address", "\"192.0.2.11\"")?
    } else {
        item.clone()
    };
    let typed = address.text()?.to_ascii_lowercase();
    machine.access.host = match typed.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => ip.to_string(),
        Err(_) if format!("{typed}:22").parse::<Endpoint>().is_ok() && typed.contains(char::is_alphabetic) => typed,
        Err(_) => {
            let help = "write \"192.0.2.11\", or { address = \"192.0.2.11\", port = 2222, user = \"ops\" }";
            return address.fail(format!("{typed:?} is not an IP address or a DNS name"), help);
        }
    };
    Some(machine)
}
