//! The change to one resource, in words and as a diff.

use std::collections::{BTreeMap, BTreeSet};

use muster_shared::blob::Blob;
use muster_shared::desired::{OnRemove, Probe, Resource};
use muster_shared::diff;
use muster_shared::exports::ExportSource;

use super::{Action, PlannedChange, Read, host};
use crate::plan::live::triggers_of;
use crate::plan::render::Rendered;

pub fn describe(
    key: &str,
    old: Option<(&Resource, &Rendered)>,
    new: Option<(&Resource, &Rendered)>,
    read: Read<'_>,
) -> PlannedChange {
    let plain = |action, detail: &str| PlannedChange::new(action, key.to_owned(), detail.to_owned());
    let old = old.filter(|(old, _)| !matches!(old, Resource::Held { .. }));
    let (resource, rendered) = match (old, new) {
        (_, Some((Resource::Held { reason, .. }, _))) => return plain(Action::Hold, reason),
        (_, Some(new)) => new,
        (Some((Resource::Check(_), _)), None) => return plain(Action::Remove, "it is no longer run"),
        (Some((Resource::Balancer(_), _)), None) => {
            return plain(Action::Remove, "Muster's HAProxy is stopped and removed");
        }
        (Some((Resource::Export(_), _)), None) => return plain(Action::Remove, "it is no longer exported"),
        (Some((old, _)), None) if is_kept(old) => {
            return plain(Action::Remove, "it stays as it is, and Muster lets go of it");
        }
        (_, None) => {
            let how = old.and_then(|(old, _)| host::removal(old));
            return plain(Action::Remove, how.unwrap_or("what was there before Muster is put back"));
        }
    };
    let (before, after) = (old.map(|(old, _)| attributes(old)).unwrap_or_default(), attributes(resource));
    let names: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let details = names.into_iter().filter_map(|name| match (before.get(name), after.get(name)) {
        (Some(was), Some(is)) if was != is => Some(format!("{name}: {was} -> {is}")),
        (Some(was), None) => Some(format!("{name}: no longer {was}")),
        (was, Some(is)) if was.is_none() || *name == "then" => Some(format!("{name}: {is}")),
        _ => None,
    });
    let old_content = old.and_then(|(old, rendered)| Some((old.content()?, rendered)));
    let diff =
        resource.content().filter(|content| Some(*content) != old_content.map(|(blob, _)| blob)).map(|content| {
            if is_sensitive(resource) || old.is_some_and(|(old, _)| is_sensitive(old)) {
                return "(sensitive content)\n".to_owned();
            }
            let before = old_content.map_or(Some(Vec::new()), |(blob, rendered)| bytes(blob, rendered, read));
            match (before, bytes(content, rendered, read)) {
                (Some(before), Some(after)) => diff::unified(&before, &after),
                _ => diff::too_large(old_content.map_or(0, |(blob, _)| blob.size), content.size),
            }
        });
    let (was, is) = (old.and_then(|(old, _)| generated(old)), generated(resource));
    let of_generated = (was != is).then(|| diff::unified(was.unwrap_or("").as_bytes(), is.unwrap_or("").as_bytes()));
    let diff = [diff, of_generated].into_iter().flatten().reduce(|all, next| all + &next);
    let action = if old.is_some() { Action::Change } else { Action::Add };
    PlannedChange { details: details.collect(), diff, ..plain(action, "") }
}

/// The config that Muster writes for it.
fn generated(resource: &Resource) -> Option<&str> {
    match resource {
        Resource::Keepalived(keepalived) => keepalived.generated.as_deref(),
        Resource::Balancer(balancer) => Some(&balancer.config),
        other => host::text(other),
    }
}

fn bytes(blob: Blob, rendered: &Rendered, read: Read<'_>) -> Option<Vec<u8>> {
    let small = (blob.size <= diff::MAX_INPUT).then_some(blob)?;
    rendered.contents.get(&small.hash).map(|bytes| bytes.to_vec()).or_else(|| read(small))
}

fn is_kept(resource: &Resource) -> bool {
    match resource {
        Resource::File(file) => file.on_remove == OnRemove::Keep,
        Resource::Keepalived(keepalived) => keepalived.on_remove == OnRemove::Keep,
        _ => false,
    }
}

fn is_sensitive(resource: &Resource) -> bool {
    match resource {
        Resource::File(file) => file.sensitive,
        Resource::Keepalived(keepalived) => keepalived.sensitive,
        _ => false,
    }
}

/// All about a resource but its content.
fn attributes(resource: &Resource) -> BTreeMap<String, String> {
    let shown = |value: &dyn ToString| Some(value.to_string());
    let mut all = match resource {
        Resource::Hostname(spec) => {
            vec![("name", shown(&spec.name)), ("domain", spec.domain.as_ref().map(ToString::to_string))]
        }
        Resource::File(file) => vec![
            ("mode", file.mode.map(|mode| format!("{mode:04o}"))),
            ("owner", file.owner.as_ref().map(ToString::to_string)),
            ("group", file.group.as_ref().map(ToString::to_string)),
            ("validate", file.validate.as_ref().map(ToString::to_string)),
            ("then", triggers_of(file)),
        ],
        Resource::Keepalived(_) => vec![("then", shown(&"reload keepalived, which is installed if it is missing"))],
        Resource::Balancer(_) => vec![("then", shown(&"reload Muster's HAProxy, which is installed if it is missing"))],
        Resource::Check(check) => {
            let probe = match &check.probe {
                Probe::Http { tls, address, path, status } => {
                    let status = status.map_or(String::new(), |status| format!(", expecting {status}"));
                    format!("http{}://{address}{path}{status}", if *tls { "s" } else { "" })
                }
                Probe::Tcp(address) => format!("tcp {address}"),
                Probe::Unit(unit) => format!("unit {unit}"),
                Probe::Command(command) => command.to_string(),
            };
            let timing = format!(
                "every {:?}, timeout {:?}, rise {}, fall {}",
                check.interval, check.timeout, check.rise, check.fall
            );
            vec![("probe", Some(probe)), ("timing", Some(timing))]
        }
        Resource::Export(export) => vec![match &export.source {
            ExportSource::Value(value) => ("value", Some(format!("{:?}", muster_shared::text::clip(value, 200)))),
            ExportSource::File(path) => ("file", shown(path)),
            ExportSource::Command { command, interval } => ("command", Some(format!("{command}, every {interval:?}"))),
        }],
        other => return host::attributes(other),
    };
    all.push(("on_remove", is_kept(resource).then(|| "keep".to_owned())));
    all.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}
