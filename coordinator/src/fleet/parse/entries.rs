//! `[[files]]`, `[[keepalived]]` and `[[checks]]`, and `[[exports]]` beside them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use muster_shared::blob::Blob;
use muster_shared::desired::{
    CheckSpec, Command, FileSpec, KEEPALIVED_CONFIG, KeepalivedSpec, OnRemove, Probe, Resource, ResourceKey, Trigger,
};
use muster_shared::names::{NodePath, Unit};

use super::reader::{Item, Table};
use super::selector::{Reach, Selectable};
use super::sources::{Found, Sources};
use crate::fleet::limits::{MAX_ENTRIES, MAX_SELECTED};
use crate::fleet::{Entry, SecretRef};

/// The resources of one entry in the file, and what gives their content.
type Parsed = Option<(Vec<Resource>, Filling)>;

/// Content that only the coordinator can put in.
#[derive(Clone, Default)]
struct Filling {
    template: Option<String>,
    secret: Option<SecretRef>,
}

pub fn entries(root: &Table<'_>, selectable: &Selectable<'_>, sources: &mut Sources) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    let mut by_place: BTreeMap<ResourceKey, Rc<Reach>> = BTreeMap::new();
    let mut selected = 0;
    type Parser = fn(&Table<'_>, &mut Sources) -> Parsed;
    let export: Parser = |table, _| Some((vec![Resource::Export(super::exports::export(table)?)], Filling::default()));
    for (key, parse) in [("exports", export), ("files", files), ("keepalived", keepalived), ("checks", check)] {
        for table in root.list(key).iter().filter_map(Item::table) {
            let select = selectable.selector(&table);
            let Some((resources, filling)) = parse(&table, sources) else { continue };
            selected += resources.len() * (select.pools.len() + select.tags.len() + select.nodes.len());
            let excess = if entries.len() + resources.len() > MAX_ENTRIES {
                Some((format!("a fleet can have {MAX_ENTRIES} files, checks and exports at most"), "use a template"))
            } else {
                let why = || format!("the files of a fleet can name {MAX_SELECTED} pools, tags and nodes in all");
                (selected > MAX_SELECTED).then(|| (why(), "give these nodes one tag, and select that"))
            };
            if let Some((why, help)) = excess {
                table.item().reject(why, help);
                // They are not read, but they are no unknown keys.
                ["files", "keepalived", "checks"].into_iter().for_each(|key| _ = root.get(key));
                return Vec::new();
            }
            let reach = Rc::new(selectable.reach(&select));
            for resource in resources {
                let place = place(&resource);
                match by_place.get_mut(&place) {
                    Some(earlier) if earlier.meets(&reach) => {
                        let why = format!("an earlier entry already gives {place} to some of these nodes");
                        table.item().reject(why, "select other nodes in one of the two entries, or use one template");
                        break;
                    }
                    Some(earlier) => Rc::make_mut(earlier).add(&reach),
                    None => drop(by_place.insert(place, reach.clone())),
                }
                let Filling { template, secret } = filling.clone();
                entries.push(Entry { select: select.clone(), resource, template, secret });
            }
        }
    }
    entries
}

/// What a resource occupies on a node.
fn place(resource: &Resource) -> ResourceKey {
    match resource {
        Resource::Keepalived(_) => format!("file:{KEEPALIVED_CONFIG}"),
        other => other.key(),
    }
}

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

fn files(table: &Table<'_>, sources: &mut Sources) -> Parsed {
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

fn keepalived(table: &Table<'_>, sources: &mut Sources) -> Parsed {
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

fn check(table: &Table<'_>, _: &mut Sources) -> Parsed {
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
    let spec = CheckSpec {
        name: name?,
        probe,
        interval: interval.unwrap_or(Duration::from_secs(5)),
        timeout: timeout.unwrap_or(Duration::from_secs(2)),
        rise: rise.unwrap_or(2),
        fall: fall.unwrap_or(2),
    };
    Some((vec![Resource::Check(spec)], Filling::default()))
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
