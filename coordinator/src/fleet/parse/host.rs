//! `[[packages]]`, `[[services]]` and `[[sysctls]]`.

mod firewall;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::rc::Rc;

use muster_shared::desired::{PackageState, PackagesSpec, Resource, ResourceKey, ServiceSpec, SysctlSpec};
use muster_shared::names::Name;
use toml::de::DeValue;

use super::reader::{Item, Table};
use super::selector::{Reach, Selectable};
use super::values::unit;
use crate::fleet::host::{Host, merge};
use crate::fleet::limits::MAX_SETTINGS;
use crate::fleet::vip::Vip;
use crate::fleet::{Entry, Selector};

pub fn host(root: &Table<'_>, selectable: &Selectable<'_>, vips: &BTreeMap<Name, Vip>, entries: &[Entry]) -> Host {
    let mut host = Host::default();
    let mut by_key: BTreeMap<ResourceKey, Vec<(Rc<Reach>, usize)>> = BTreeMap::new();
    type Parser = fn(&Table<'_>) -> Option<Vec<Resource>>;
    for (key, parse) in [("packages", packages as Parser), ("services", services), ("sysctls", sysctls)] {
        for table in root.tables(key) {
            let select = selectable.selector(&table);
            let reach = Rc::new(selectable.reach(&select));
            for resource in parse(&table).unwrap_or_default() {
                if host.settings.len() == MAX_SETTINGS {
                    table.item().reject(format!("a fleet can have {MAX_SETTINGS} services and sysctls at most"), "");
                    break;
                }
                if let Some(why) = other_master(&resource, &select, selectable, vips, entries) {
                    table.item().reject(why, "leave this unit out, or select other nodes");
                }
                let rivals = by_key.entry(resource.key()).or_default();
                let mut meeting = rivals.iter().filter(|(rival, _)| rival.meets(&reach));
                let clash = meeting.find_map(|(_, rival)| merge(&mut host.settings[*rival].1.clone(), &resource).err());
                if let Some(clash) = clash {
                    table.item().reject(clash, "select other nodes in one of the two entries");
                }
                rivals.push((reach.clone(), host.settings.len()));
                host.settings.push((select.clone(), resource));
            }
        }
    }
    host.firewall = root.tables("firewall").filter_map(|table| firewall::rule(&table, selectable)).collect();
    host
}

/// The agent starts and stops keepalived as the VIPs need. A service for it would start a peer that must stay silent.
fn other_master(
    resource: &Resource,
    select: &Selector,
    selectable: &Selectable<'_>,
    vips: &BTreeMap<Name, Vip>,
    entries: &[Entry],
) -> Option<String> {
    if !matches!(resource, Resource::Service(service) if service.unit.as_str() == "keepalived.service") {
        return None;
    }
    let of_vip = vips.iter().find(|(_, vip)| selectable.touches(select, &vip.pool));
    let mut configs = entries.iter().filter(|entry| matches!(entry.resource, Resource::Keepalived(_)));
    let reach = selectable.reach(select);
    let cause = match of_vip {
        Some((name, vip)) => format!("VIP {name} in pool {}", vip.pool),
        None => {
            configs.find(|entry| selectable.reach(&entry.select).meets(&reach)).map(|_| "[[keepalived]]".to_owned())?
        }
    };
    Some(format!("Muster itself starts and stops keepalived on these nodes, for {cause}"))
}

fn is_word(text: &str, punctuation: &str) -> bool {
    text.len() <= 200
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn packages(table: &Table<'_>) -> Option<Vec<Resource>> {
    let is_absent = table.read("state", |item| item.one_of(&[("present", false), ("absent", true)])) == Some(true);
    let common = table.read("version", |item| version(item, item.text()?));
    let package = |item: &Item<'_>| {
        let text = item.text()?;
        let (name, pin) = match (text.split_once('='), &common) {
            (Some(_), Some(_)) => return item.fail("this has a version, and so has its entry", "keep one of the two"),
            (Some((name, pin)), None) => (name.trim(), Some(version(item, pin.trim())?)),
            (None, _) => (text, common.clone()),
        };
        // apt reads a '-' at the end as an order to remove, and dnf takes a name with ".rpm" for a file.
        if !is_word(name, "+-._") || name.ends_with('-') || name.ends_with(".rpm") || name.ends_with(".deb") {
            return item.fail(format!("{name:?} is not a package's name"), "list each name in quotes of its own");
        }
        let state = match (is_absent, pin) {
            (true, Some(_)) => return item.fail("a package that is absent has no version", ""),
            (true, None) => PackageState::Absent,
            (false, pin) => pin.map_or(PackageState::Present, PackageState::Pinned),
        };
        Some(Resource::Packages(PackagesSpec { packages: [(name.to_owned(), state)].into() }))
    };
    let mut all = Resource::Packages(PackagesSpec::default());
    for item in table.exactly_one(&["name", "names"])?.several() {
        if let Some(Err(clash)) = package(&item).map(|one| merge(&mut all, &one)) {
            item.reject(clash, "");
        }
    }
    Some(vec![all])
}

fn version(item: &Item<'_>, text: &str) -> Option<String> {
    let stem = text.strip_suffix('*').unwrap_or(text);
    if text.eq_ignore_ascii_case("latest") {
        return item.fail("Muster does not upgrade a package that is present", "name a version, or leave it out");
    }
    if !is_word(stem, "+-.:~^_") {
        return item.fail(format!("{text:?} is not a version"), "write it like \"1.22.1-9\" or \"1.22.*\"");
    }
    Some(text.to_owned())
}

fn services(table: &Table<'_>) -> Option<Vec<Resource>> {
    let running = table.read("state", |item| item.one_of(&[("running", true), ("stopped", false)]));
    let (running, enabled) = match (running, table.read("enabled", Item::flag)) {
        (None, None) => (Some(true), Some(true)),
        given => given,
    };
    let service = |item: &Item<'_>| match unit(item)? {
        unit if unit.as_str() == "muster-agent.service" => item.fail("the agent cannot manage its own unit", ""),
        unit if unit.as_str() == "muster-balancer.service" => {
            item.fail("Muster itself starts and stops its balancer", "add or remove the services of a VIP")
        }
        unit if unit.as_str().contains("@.") => {
            item.fail("this is a template", "name an instance, like \"getty@tty1\"")
        }
        unit => Some(Resource::Service(ServiceSpec { unit, running, enabled })),
    };
    Some(table.exactly_one(&["name", "names"])?.several().iter().filter_map(service).collect())
}

