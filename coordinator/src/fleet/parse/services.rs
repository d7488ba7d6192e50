//! `[vips.NAME.services.NAME]`.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_shared::names::{Domain, Name, NodePath};

use super::reader::{Item, Table};
use super::selector::Selectable;
use super::values::network;
use crate::fleet::vip::{BackendCheck, Service, Verify};

pub fn services(vip: &Table<'_>, pool: &Name, selectable: &Selectable<'_>) -> BTreeMap<Name, Service> {
    let mut ports = BTreeMap::new();
    let parse = |item: &Item<'_>| {
        let name = item.name()?;
        let table = item.table()?;
        let front = table.require("port", "443").and_then(|item| {
            let port = item.port()?;
            if let Some(other) = ports.insert(port, name.clone()) {
                item.reject(format!("service {other} of this VIP has port {port} too"), "");
            }
            Some(port)
        });
        Some((name, service(&table, front, pool, selectable)?))
    };
    vip.named("services").iter().filter_map(parse).collect()
}

fn service(table: &Table<'_>, front: Option<u16>, pool: &Name, selectable: &Selectable<'_>) -> Option<Service> {
    const EXAMPLE: &str = "{ pools = [\"web\"], port = 8443 }";
    let backends = table.require("backends", EXAMPLE).and_then(|item| {
        let table = item.table()?;
        let (select, port) = (selectable.selector(&table), table.read("port", Item::port).or(front)?);
        if select.is_everything() {
            return item.fail("this does not say which nodes the backends are", format!("write backends = {EXAMPLE}"));
        }
        if Some(port) == front && selectable.pools.get(pool).is_some_and(|own| select.covers(pool, own)) {
            let help = "give the backends another port, or have them listen on the node's own address only";
            item.warn(format!("on the nodes of pool {pool}, the balancer and the backend both use port {port}"), help);
        }
        Some((select, port))
    });
    let allow = table.read("allow", |item| match item.list() {
        listed if listed.is_empty() => {
            item.fail("an empty list could mean nobody or anybody", "leave it out to allow anybody")
        }
        listed => Some(listed.iter().filter_map(network).map(|net| net.trunc()).collect()),
    });
    let proxy_protocol = table.read("proxy_protocol", |item| match item.raw().as_bool() {
        Some(flag) => flag.then_some(2),
        None if item.raw().is_integer() => item.number(1..=2),
        None => item.one_of(&[("v1", 1), ("v2", 2)]),
    });
    // HAProxy counts milliseconds in 31 bits.
    let idle_timeout = table.read("idle_timeout", |item| bounded(item, Duration::from_secs(1), "24days"));
    let drain_timeout = table.read("drain_timeout", |item| item.duration(Duration::ZERO));
    let closes_on_down = table.read("on_down", |item| item.one_of(&[("close", true), ("keep", false)]));
    let check = check(table.read("check", Item::table).as_ref());
    let (backends, backend_port) = backends?;
    Some(Service {
        port: front?,
        backends,
        backend_port,
        check,
        allow: allow.unwrap_or_default(),
        proxy_protocol,
        idle_timeout: idle_timeout.unwrap_or(Duration::from_secs(3600)),
        drain_timeout: drain_timeout.unwrap_or(Duration::from_secs(30)),
        closes_on_down: closes_on_down.unwrap_or(false),
    })
}

fn bounded(item: &Item<'_>, least: Duration, most: &str) -> Option<Duration> {
    match item.duration(least)? {
        long if humantime::parse_duration(most).is_ok_and(|most| long > most) => {
            item.fail(format!("`{}` can be {most} at most", item.key()), "")
        }
        duration => Some(duration),
    }
}

fn check(table: Option<&Table<'_>>) -> BackendCheck {
    let get = |key| table?.get(key);
    let duration = |key, seconds| {
        get(key)
            .and_then(|item| bounded(&item, Duration::from_millis(10), "1h"))
            .unwrap_or(Duration::from_secs(seconds))
    };
    let count = |key| get(key).and_then(|item| item.number(1..=1000)).unwrap_or(2);
    let tls = get("tls").and_then(|item| item.flag()).unwrap_or(false);
    let status = get("status").and_then(|item| match get("path") {
        Some(_) => item.number(100..=599),
        None => item.fail("only an HTTP check has a status", "add path = \"/\""),
    });
    let verify = get("verify").and_then(|item| match item.raw().as_bool() {
        Some(false) => None,
        _ if !tls => item.fail("only a TLS check has a certificate to verify", "add tls = true"),
        Some(true) => Some(Verify::System),
        None => match item.parse::<NodePath>()? {
            path if is_plain(path.as_str(), "/._-+@") => Some(Verify::CaFile(path)),
            _ => item.fail("use a path of letters, digits and / . _ - + @", ""),
        },
    });
    let path = get("path").and_then(|item| match item.text()? {
        path if path.starts_with('/') && path.len() <= 1000 && is_plain(path, "/._-~%?&=:@+,;*()") => {
            Some(path.to_owned())
        }
        _ => item.fail("this is not the path of a URL", "write it like \"/healthz?ready\", with %20 for a space"),
    });
    BackendCheck {
        port: get("port").and_then(|item| item.port()),
        path,
        status,
        host: get("host").and_then(|item| item.parse_lowercase::<Domain>()).map(|host| host.to_string()),
        tls,
        verify,
        interval: duration("interval", 1),
        timeout: duration("timeout", 2),
        rise: count("rise"),
        fall: count("fall"),
    }
}

fn is_plain(text: &str, punctuation: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
