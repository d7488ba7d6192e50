//! `[[checks]]`.

use std::time::Duration;

use muster_shared::desired::{CheckSpec, Probe};

use super::reader::{Item, Table};
use super::values::{command, unit};

pub fn check(table: &Table<'_>) -> Option<CheckSpec> {
    let duration = |key| table.read(key, |item| item.duration(Duration::from_millis(10)));
    let count = |key| table.read(key, |item| item.number(1..=1000));
    let (interval, timeout) = (duration("interval"), duration("timeout"));
    let (rise, fall) = (count("rise"), count("fall"));
    let name = table.require("name", "\"nginx\"").and_then(|item| item.parse());
    let status = table.get("status");
    let item = table.exactly_one(&["http", "tcp", "unit", "command"])?;
    let probe = match (item.key(), status) {
        ("http", status) => http(&item, status.and_then(|status| status.number(100..=599)))?,
        (_, Some(status)) => return status.fail("only an `http` check has a status", ""),
        ("tcp", _) => Probe::Tcp(item.parse()?),
        ("unit", _) => Probe::Unit(unit(&item)?),
        _ => Probe::Command(command(&item)?),
    };
    Some(CheckSpec {
        name: name?,
        probe,
        interval: interval.unwrap_or(Duration::from_secs(5)),
        timeout: timeout.unwrap_or(Duration::from_secs(2)),
        rise: rise.unwrap_or(2),
        fall: fall.unwrap_or(2),
    })
}

fn http(item: &Item<'_>, status: Option<u16>) -> Option<Probe> {
    let probe = reqwest::Url::parse(item.text()?).ok().and_then(|url| {
        let plain = matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none();
        let address = format!("{}:{}", url.host_str()?, url.port_or_known_default()?).parse().ok()?;
        let path = url.query().map_or_else(|| url.path().to_owned(), |query| format!("{}?{query}", url.path()));
        plain.then_some(Probe::Http { tls: url.scheme() == "https", address, path, status })
    });
    probe.or_else(|| {
        item.fail("this is not an HTTP URL without a login", "write it like \"http://127.0.0.1:8080/healthz\"")
    })
}