fn sysctls(table: &Table<'_>) -> Option<Vec<Resource>> {
    let value = table.get("value");
    let item = table.exactly_one(&["name", "values"])?;
    if item.key() == "name" {
        let value = table.require("value", "1")?;
        return Some(vec![sysctl(&item, item.text()?, &value)?]);
    }
    if let Some(value) = value {
        return value.fail("`value` goes with `name`, not with `values`", "");
    }
    // TOML reads a key with dots and no quotes as tables within tables.
    let mut ahead: Vec<_> = item.named().into_iter().map(|item| (item.key().trim().to_owned(), item)).collect();
    let mut all = Vec::new();
    while let Some((name, item)) = ahead.pop() {
        if item.raw().is_table() {
            ahead.extend(item.named().into_iter().map(|inner| (format!("{name}.{}", inner.key()), inner)));
        } else {
            all.extend(sysctl(&item, &name, &item));
        }
    }
    all.sort_by_key(Resource::key);
    Some(all)
}

fn sysctl(place: &Item<'_>, name: &str, value: &Item<'_>) -> Option<Resource> {
    let name = canonical(name);
    if let Err(error) = SysctlSpec::relative_path(&name) {
        return place.fail(error, "");
    }
    if name == "kernel.hostname" {
        return place.fail("Muster itself sets the hostname", "set `hostname` on the pool");
    }
    let word = |item: &Item<'_>| match item.raw() {
        DeValue::Integer(_) => Some(item.number(i64::MIN..=i64::MAX)?.to_string()),
        DeValue::Boolean(flag) => Some(u8::from(*flag).to_string()),
        _ => Some(item.text()?.to_owned()),
    };
    let words = value.several().iter().map(word).collect::<Option<Vec<_>>>()?.join(" ");
    if words.len() > 4000 || words.contains(|c: char| c.is_control() && c != '\t') {
        return value.fail("a sysctl's value is one line of at most 4000 bytes", "");
    }
    let value = words.split_whitespace().collect::<Vec<_>>().join(" ");
    // The last file by name wins, and other people's begin with digits.
    let file = format!("/etc/sysctl.d/zz-muster-{}.conf", name.replace('/', "+")).parse().ok()?;
    Some(Resource::Sysctl(SysctlSpec { name, value, file }))
}

/// One spelling for each key, whether it came with dots, with slashes, or with the dots of an interface's name.
fn canonical(name: &str) -> String {
    let name = name.strip_prefix("/proc/sys/").unwrap_or(name);
    if name.find(['.', '/']).is_some_and(|first| name[first..].starts_with('/')) {
        return name.split('/').map(|part| part.replace('.', "/")).collect::<Vec<_>>().join(".");
    }
    match &name.split('.').collect::<Vec<_>>()[..] {
        ["net", family, table @ ("conf" | "neigh"), interface @ .., key] if interface.len() > 1 => {
            format!("net.{family}.{table}.{}.{key}", interface.join("/"))
        }
        _ => name.to_owned(),
    }
}
