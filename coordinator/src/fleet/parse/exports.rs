//! `[[exports]]` and `[[collect]]`.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_shared::desired::FileSpec;
use muster_shared::exports::{ExportSource, ExportSpec, Record};
use muster_shared::names::{Hostname, NodePath};

use super::files::file_settings;
use super::reader::{Item, Table};
use super::selector::Selectable;
use super::values::command;
use crate::fleet::{Collect, ExportFilter};

fn checked(item: &Item<'_>, kind: &str, name: &str, value: &str) -> Option<()> {
    let record = Record { kind: kind.to_owned(), name: name.to_owned(), value: value.to_owned() };
    item.accept(record.check())
}

fn kind(item: &Item<'_>) -> Option<String> {
    item.text().and_then(|kind| checked(item, kind, "", "").map(|()| kind.to_owned()))
}

fn name(item: &Item<'_>) -> Option<String> {
    item.verbatim().and_then(|name| checked(item, "-", name, "").map(|()| name.to_owned()))
}

pub fn export(table: &Table<'_>) -> Option<ExportSpec> {
    let kind = table.require("kind", "\"ssh-host-key\"").and_then(|item| kind(&item));
    let name = table.require("name", "\"ed25519\"").and_then(|item| name(&item));
    let interval = table.get("interval");
    let item = table.exactly_one(&["value", "file", "command"])?;
    let source = match (item.key(), interval) {
        ("command", interval) => {
            let interval = interval.and_then(|item| item.duration(Duration::from_millis(100)));
            ExportSource::Command { command: command(&item)?, interval: interval.unwrap_or(Duration::from_secs(60)) }
        }
        (_, Some(interval)) => {
            return interval.fail("only a `command` has an interval", "a `file` is watched for changes");
        }
        ("file", _) => ExportSource::File(item.parse()?),
        _ => ExportSource::Value(
            item.verbatim().and_then(|value| checked(&item, "-", "", value).map(|()| value.to_owned()))?,
        ),
    };
    Some(ExportSpec { kind: kind?, name: name?, source })
}

pub fn collects(root: &Table<'_>, selectable: &Selectable<'_>) -> Vec<Collect> {
    root.tables("collect").filter_map(|table| collect(&table, selectable)).collect()
}

fn collect(table: &Table<'_>, selectable: &Selectable<'_>) -> Option<Collect> {
    let (select, settings) = (selectable.selector(table), file_settings(table));
    let from = table.read("from", Item::table).map(|from| filter(&from, selectable)).unwrap_or_default();
    let suffix = table.read("suffix", |item| match item.text()? {
        suffix if suffix.len() <= 32 && suffix.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b)) => {
            Some(suffix)
        }
        _ => item.fail("a suffix has up to 32 letters, digits, '.', '-' or '_'", "write it like \".conf\""),
    });
    let item = table.require("directory", "\"/var/lib/host-keys\"")?;
    let directory = match item.text()?.trim_end_matches('/') {
        "" => return item.fail("records cannot be collected here", "give them a directory of their own"),
        long if long.len() > 3000 => return item.fail("this path leaves no room for the files' names", ""),
        directory => item.accept(directory.parse::<NodePath>())?,
    };
    let like: FileSpec = settings(directory);
    Some(Collect { select, from, like, suffix: suffix.unwrap_or_default().to_owned() })
}

fn filter(table: &Table<'_>, selectable: &Selectable<'_>) -> ExportFilter {
    let part = |key, each: &dyn Fn(&Item<'_>) -> Option<String>| -> BTreeSet<String> {
        table.list(key).iter().filter_map(each).collect()
    };
    ExportFilter {
        kinds: part("kinds", &kind),
        names: part("names", &name),
        pools: part("pools", &|item| selectable.pool(item).map(|pool| pool.to_string())),
        nodes: part("nodes", &|item| item.parse_lowercase::<Hostname>().map(|node| node.to_string())),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_mistake_is_named() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("fleet.toml");
        for (text, error) in [
            ("[[exports]]\nkind = ''\nname = 'n'\nvalue = 'v'", "the kind of an export cannot be empty"),
            ("[[exports]]\nkind = 'k'\nname = 'n'\nvalue = 'v'\nfile = '/f'", "exclude each other"),
            ("[[exports]]\nkind = 'k'\nname = 'n'\nfile = '/f'\ninterval = '1s'", "only a `command` has an interval"),
            (&"[[exports]]\nkind = 'k'\nname = 'n'\nvalue = 'v'\n".repeat(2), "already gives export:k/n"),
            ("[[collect]]\ndirectory = '/a/../b'", "without '//', '.' or '..'"),
            ("[[collect]]\ndirectory = '/'", "a directory of their own"),
            ("[[collect]]\ndirectory = '/a'\nsuffix = '/x'", "a suffix has"),
            ("[[collect]]\ndirectory = '/a'\nfrom = { kind = 'k' }", "did you mean `kinds`?"),
            ("[[collect]]\ndirectory = '/a'\nfrom = { pools = ['web'] }", "there is no pool web"),
        ] {
            std::fs::write(&path, format!("name = 'x'\n{text}")).unwrap();
            let given = crate::fleet::load(&path).err().unwrap().to_string();
            assert!(given.contains(error), "{given}");
        }
    }
}
