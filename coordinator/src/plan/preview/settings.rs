//! The settings that touch no node, but say who hears of the fleet and what may be done to it.

use std::collections::BTreeSet;

use super::{Action, PlannedChange};
use crate::fleet::Fleet;
use crate::fleet::webhook::{Topic, Webhook};

/// These hold from the apply on, so `old` is the fleet that was last applied.
pub fn changes(old: Option<&Fleet>, new: &Fleet) -> Vec<PlannedChange> {
    let mut changes = old.map_or_else(Vec::new, |old| guards(old, new));
    let names: BTreeSet<_> = old.into_iter().chain([new]).flat_map(|fleet| fleet.webhooks.keys()).collect();
    for name in names {
        let (action, detail) = match (old.and_then(|old| old.webhooks.get(name)), new.webhooks.get(name)) {
            (None, Some(webhook)) => (Action::Add, format!("it is told of {}", topics(webhook))),
            (Some(was), Some(is)) if was != is => (Action::Change, format!("other {}", differing_keys(was, is))),
            (Some(_), None) => (Action::Remove, "it is told nothing more, and its queue is dropped".to_owned()),
            _ => continue,
        };
        changes.push(PlannedChange::new(action, format!("webhook:{name}"), detail));
    }
    changes
}

fn guards(old: &Fleet, new: &Fleet) -> Vec<PlannedChange> {
    let flag = |subject: String, key: &str, was: bool, is: bool| {
        (was != is).then(|| PlannedChange::new(Action::Change, subject, format!("{key}: {was} -> {is}")))
    };
    let of_pools = new.pools.iter().filter_map(|(name, pool)| {
        let was = old.pools.get(name).or_else(|| old.pools.get(pool.renamed_from.as_ref()?))?;
        flag(format!("pool:{name}"), "protect", was.protect, pool.protect)
    });
    of_pools.chain(flag("agent".to_owned(), "exec", old.exec, new.exec)).collect()
}

fn topics(webhook: &Webhook) -> String {
    let chosen = Topic::ALL.into_iter().filter(|(_, topic)| webhook.events.contains(topic));
    chosen.map(|(name, _)| name).collect::<Vec<_>>().join(", ")
}

/// No values, since even the URL is a secret.
fn differing_keys(was: &Webhook, is: &Webhook) -> String {
    let Webhook { url, token, signing_key, events, lost_after } = is;
    let keys = [
        ("url", was.url != *url),
        ("token", was.token != *token),
        ("signing_key", was.signing_key != *signing_key),
        ("events", was.events != *events),
        ("lost_after", was.lost_after != *lost_after),
    ];
    keys.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key).collect::<Vec<_>>().join(", ")
}
