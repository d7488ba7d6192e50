//! Values that several tables have.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use muster_shared::desired::Command;
use muster_shared::names::{Name, Unit};
use serde_json::Value;
use toml::de::DeValue;

use super::reader::{Item, Table};
use crate::fleet::Vars;
use crate::fleet::limits::MAX_NESTING;

pub fn tags(table: &Table<'_>) -> BTreeSet<Name> {
    table.get("tags").map(|item| item.set(Item::parse)).unwrap_or_default()
}

/// "nginx" and "nginx.service" are one unit, and must be one trigger.
pub fn unit(item: &Item<'_>) -> Option<Unit> {
    item.parse().map(|unit: Unit| unit.in_full())
}

pub fn command(item: &Item<'_>) -> Option<Command> {
    const HELP: &str = "write a list, like [\"nginx\", \"-t\"]; for a shell, [\"sh\", \"-c\", \"...\"]";
    if !item.raw().is_array() {
        return item.fail("a command is a list of the program and its arguments", HELP);
    }
    let words = item.list().iter().map(|word| word.verbatim().map(str::to_owned)).collect::<Option<Vec<_>>>()?;
    match words.split_first() {
        _ if words.iter().any(|word| word.contains('\0')) => item.fail("a command cannot hold a NUL character", ""),
        Some((program, arguments)) if !program.is_empty() && (program.starts_with('/') || !program.contains(' ')) => {
            Some(Command { program: program.clone(), arguments: arguments.to_vec() })
        }
        _ => item.fail("the first word must be the program alone", HELP),
    }
}

/// An address, with or without the length of its prefix.
pub fn network(item: &Item<'_>) -> Option<IpNet> {
    let text = item.text()?;
    let parsed = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    parsed.or_else(|| {
        item.fail(format!("{text:?} is not an IP address"), "write it like \"192.0.2.100/24\" or \"2001:db8::100/64\"")
    })
}

pub fn vars(table: &Table<'_>) -> Vars {
    variables(&table.named("vars"), 0)
}

fn variables(items: &[Item<'_>], depth: usize) -> Vars {
    items.iter().filter_map(|item| Some((item.key().to_owned(), variable(item, depth)?))).collect()
}

fn variable(item: &Item<'_>, depth: usize) -> Option<Value> {
    if depth == MAX_NESTING {
        return item.fail(format!("variables can be nested {MAX_NESTING} deep at most"), "");
    }
    Some(match item.raw() {
        DeValue::String(text) => text.as_ref().into(),
        DeValue::Integer(_) => item.number(i64::MIN..=i64::MAX)?.into(),
        DeValue::Float(float) => match float.as_str().parse::<f64>() {
            Ok(number) if number.is_finite() => number.into(),
            _ => return item.fail("a variable must be a finite number", "put it in double quotes"),
        },
        DeValue::Boolean(flag) => (*flag).into(),
        DeValue::Datetime(moment) => moment.to_string().into(),
        DeValue::Array(_) => item.list().iter().filter_map(|item| variable(item, depth + 1)).collect(),
        DeValue::Table(_) => variables(&item.named(), depth + 1).into(),
    })
}
