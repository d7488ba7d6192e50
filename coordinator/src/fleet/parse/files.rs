//! `[[files]]` and `[[keepalived]]`.

use muster_shared::blob::Blob;
use muster_shared::desired::{FileSpec, KeepalivedSpec, OnRemove, Resource, Trigger};
use muster_shared::names::NodePath;

use super::entries::{Filling, Parsed};
use super::reader::{Item, Table};
use super::sources::{Found, Sources};
use super::values::{command, unit};

fn contents(table: &Table<'_>, sources: &mut Sources) -> Option<(Vec<Found>, Filling)> {
    let item = table.exactly_one(&["content", "source", "template"])?;
    let only = |blob| vec![Found { suffix: String::new(), blob, executable: false }];
    Some(match item.key() {
        "template" => (only(Blob::of(&[])), Filling { template: Some(sources.template(&item)?), secret: None }),
        _ if item.raw().is_table() => {
            (only(Blob::of(&[])), Filling { template: None, secret: Some(sources.secret(&item)?) })
        }
        "content" => (only(sources.content(&item)?), Filling::default()),
        _ => (sources.source(&item)?, Filling::default()),
    })
}

fn on_remove(table: &Table<'_>) -> OnRemove {
    let choices = [("restore", OnRemove::Restore), ("keep", OnRemove::Keep)];
    table.read("on_remove", |item| item.one_of(&choices)).unwrap_or_default()
}

/// All about a file but its path and content.
pub fn file_settings(table: &Table<'_>) -> impl Fn(NodePath) -> FileSpec + use<> {
    let mode = table.read("mode", mode);
    let account = |item: &Item<'_>| match item.raw().is_integer() {
        true => item.number(0..=u32::MAX - 1)?.to_string().parse().ok(),
        false => item.parse(),
    };
    let (owner, group) = (table.read("owner", account), table.read("group", account));
    let validate = table.read("validate", |item| match command(item)? {
        validate if validate.to_string().contains("{path}") => Some(validate),
        _ => item.fail("this command would not see the new file", "write {path} where the file's name belongs"),
    });
    let units = |key| table.get(key).map(|item| item.set(unit)).unwrap_or_default();
    let triggers =
        units("reload").into_iter().map(Trigger::Reload).chain(units("restart").into_iter().map(Trigger::Restart));
    let triggers: Vec<_> = triggers.chain(table.read("on_change", command).map(Trigger::Run)).collect();
    let sensitive = table.read("sensitive", Item::flag).unwrap_or(false);
    let on_remove = on_remove(table);
    let before_packages = table.read("before", |item| item.one_of(&[("packages", ())])).is_some();
    move |path| {
        let (owner, group, validate, triggers) = (owner.clone(), group.clone(), validate.clone(), triggers.clone());
        let content = Blob::of(&[]);
        FileSpec { path, content, mode, owner, group, validate, triggers, on_remove, sensitive, before_packages }
    }
}

pub fn files(table: &Table<'_>, sources: &mut Sources) -> Parsed {
    let settings = file_settings(table);
    let (path, contents) = (table.require("path", "\"/etc/motd\""), contents(table, sources));

    let (path, (found, filling)) = (path?, contents?);
    let mut resources = Vec::new();
    for Found { suffix, blob, executable } in found {
        let base = if suffix.is_empty() { path.text()? } else { path.text()?.trim_end_matches('/') };
        let path: NodePath = match format!("{base}{suffix}").parse::<NodePath>() {
            Ok(parsed) if parsed.as_str() == "/etc/hostname" => {
                return path.fail("Muster itself writes /etc/hostname", "set `hostname` on the pool");
            }
            Ok(parsed) => parsed,
            Err(error) => return path.fail(error, ""),
        };
        let file = settings(path);
        // Only within a directory: one entry cannot give each of its files a mode.
        let mode = file.mode.or((executable && !suffix.is_empty()).then_some(0o755));
        resources.push(Resource::File(FileSpec { content: blob, mode, ..file }));
    }
    Some((resources, filling))
}

fn mode(item: &Item<'_>) -> Option<u32> {
    match item.raw().as_integer() {
        Some(number) if number.radix() == 8 => item.number(0..=0o7777),
        Some(number) => item.fail(
            format!("the mode {} could be octal or decimal", number.as_str()),
            format!("write it in quotes: mode = \"{:0>4}\"", number.as_str()),
        ),
        None => {
            let digits = item.text()?.trim_start_matches("0o");
            let is_plain = digits.len() >= 3 && !digits.starts_with('+');
            let mode = u32::from_str_radix(digits, 8).ok().filter(|mode| is_plain && *mode <= 0o7777);
            mode.or_else(|| item.fail("this is not a mode", "write three or four octal digits, like \"0644\""))
        }
    }
}

pub fn keepalived(table: &Table<'_>, sources: &mut Sources) -> Parsed {
    let (on_remove, sensitive) = (on_remove(table), table.read("sensitive", Item::flag).unwrap_or(false));
    let (found, filling) = contents(table, sources)?;
    match &found[..] {
        [Found { suffix, blob, .. }] if suffix.is_empty() => Some((
            vec![Resource::Keepalived(KeepalivedSpec { content: Some(*blob), generated: None, on_remove, sensitive })],
            filling,
        )),
        _ => table.get("source")?.fail("a keepalived config is one file", "deliver what it includes with [[files]]"),
    }
}
